"""Each `ai.onnxq` op in plain torch, written from docs/ops.md to check the kernels against.

It needs only torch, and shares no rounding or packing code with the rest of the project.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from onnxq.errors import check_choice, require

if TYPE_CHECKING:
    import torch
else:
    torch = require("torch", "export")

_GATES: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": torch.nn.functional.silu,
    "gelu": torch.nn.functional.gelu,
    "gelu_tanh": lambda x: torch.nn.functional.gelu(x, approximate="tanh"),
}
_ACTIVATIONS = {"relu": torch.relu, **_GATES}
_FLOAT8 = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
_WORD = 0xFFFFFFFF
_PRODUCTS = ("Int4MatMul", "Int8MatMul", "QuantMatMul", "ExpertMatMul")
_OPS = (*_PRODUCTS, "QuantGather", "Dequantize", "QuantizeDequantize", "Attention", "Greedy")


def run(
    op_type: str, inputs: Sequence[torch.Tensor | None], attributes: Mapping[str, Any]
) -> list[torch.Tensor]:
    """The outputs of one node, given its inputs in order (None where absent) and attributes."""
    given: list[Any] = list(inputs)
    options: dict[str, Any] = {
        name: v.decode() if isinstance(v, bytes) else v for name, v in attributes.items()
    }
    check_choice("the op", op_type, _OPS)
    if op_type == "QuantizeDequantize":
        return [quantize_dequantize(*given, **options)]
    if op_type == "Attention":
        return attention(*given, **options)
    if op_type == "Greedy":
        return [greedy(*given)]
    if op_type in ("QuantGather", "Dequantize"):
        like, *rest = given
        function = gather if op_type == "QuantGather" else dequantize
        return [function(*rest, k=options["K"], bits=options["bits"]).to(like.dtype)]
    if op_type == "ExpertMatMul":
        settings = options.keys() & {"experts", "bits", "compute", "gate"}
        return [expert_matmul(*given, **{name: options[name] for name in settings})]
    options.setdefault("bits", 4 if op_type == "Int4MatMul" else 8)
    settings = options.keys() & {"bits", "compute", "gate", "activation", "norm", "epsilon"}
    product = matmul(*given, **{name: options[name] for name in settings})
    outputs = list(product.split(list(options.get("split", product.shape[-1:])), dim=-1))
    if options.get("normed"):
        a, gain, shift = given[0], *(*given[6:], None, None)[:2]
        norm, epsilon = options.get("norm", ""), options.get("epsilon", 1e-5)
        outputs.append(_normalize(a.double(), norm, epsilon, gain, shift).to(a.dtype))
    return outputs


def dequantize(
    codes: torch.Tensor,
    scales: torch.Tensor,
    zeros: torch.Tensor | None = None,
    *,
    k: int,
    bits: int = 4,
) -> torch.Tensor:
    """The float32 weight [N, K]."""
    blocks = codes.shape[1]
    zero = 2 ** (bits - 1) if zeros is None else _unpack(zeros, bits)[:, :blocks, None]
    return ((_unpack(codes, bits) - zero) * scales.float()[..., None]).flatten(1)[:, :k]


def gather(
    indices: torch.Tensor,
    codes: torch.Tensor,
    scales: torch.Tensor,
    zeros: torch.Tensor | None = None,
    *,
    k: int,
    bits: int = 4,
) -> torch.Tensor:
    """Float32 rows of the weight. An index out of range raises IndexError."""
    return dequantize(codes, scales, zeros, k=k, bits=bits)[indices.long()]


def matmul(
    a: torch.Tensor,
    codes: torch.Tensor,
    scales: torch.Tensor,
    zeros: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    residual: torch.Tensor | None = None,
    gain: torch.Tensor | None = None,
    shift: torch.Tensor | None = None,
    *,
    bits: int = 4,
    compute: str = "int8",
    gate: str | None = None,
    norm: str = "",
    epsilon: float = 1e-5,
    activation: str | None = None,
) -> torch.Tensor:
    """(norm(A) * gain + shift)·Wᵀ + bias + residual, then a gate or activation, in the type of `a`.

    It is summed in float64, so that order cannot matter.
    """
    check_choice("compute", compute, ("int8", "float"))
    x = _normalize(a.double(), norm, epsilon, gain, shift).float()
    if compute == "int8":
        x = quantize_dequantize(x, scope="group", group_size=codes.shape[2] * 8 // bits)
    y = x.double() @ dequantize(codes, scales, zeros, k=a.shape[-1], bits=bits).double().T
    for addend in (bias, residual):
        if addend is not None:
            y = y + addend.double()
    if gate:
        check_choice("gate", gate, _GATES)
        y = _GATES[gate](y[..., 0::2]) * y[..., 1::2]
    if activation:
        check_choice("activation", activation, _ACTIVATIONS)
        y = _ACTIVATIONS[activation](y)
    return y.to(a.dtype)


def expert_matmul(
    a: torch.Tensor,
    chosen: torch.Tensor,
    codes: torch.Tensor,
    scales: torch.Tensor,
    zeros: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    weights: torch.Tensor | None = None,
    *,
    experts: int,
    bits: int = 4,
    compute: str = "int8",
    gate: str | None = None,
) -> torch.Tensor:
    """Each token times the experts that it chose, and with `weights` the sum of those."""
    by_choice = a if a.ndim > chosen.ndim else a[..., None, :]
    rows, n = by_choice.double().expand(*chosen.shape, a.shape[-1]), len(codes) // experts
    y = rows.new_zeros(*chosen.shape, n // 2 if gate else n)
    for expert in chosen.unique().tolist():
        if not 0 <= expert < experts:
            raise IndexError(f"expert {expert} is out of range")
        own: list[Any] = [x if x is None else x[expert * n :][:n] for x in (codes, scales, zeros)]
        own.append(None if bias is None else bias[expert])
        is_own = chosen == expert
        y[is_own] = matmul(rows[is_own], *own, bits=bits, compute=compute, gate=gate)
    return (y if weights is None else (y * weights[..., None]).sum(-2)).to(a.dtype)


def attention(
    query: torch.Tensor,
    key: torch.Tensor | None = None,
    value: torch.Tensor | None = None,
    past_key: torch.Tensor | None = None,
    past_value: torch.Tensor | None = None,
    mask: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    cos: torch.Tensor | None = None,
    sin: torch.Tensor | None = None,
    positions: torch.Tensor | None = None,
    query_gain: torch.Tensor | None = None,
    key_gain: torch.Tensor | None = None,
    last: torch.Tensor | None = None,
    total: torch.Tensor | int | None = None,
    *,
    heads: int,
    kv_heads: int,
    head_size: int,
    scale: float | None = None,
    causal: bool | int = False,
    window: int = 0,
    softcap: float = 0.0,
    interleaved: bool | int = False,
    epsilon: float = 1e-6,
    cache: str = "",
) -> list[torch.Tensor]:
    """The output and, given a past, the present keys and values. The past is left as it was."""
    check_choice("cache", cache, ("", "float16", "int8"))
    batch, tokens, _ = query.shape
    packed = query if key is None or value is None else torch.cat([query, key, value], -1)
    all_heads = packed.double().unflatten(-1, (heads + 2 * kv_heads, head_size)).transpose(1, 2)
    q, k, v = all_heads.split([heads, kv_heads, kv_heads], dim=1)

    past_slots = 0 if past_key is None else past_key.shape[2]
    if total is None:
        widths = [given.shape[-1] for given in (mask, bias) if given is not None]
        total = widths[0] if widths else past_slots + (tokens if last is None else 0)
    total = int(total)
    end = torch.full((batch, 1), total) if last is None else last.long().view(batch, 1) + 1
    start = (end - tokens).clamp(min=0)
    slots = start + torch.arange(tokens)

    if query_gain is not None:
        q = _normalize(q, "rms", epsilon, query_gain)
    if key_gain is not None:
        k = _normalize(k, "rms", epsilon, key_gain)
    if cos is not None and sin is not None:
        if cos.ndim == 2:
            rows = slots if positions is None else positions
            cos, sin = (torch.nn.functional.embedding(rows, table) for table in (cos, sin))
        q, k = (_rotate(x, cos[:, None], sin[:, None], bool(interleaved)) for x in (q, k))

    stored_as = getattr(torch, cache) if cache else query.dtype
    presents = [
        _append(past, _to_cache(new, stored_as), start, max(past_slots, total))
        for past, new in ((past_key, k), (past_value, v))
    ]
    k, v = (_from_cache(x[:, :, :total]).repeat_interleave(heads // kv_heads, 1) for x in presents)
    scores = q @ k.mT * (head_size**-0.5 if scale is None else scale)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if bias is not None:
        scores = scores + bias
    seen = _seen(slots, end, total, mask, bool(causal), window)[:, None]
    scores = scores.masked_fill(~seen, -torch.inf)
    weights = scores.softmax(-1).masked_fill(scores.isneginf().all(-1, keepdim=True), 0)
    output = weights @ v.masked_fill(~seen.any(2)[..., None], 0)
    output = output.transpose(1, 2).flatten(2).to(query.dtype)
    return [output] if past_key is None else [output, *presents]


def greedy(logits: torch.Tensor) -> torch.Tensor:
    """The first largest column of each row, or -1 if the largest value is not finite."""
    return logits.argmax(-1).masked_fill(~logits.amax(-1).isfinite(), -1)


def quantize_dequantize(
    x: torch.Tensor,
    *,
    format: str = "int",
    bits: int = 8,
    scope: str = "token",
    group_size: int = 0,
    grid: str = "standard",
    asymmetric: bool | int = False,
    stochastic: bool | int = False,
    seed: int = 0,
    site: int = 0,
) -> torch.Tensor:
    """`x` rounded to a grid that is scaled to each of its groups."""
    check_choice("format", format, ("int", *_FLOAT8))
    check_choice("scope", scope, ("token", "group", "tensor"))
    check_choice("grid", grid, ("standard", "deepspeed"))
    if x.numel() == 0:
        return x.clone()
    rows = x.float().reshape(-1, x.numel() if scope == "tensor" or x.ndim == 0 else x.shape[-1])
    width = rows.shape[1]
    size = min(group_size, width) if scope == "group" else width
    # A short last group is filled with its own last value, which leaves its range alone.
    columns = torch.arange(-(-width // size) * size).clamp(max=width - 1).view(-1, size)
    groups = rows[:, columns]
    if format != "int":
        rounded = _float8_grid(groups, _FLOAT8[format])
    else:
        noise = uniform(x.numel(), seed, site).view_as(rows)[:, columns] if stochastic else None
        integer_grid = _standard_grid if grid == "standard" else _deepspeed_grid
        rounded = integer_grid(groups, bits, bool(asymmetric), noise)
    return rounded.flatten(1)[:, :width].reshape(x.shape).to(x.dtype)


def uniform(count: int, seed: int, site: int) -> torch.Tensor:
    """The noise of stochastic rounding for the first `count` elements, in [0, 1)."""
    index = torch.arange(-(-count // 4))
    counter = [index & _WORD, index >> 32, torch.full_like(index, site), torch.zeros_like(index)]
    words = philox(counter, [seed & _WORD, (seed >> 32) & _WORD])
    return (torch.stack(words, dim=1).flatten()[:count] >> 8).float() * 2.0**-24


def philox(counter: Sequence[torch.Tensor], key: Sequence[int]) -> list[torch.Tensor]:
    """Philox4x32-10 (Salmon et al., 2011), on 32-bit words held in int64."""
    (c0, c1, c2, c3), (k0, k1) = counter, key
    for _ in range(10):
        high0, low0 = _wide_product(c0, 0xD2511F53)
        high1, low1 = _wide_product(c2, 0xCD9E8D57)
        c0, c1, c2, c3 = high1 ^ c1 ^ k0, low1, high0 ^ c3 ^ k1, low0
        k0, k1 = (k0 + 0x9E3779B9) & _WORD, (k1 + 0xBB67AE85) & _WORD
    return [c0, c1, c2, c3]


def _normalize(
    x: torch.Tensor,
    norm: str,
    epsilon: float,
    gain: torch.Tensor | None,
    shift: torch.Tensor | None = None,
) -> torch.Tensor:
    check_choice("norm", norm, ("", "rms", "layer"))
    if norm == "layer":
        x = x - x.mean(-1, keepdim=True)
    if norm:
        x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + epsilon)
    if gain is not None:
        x = x * gain
    return x if shift is None else x + shift


def _rotate(
    x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, interleaved: bool
) -> torch.Tensor:
    pair = torch.arange(cos.shape[-1])
    first, second = (2 * pair, 2 * pair + 1) if interleaved else (pair, pair + len(pair))
    turned = x.clone()
    turned[..., first] = x[..., first] * cos - x[..., second] * sin
    turned[..., second] = x[..., second] * cos + x[..., first] * sin
    return turned


def _to_cache(rows: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    rows = rows.float()
    if dtype != torch.int8:
        return rows.to(dtype)
    least = _divide(rows.abs().amax(-1, keepdim=True), 127).clamp(min=2.0**-119)
    fraction, power = torch.frexp(least)
    scale = torch.ldexp((fraction * 256).ceil(), power - 8)
    fraction, power = torch.frexp(scale)  # rounding up may have reached the next power of two
    blank = torch.zeros_like(scale)
    stored = torch.cat([(rows / scale).round(), fraction * 256 - 128, power - 8, blank, blank], -1)
    not_finite = torch.tensor([0] * rows.shape[-1] + [0, 127, 0, 0])
    return torch.where(scale.isfinite(), stored, not_finite).to(dtype)


def _from_cache(rows: torch.Tensor) -> torch.Tensor:
    if rows.dtype != torch.int8:
        return rows.double()
    scale = (128 + rows[..., -4:-3].float()) * torch.exp2(rows[..., -3:-2].float())
    return rows[..., :-4].double() * scale


def _append(
    past: torch.Tensor | None, new: torch.Tensor, starts: torch.Tensor, size: int
) -> torch.Tensor:
    present = new.new_zeros(*new.shape[:2], size, new.shape[3])
    for row, start in enumerate(starts.flatten().tolist()):
        if past is not None:
            present[row, :, :start] = past[row, :, :start]
        present[row, :, start : start + new.shape[2]] = new[row]
    return present


def _seen(
    slots: torch.Tensor,
    end: torch.Tensor,
    total: int,
    mask: torch.Tensor | None,
    causal: bool,
    window: int,
) -> torch.Tensor:
    """Whether a token sees a slot, as [batch, tokens, total]."""
    age = slots[..., None] - torch.arange(total)
    seen = (torch.arange(total) < end)[:, None].expand_as(age)
    if causal:
        seen = seen & (age >= 0)
    if window:
        seen = seen & (age < window)
    return seen if mask is None else seen & (mask[:, None] != 0)


def _wide_product(word: torch.Tensor, factor: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The high and low words of a product, taken in halves because torch's int64 is signed."""
    low = word * (factor & 0xFFFF)
    high = word * (factor >> 16) + (low >> 16)
    return high >> 16, ((high & 0xFFFF) << 16) | (low & 0xFFFF)


def _unpack(packed: torch.Tensor, bits: int) -> torch.Tensor:
    start = torch.arange(packed.shape[-1] * 8 // bits, dtype=torch.int32) * bits
    padded = torch.nn.functional.pad(packed.int(), (0, 1))
    window = padded[..., start // 8] + 256 * padded[..., start // 8 + 1]
    return ((window >> start % 8) % 2**bits).float()


def _divide(top: torch.Tensor | float, bottom: torch.Tensor | float) -> torch.Tensor:
    """A true division: given a plain number, torch may multiply by a reciprocal instead."""
    both = (torch.as_tensor(side, dtype=torch.float32) for side in (top, bottom))
    return torch.div(*torch.broadcast_tensors(*both))


def _step(extent: torch.Tensor, levels: float) -> torch.Tensor:
    step = _divide(extent, levels)
    return torch.where(step == 0, 1.0, step)


def _round(value: torch.Tensor, noise: torch.Tensor | None) -> torch.Tensor:
    if noise is None:
        return value.round()
    below = value.floor()
    return below + (noise < value - below)


def _float8_grid(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    largest = torch.finfo(dtype).max
    step = _step(x.abs().amax(-1, keepdim=True), largest)
    return (x / step).clamp(-largest, largest).to(dtype).float() * step


def _standard_grid(
    x: torch.Tensor, bits: int, asymmetric: bool, noise: torch.Tensor | None
) -> torch.Tensor:
    if not asymmetric:
        top = 2 ** (bits - 1) - 1
        step = _step(x.abs().amax(-1, keepdim=True), top)
        return _round(x / step, noise).clamp(-top, top) * step
    low, high = x.amin(-1, keepdim=True).clamp(max=0), x.amax(-1, keepdim=True).clamp(min=0)
    step = _step(high - low, 2**bits - 1)
    zero = (-low / step).round()
    return ((_round(x / step, noise) + zero).clamp(0, 2**bits - 1) - zero) * step


def _deepspeed_grid(
    x: torch.Tensor, bits: int, asymmetric: bool, noise: torch.Tensor | None
) -> torch.Tensor:
    if not asymmetric:
        half = 2 ** (bits - 1)
        scale = _divide(2**bits, 2 * x.abs().amax(-1, keepdim=True) + 1e-5)
        return _round(x * scale, noise).clamp(-half, half - 1) / scale
    low, high = x.amin(-1, keepdim=True), x.amax(-1, keepdim=True)
    step = _step(high - low + 1e-5, 2**bits)
    position = (x - low) / step
    code = (position + 0.5).floor() if noise is None else _round(position, noise)
    return code.clamp(0, 2**bits - 1) * step + low

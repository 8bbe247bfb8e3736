"""Attention with its cache, cross-attention, and the choice of the next token."""

import torch

from onnxq.errors import check_choice
from onnxq.reference.arithmetic import divide, normalize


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
    sinks: torch.Tensor | None = None,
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
        q = normalize(q, "rms", epsilon, query_gain)
    if key_gain is not None:
        k = normalize(k, "rms", epsilon, key_gain)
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
    k, v = (_from_cache(x[:, :, :total]) for x in presents)
    seen = _seen(slots, end, total, mask, bool(causal), window)
    output = _attend(q, k, v, seen, bias, sinks, scale, softcap).to(query.dtype)
    return [output] if past_key is None else [output, *presents]


def cross_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    *,
    heads: int,
    kv_heads: int,
    head_size: int,
    scale: float | None = None,
    softcap: float = 0.0,
) -> torch.Tensor:
    """Queries against the keys and values of another sequence, which lie head by head."""
    batch, tokens, _ = query.shape
    slots = key.shape[2]
    q = query.double().unflatten(-1, (heads, head_size)).transpose(1, 2)
    k, v = (x.double().view(batch, kv_heads, slots, head_size) for x in (key, value))
    shown = torch.ones(batch, slots, dtype=torch.bool) if mask is None else mask != 0
    seen = shown[:, None].expand(batch, tokens, slots)
    return _attend(q, k, v, seen, bias, None, scale, softcap).to(query.dtype)


def greedy(logits: torch.Tensor) -> torch.Tensor:
    """The first largest column of each row, or -1 if the largest value is not finite."""
    return logits.argmax(-1).masked_fill(~logits.amax(-1).isfinite(), -1)


def _attend(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    seen: torch.Tensor,
    bias: torch.Tensor | None,
    sinks: torch.Tensor | None,
    scale: float | None,
    softcap: float,
) -> torch.Tensor:
    """From [batch, heads, tokens or slots, size] to [batch, tokens, heads × size]."""
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if bias is not None:
        scores = scores + bias
    seen = seen[:, None]
    scores = scores.masked_fill(~seen, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:3], 1)], -1)
    weights = scores.softmax(-1).masked_fill(scores.isneginf().all(-1, keepdim=True), 0)
    output = weights[..., : v.shape[2]] @ v.masked_fill(~seen.any(2)[..., None], 0)
    return output.transpose(1, 2).flatten(2)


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
    least = divide(rows.abs().amax(-1, keepdim=True), 127).clamp(min=2.0**-119)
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

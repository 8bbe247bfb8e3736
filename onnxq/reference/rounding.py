"""Rounding activations, and the noise that stochastic rounding uses."""

from collections.abc import Sequence

import torch

from onnxq.errors import check_choice
from onnxq.reference.arithmetic import divide

_FLOAT8 = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
_WORD = 0xFFFFFFFF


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


def _wide_product(word: torch.Tensor, factor: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The high and low words of a product, taken in halves because torch's int64 is signed."""
    low = word * (factor & 0xFFFF)
    high = word * (factor >> 16) + (low >> 16)
    return high >> 16, ((high & 0xFFFF) << 16) | (low & 0xFFFF)


def _step(extent: torch.Tensor, levels: float) -> torch.Tensor:
    step = divide(extent, levels)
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
        scale = divide(2**bits, 2 * x.abs().amax(-1, keepdim=True) + 1e-5)
        return _round(x * scale, noise).clamp(-half, half - 1) / scale
    low, high = x.amin(-1, keepdim=True), x.amax(-1, keepdim=True)
    step = _step(high - low + 1e-5, 2**bits)
    position = (x - low) / step
    code = (position + 0.5).floor() if noise is None else _round(position, noise)
    return code.clamp(0, 2**bits - 1) * step + low

"""The ops that read a quantized weight."""

from collections.abc import Callable
from typing import Any

import torch

from onnxq.errors import check_choice
from onnxq.reference.arithmetic import normalize
from onnxq.reference.rounding import quantize_dequantize

_GATES: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": torch.nn.functional.silu,
    "gelu": torch.nn.functional.gelu,
    "gelu_tanh": lambda x: torch.nn.functional.gelu(x, approximate="tanh"),
}
_ACTIVATIONS = {"relu": torch.relu, **_GATES}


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
    x = normalize(a.double(), norm, epsilon, gain, shift).float()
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


def _unpack(packed: torch.Tensor, bits: int) -> torch.Tensor:
    start = torch.arange(packed.shape[-1] * 8 // bits, dtype=torch.int32) * bits
    padded = torch.nn.functional.pad(packed.int(), (0, 1))
    window = padded[..., start // 8] + 256 * padded[..., start // 8 + 1]
    return ((window >> start % 8) % 2**bits).float()

"""Steps that several ops share."""

import torch

from onnxq.errors import check_choice


def normalize(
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


def divide(top: torch.Tensor | float, bottom: torch.Tensor | float) -> torch.Tensor:
    """A true division: given a plain number, torch may multiply by a reciprocal instead."""
    both = (torch.as_tensor(side, dtype=torch.float32) for side in (top, bottom))
    return torch.div(*torch.broadcast_tensors(*both))

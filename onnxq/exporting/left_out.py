"""Saying which parts of the source an export does not hold."""

import re
from collections.abc import Iterator

import torch

from onnxq.errors import some, warn

_NUMBERED_LAYER_OR_TWO_PARTS = re.compile(r".*?\.\d+(?=\.)|[^.]*(\.[^.]*)?")


def report_left_out(model: torch.nn.Module, read: set[int], unused: list[str]) -> list[str]:
    """`read` has the `id` of each exported weight, and `unused` names tensors never loaded."""
    owners = (_NUMBERED_LAYER_OR_TWO_PARTS.match(name) for name in unused)
    parts = [*_unread_modules(model, read), *dict.fromkeys(owner[0] for owner in owners if owner)]
    if parts:
        warn(f"the export leaves out {some(parts)}, on which its outputs do not depend")
    return parts


def _unread_modules(module: torch.nn.Module, read: set[int], prefix: str = "") -> Iterator[str]:
    """The outermost modules of which no graph reads any weight, such as a vision tower."""
    for name, child in module.named_children():
        weights = {id(weight) for weight in child.parameters()}
        if weights and weights.isdisjoint(read):
            yield prefix + name
        else:
            yield from _unread_modules(child, read, f"{prefix}{name}.")

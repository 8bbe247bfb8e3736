"""Saying which parts of the source an export does not hold."""

from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Any

import torch

from onnxq.errors import some, warn
from onnxq.exporting.source import module_finder


def report_left_out(model: torch.nn.Module, read: set[int], unused: list[str]) -> list[str]:
    """`read` has the `id` of each exported weight, and `unused` names tensors never loaded."""
    parts = list(_unread_modules(model, read))
    if unused:
        find = module_finder(model)
        parts += dict.fromkeys(_unknown_part(name, find) for name in unused)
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


def _unknown_part(tensor: str, find: Callable[[str], Any]) -> str:
    """The outermost part of a stored tensor's name that is no module of the model."""
    prefixes = accumulate(tensor.split("."), lambda outer, inner: f"{outer}.{inner}")
    return next((prefix for prefix in prefixes if not find(prefix)), tensor)

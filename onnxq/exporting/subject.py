"""What the tracer and the check need to know of a model, whatever its kind."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

PLAIN_OPSET = 21  # the first with 4-bit types, so that no rewrite has to convert the graph
FUSED_OPSET = 23  # has Attention, RotaryEmbedding and RMSNormalization

Tensors = dict[str, torch.Tensor]
Shapes = dict[str, tuple[int, ...]]  # by input


class Trial(NamedTuple):
    """One output of one run, from ONNX Runtime and from torch."""

    case: str
    output: str
    actual: np.ndarray
    expected: np.ndarray


@dataclass
class Subject:
    """One graph to export."""

    module: torch.nn.Module
    inputs: Tensors  # the example to trace, in the order `call` takes it
    outputs: list[str]
    call: Callable[[list[torch.Tensor]], Sequence[torch.Tensor]]
    trials: Callable[[Any], Iterator[Trial]]  # takes a session of the exported model
    axes: dict[str, dict[int, str]] = field(default_factory=dict)  # the free axes, and their names
    axes_required: bool = True  # otherwise an axis that the code pins simply becomes fixed
    longest: int | None = None  # the most tokens that the model is made for
    has_lengths: bool = True  # or else its axes count images, and only `trials` vary them
    metadata: dict[str, str] = field(default_factory=dict)  # for the graph's file
    opset: int = PLAIN_OPSET
    stand_ins: Callable[[], AbstractContextManager[Any]] = nullcontext  # in place during the trace


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    return tensor.detach().contiguous().numpy()


def hiding_bias(is_seen: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A mask to add to attention's scores. At half the lowest float, the sum cannot overflow."""
    return torch.where(is_seen, torch.zeros((), dtype=dtype), torch.finfo(dtype).min / 2)


def resized(inputs: Tensors, shapes: Shapes) -> Tensors:
    """Copies in other shapes. Repeating the example's own values keeps ids and masks valid."""
    copies = {}
    for name, tensor in inputs.items():
        tensor = tensor.clone()
        for axis, size in enumerate(shapes.get(name, ())):
            if size != tensor.shape[axis]:
                tensor = tensor.index_select(axis, torch.arange(size) % tensor.shape[axis])
        copies[name] = tensor
    return copies


def run_both(session: Any, subject: Subject, case: str, inputs: Tensors) -> Iterator[Trial]:
    """Every output of one run; nothing if torch itself does not take these inputs."""
    try:
        expected = subject.call([tensor.clone() for tensor in inputs.values()])
    except Exception:  # the model's own code
        return
    feeds = {port.name: to_numpy(inputs[port.name]) for port in session.get_inputs()}
    actual = session.run(subject.outputs, feeds)
    for name, ours, theirs in zip(subject.outputs, actual, expected, strict=True):
        yield Trial(case, name, ours, to_numpy(theirs))

"""What the tracer and the check need to know of a model, whatever its kind."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

PLAIN_OPSET = 21  # the first with 4-bit types, so that no rewrite has to convert the graph
FUSED_OPSET = 23  # has Attention, RotaryEmbedding and RMSNormalization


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
    inputs: dict[str, torch.Tensor]  # the example to trace, in the order `call` takes it
    outputs: list[str]
    call: Callable[[list[torch.Tensor]], Sequence[torch.Tensor]]
    trials: Callable[[Any], Iterator[Trial]]  # takes a session of the exported model
    axes: dict[str, dict[int, str]] = field(default_factory=dict)  # the free axes, and their names
    axes_required: bool = True  # otherwise an axis that the code pins simply becomes fixed
    opset: int = PLAIN_OPSET
    stand_ins: Callable[[], AbstractContextManager[Any]] = nullcontext  # in place during the trace


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    return tensor.detach().contiguous().numpy()

"""An attention as the inputs and attributes of the op that can replace it."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from onnxq.analysis.attention.form import AttentionForm
from onnxq.graph import Node, Tensor

OURS, GROUPED = "Attention", "GroupQueryAttention"
# What numpy and lookups raise when a graph's shapes or attributes do not fit together on a probe.
MISFITS = (ArithmeticError, LookupError, ValueError)


class Unproved(Exception):
    """Why a part of a graph cannot be taken for what it seems to be."""


class Step(NamedTuple):
    """One node that brings a tensor into the form that the op takes, or back from it."""

    kind: Literal["transpose", "reshape", "squeeze", "unsqueeze", "take", "rows", "cast", "repeat"]
    # A permutation, a shape, an axis, a (stop, step) on the last axis, a tensor of row numbers, a
    # type, or a node that is applied again with another first input.
    argument: Any


class Slot(NamedTuple):
    """One of a node's inputs. It names a value even after a rounding has been put there."""

    node: Node
    position: int

    @property
    def tensor(self) -> Tensor:
        return self.node.inputs[self.position]


class Feed(NamedTuple):
    source: Slot
    steps: tuple[Step, ...] = ()


class Term(NamedTuple):
    """Something added to the scores, or a condition under which they are kept or hidden."""

    feed: Feed
    use: Literal["add", "keep", "hide"]
    factor: float = 1.0


@dataclass(frozen=True, eq=False)
class FusedAttention:
    layer: int | None
    node: Node  # the attention node, or the product of the weights with the values
    op: str  # OURS or GROUPED
    form: AttentionForm
    dtype: np.dtype
    feeds: dict[str, Feed]  # by the names of the op's inputs
    gains: dict[str, np.ndarray]
    bias: list[Term]
    # The (node, output index) that the op's outputs replace: the context, then any presents.
    results: list[tuple[Node, int]]
    result_steps: tuple[Step, ...] = ()

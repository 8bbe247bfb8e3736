"""An attention as the inputs and attributes of the op that can replace it."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from onnxq.analysis.attention.form import AttentionForm
from onnxq.analysis.unproved import Unproved  # noqa: F401
from onnxq.graph import Node, Tensor

OURS, GROUPED = "Attention", "GroupQueryAttention"


class Conversion(NamedTuple):
    """One node that brings a tensor into the form that the op takes, or back from it."""

    kind: Literal["transpose", "reshape", "squeeze", "unsqueeze", "take", "rows", "cast", "repeat"]
    # A permutation, a shape, an axis, a (stop, step) on the last axis, a tensor of row numbers, a
    # type, or a node that is applied again with another first input.
    argument: Any


class NodeInput(NamedTuple):
    """An input of a node. Unlike its tensor, it stays valid when a rounding is put before it."""

    node: Node
    position: int

    @property
    def tensor(self) -> Tensor:
        return self.node.inputs[self.position]


class Feed(NamedTuple):
    source: NodeInput
    conversions: tuple[Conversion, ...] = ()


class ScoreTerm(NamedTuple):
    """Something added to the scores, or a condition under which they are kept or hidden."""

    feed: Feed
    use: Literal["add", "keep", "hide"]
    factor: float = 1.0


@dataclass(frozen=True, eq=False)
class FusedAttention:
    layer: int | None
    node: Node  # the attention node, or the MatMul of the weights with the values
    op: str  # OURS or GROUPED
    form: AttentionForm
    dtype: np.dtype
    feeds: dict[str, Feed]  # by the names of the op's inputs
    gains: dict[str, np.ndarray]
    bias: list[ScoreTerm]
    # The (node, output index) that the op's outputs replace: the context, then any presents.
    results: list[tuple[Node, int]]
    result_conversions: tuple[Conversion, ...] = ()

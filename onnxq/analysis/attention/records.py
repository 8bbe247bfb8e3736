"""An attention as the inputs and attributes of the op that can replace it."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from onnxq.analysis.attention.form import AttentionForm
from onnxq.graph import Node, Tensor

OURS, CROSS, GROUPED = "Attention", "CrossAttention", "GroupQueryAttention"
MULTI_HEAD = "MultiHeadAttention"


class Conversion(NamedTuple):
    """A small step that brings a tensor into the form that the op takes, or back from it."""

    kind: Literal[
        "transpose",  # by this permutation
        "reshape",  # to this shape
        "squeeze",  # this axis
        "unsqueeze",
        "take",  # this (stop, step) of the last axis
        "rows",  # those whose numbers this tensor holds
        "cast",  # to this type
        "repeat",  # this node, with another first input
        "compare",  # with this (op, number)
        "zero_or_one",  # to bool, and fail the run at any other value; the input's name
    ]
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

    def then(self, *conversions: Conversion) -> "Feed":
        return Feed(self.source, self.conversions + conversions)


class ScoreTerm(NamedTuple):
    """Something that the graph does to the scores before the Softmax."""

    feed: Feed
    use: Literal[
        "add",  # scores + feed
        "keep",  # Where(feed, scores, fill)
        "hide",  # Where(feed, fill, scores)
        "padding",  # scores + Where(feed, 0, fill), with a feed of [batch, slots]
        "floor",  # Max(scores, fill)
    ]
    fill: float = 0.0
    factor: float = 1.0  # what the result is multiplied by later


@dataclass(frozen=True, eq=False)
class FusedAttention:
    layer: int | None
    node: Node  # the attention node, or the MatMul of the weights with the values
    op: str  # OURS, CROSS, GROUPED or MULTI_HEAD
    form: AttentionForm
    dtype: np.dtype
    feeds: dict[str, Feed]  # by the names of the op's inputs
    gains: dict[str, np.ndarray]
    bias: list[ScoreTerm]
    # The (node, output index) that the op's outputs replace: the context, then any presents.
    results: list[tuple[Node, int]]
    result_conversions: tuple[Conversion, ...] = ()
    sinks: np.ndarray | None = None  # float32, one for each head

    @property
    def is_cross(self) -> bool:
        return self.op == CROSS

"""What the tagger finds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from onnxq.tagging.table import TABLE, Kind

if TYPE_CHECKING:
    from onnxq.graph import Node, Tensor, Use, Weight


@dataclass(frozen=True, slots=True)
class Edge:
    """A tensor, and the (node, input index) pairs that see it rounded."""

    tensor: Tensor
    readers: tuple[tuple[Node, int], ...]
    graph_output: bool = False  # the tensor is an output of its graph, which sees it rounded too


@dataclass(frozen=True, slots=True)
class Site:
    """A named place in a model. Two sites are equal if they give one name to one place."""

    name: str
    layer: int | None
    kind: Kind
    node: Node | None = field(default=None, repr=False)  # the linear, lookup or operator
    use: Use | None = field(default=None, repr=False, compare=False)  # how it reads its weight
    edges: tuple[Edge, ...] = field(default=(), repr=False)
    hidden: str | None = None  # the fused op that hides it; such a site cannot be rewritten
    cross: bool = False  # part of a cross-attention
    members: tuple[Site, ...] = field(default=(), repr=False)  # what an operator site stands for
    # For a linear, the activation site that `linear_in` picks to round its input.
    input: Site | None = field(default=None, repr=False, compare=False)

    @property
    def weight(self) -> Weight | None:
        return self.use.weight if self.use else None

    @property
    def tags(self) -> tuple[str, ...]:
        return (*TABLE[self.name][1], "all") if self.name in TABLE else ()

    @property
    def label(self) -> str:
        """The selector that names it: `mlp_down@3`, or `lm_head`."""
        return self.name if self.layer is None else f"{self.name}@{self.layer}"


@dataclass(frozen=True, slots=True)
class Attention:
    """An attention, for the rewrite to fuse."""

    layer: int | None
    node: Node  # the fused op, or the MatMul of the weights with the values
    scores: Node | None  # the MatMul of the queries with the keys, if it is spelled out
    is_self: bool  # its queries and keys are known to come from one stream


def whole_edge(tensor: Tensor) -> Edge:
    """A tensor as everything reads it."""
    nodes = dict.fromkeys(tensor.outputs)
    readers = [(node, slot) for node in nodes for slot, t in enumerate(node.inputs) if t is tensor]
    return Edge(tensor, tuple(readers), tensor.is_output)


def operator_site(name: str, node: Node, members: Sequence[Site]) -> Site:
    """An operator is hidden if any of its edges is; selecting it still reaches the others."""
    return Site(
        name,
        members[0].layer,
        "operator",
        node,
        edges=tuple(edge for member in members for edge in member.edges),
        hidden=next((member.hidden for member in members if member.hidden), None),
        cross=members[0].cross,
        members=tuple(members),
    )

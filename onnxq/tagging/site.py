"""What the tagger finds."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from onnxq.tagging.table import TABLE, Kind

if TYPE_CHECKING:
    from onnxq.graph import Node, Tensor, Weight


@dataclass(frozen=True)
class Edge:
    """A tensor, and the (node, input index) pairs that see it rounded."""

    tensor: Tensor
    readers: tuple[tuple[Node, int], ...]
    graph_output: bool = False  # the tensor is an output of its graph, which sees it rounded too


@dataclass(frozen=True)
class Site:
    """A named place in a model. Two sites are equal if they give one name to one place."""

    name: str
    layer: int | None
    kind: Kind
    node: Node | None = field(default=None, repr=False)  # the product, lookup or operator
    weight: Weight | None = field(default=None, repr=False, compare=False)
    edges: tuple[Edge, ...] = field(default=(), repr=False)
    hidden: str | None = None  # the fused op that hides it; such a site cannot be rewritten
    cross: bool = False  # part of a cross-attention
    members: tuple[Site, ...] = field(default=(), repr=False)  # what an operator site stands for
    # For a linear, the activation site that `linear_in` picks to round its input.
    input: Site | None = field(default=None, repr=False, compare=False)

    @property
    def tags(self) -> tuple[str, ...]:
        return (*TABLE[self.name][1], "all") if self.name in TABLE else ()

    @property
    def label(self) -> str:
        """The selector that names it: `mlp_down@3`, or `lm_head`."""
        return self.name if self.layer is None else f"{self.name}@{self.layer}"

"""The tensors that a plan rounds."""

from collections.abc import Container
from dataclasses import dataclass, field

import numpy as np

from onnxq.graph import Node, Tensor
from onnxq.rewriter.targets.protocol import Rounding

Reader = tuple[Node, int] | None  # a node and one of its inputs, or None for the graph's output


@dataclass
class RoundedEdge:
    """A tensor, and the roundings that each of its readers sees applied to it, in order."""

    tensor: Tensor
    dtype: np.dtype
    chains: dict[Reader, list[Rounding]] = field(default_factory=dict)


def is_read_alike(edge: RoundedEdge | None, nodes: Container[Node]) -> bool:
    """Whether these nodes all see one rounding of a tensor, so that one node can replace them."""
    if edge is None:
        return True
    seen = {
        tuple(edge.chains.get((node, slot), ()))
        for node in edge.tensor.outputs
        for slot, tensor in enumerate(node.inputs)
        if tensor is edge.tensor and node in nodes
    }
    return len(seen) <= 1

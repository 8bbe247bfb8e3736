"""The tensors that a plan rounds."""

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

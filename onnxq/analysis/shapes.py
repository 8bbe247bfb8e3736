"""What is known of tensors' shapes for every input."""

from onnxq.analysis.probes import Prober
from onnxq.analysis.unproved import Unproved
from onnxq.graph import Tensor

_UNNAMED = {None, "", "?", -1}


def have_one_shape(prober: Prober, first: Tensor, second: Tensor) -> bool:
    """By the sizes and names that the graph declares, or else by working the shapes out."""
    is_declared = first.shape is not None and _UNNAMED.isdisjoint(first.shape)
    return (is_declared and first.shape == second.shape) or prober.have_one_shape(first, second)


def rank_of(prober: Prober, tensor: Tensor) -> int | None:
    if tensor.shape is not None:
        return len(tensor.shape)
    try:
        return len(prober.pair[0].shape(tensor))
    except Unproved:
        return None

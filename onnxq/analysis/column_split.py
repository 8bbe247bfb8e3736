"""Recognize a product's output being cut in two along its columns, by a Split or by two Slices."""

import numpy as np

from onnxq.analysis.attention.records import MISFITS, Unproved
from onnxq.analysis.probes import Prober
from onnxq.graph import Node, Tensor
from onnxq.graph.constants import CannotFold

_MOST_SIZE_NODES = 24

Halves = dict[Tensor, np.ndarray]  # each one's columns


def find_halves(prober: Prober, whole: Tensor, n: int) -> tuple[Halves, list[Node]] | None:
    """If only such a cut reads a tensor of n columns: the halves, and the nodes that make them."""
    cuts = [node for node in whole.outputs if not node.is_op("Shape")]
    if whole.is_output or not _shape_goes_only_to(whole, cuts):
        return None
    try:
        if len(cuts) == 1 and cuts[0].is_op("Split") and len(cuts[0].outputs) == 2:
            halves = _split(prober, cuts[0], n)
        elif len(cuts) == 2 and all(node.is_op("Slice") for node in cuts):
            halves = {node.outputs[0]: _sliced(prober, node, n) for node in cuts}
        else:
            return None
    except (CannotFold, Unproved, *MISFITS):
        return None
    first, second = halves.values()
    is_whole = np.array_equal(np.sort(np.concatenate([first, second])), np.arange(n))
    return (halves, cuts) if is_whole and len(first) == len(second) else None


def _shape_goes_only_to(whole: Tensor, cuts: list[Node]) -> bool:
    """torch's `chunk` works out its bounds from the tensor's shape."""
    nodes = [node for node in whole.outputs if node not in cuts]
    for node in nodes:  # grows as it goes
        readers = [reader for tensor in node.outputs for reader in tensor.outputs]
        if not readers or any(t.is_output for t in node.outputs) or len(nodes) > _MOST_SIZE_NODES:
            return False
        nodes += [reader for reader in readers if reader not in cuts and reader not in nodes]
    return True


def _split(prober: Prober, split: Node, n: int) -> Halves:
    _check_last_axis(prober, split, split.attrs.get("axis", 0))
    sizes = _integers(prober, split, 1) or split.attrs.get("split") or [n // 2]
    return dict(zip(split.outputs, np.split(np.arange(n), sizes[:1]), strict=True))


def _sliced(prober: Prober, node: Node, n: int) -> np.ndarray:
    (start,), (end,) = _integers(prober, node, 1), _integers(prober, node, 2)
    (axis,), (step,) = _integers(prober, node, 3) or [0], _integers(prober, node, 4) or [1]
    _check_last_axis(prober, node, axis)
    if step < 1:
        raise Unproved("it runs backwards")
    return np.arange(n)[start:end:step]


def _check_last_axis(prober: Prober, node: Node, axis: int) -> None:
    tensor = node.inputs[0]
    if axis != -1 and axis != len(tensor.shape or prober.pair[0].shape(tensor)) - 1:
        raise Unproved("it cuts another axis")


def _integers(prober: Prober, node: Node, slot: int) -> list[int]:
    """An input that is the same at every size; empty if it is absent."""
    tensor, constants = node.input(slot), prober.model.constants
    if tensor is None:
        return []
    if constants.is_fixed(tensor):
        return constants.value(tensor).tolist()
    first, second = (probe.value(tensor).tolist() for probe in prober.pair)
    if first != second or any(t in prober.inputs.tensors for t in prober.behind(tensor)):
        raise Unproved("it depends on the input")
    return first

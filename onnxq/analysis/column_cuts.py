"""Which columns a Split or a Slice takes, if that is the same for every input."""

from itertools import accumulate, pairwise

import numpy as np

from onnxq.analysis.unproved import Unproved
from onnxq.graph import Node, Tensor
from onnxq.graph.constants import Constants

CUTS = ("Split", "Slice")
_FREE = -1  # stands for the size of a leading axis


def cut_columns(constants: Constants, node: Node, columns: range, rank: int | None) -> list[range]:
    """Those of each output, where the input has `columns`. Raises Unproved, or one of MISFITS."""
    widths = _width_tensors(constants, node.inputs[0], len(columns), rank)

    def integers(slot: int, default: list[int]) -> list[int]:
        if (tensor := node.input(slot)) is None:
            return default
        if (value := constants.fixed_value(tensor, widths)) is None:
            raise Unproved("a bound depends on more than the count of columns")
        return value.ravel().tolist()

    if node.op == "Split":
        axis, count = node.attrs.get("axis", 0), len(node.outputs)
        sizes = integers(1, node.attrs.get("split", [-(-len(columns) // count)] * count))
        parts = [columns[start:end] for start, end in pairwise([0, *accumulate(sizes)])]
    else:
        (start,), (end,) = integers(1, []), integers(2, [])
        (axis,), (step,) = integers(3, [0]), integers(4, [1])
        parts = [columns[start:end:step]]
    is_last_axis = axis == -1 or axis + 1 == rank
    if not is_last_axis or any(part.step < 1 for part in parts):
        raise Unproved("it cuts another axis, or runs backwards")
    return parts


def _width_tensors(
    constants: Constants, whole: Tensor, width: int, rank: int | None
) -> dict[Tensor, np.ndarray]:
    """The tensors that hold the last axis's size, from which torch's `chunk` works out bounds."""
    found = {}
    for node in whole.outputs:
        if rank is None or not node.is_op("Shape"):
            continue
        sizes = np.array([*[_FREE] * (rank - 1), width], np.int64)
        shape = {node.outputs[0]: sizes[node.attrs.get("start") : node.attrs.get("end")]}
        picks = [pick for pick in node.outputs[0].outputs if _picks_fixed_places(constants, pick)]
        for tensor in (*shape, *(pick.outputs[0] for pick in picks)):
            value = constants.fixed_value(tensor, shape)
            if value is not None and np.all(value == width):
                found[tensor] = value
    return found


def _picks_fixed_places(constants: Constants, node: Node) -> bool:
    places = (tensor for tensor in node.inputs[1:] if tensor.name)
    return node.is_op("Gather", "Slice") and all(map(constants.is_fixed, places))

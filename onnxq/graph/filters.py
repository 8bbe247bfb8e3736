"""Find the filters: the constant weights of convolutions and recurrent layers."""

import math
from dataclasses import dataclass

import numpy as np

from onnxq.graph.constants import Constants
from onnxq.graph.ir import Node, Tensor, producer
from onnxq.graph.matrices import Use, Weight, root_view, stored_as, why_not_float
from onnxq.graph.model import Model
from onnxq.graph.ops import CONVOLUTIONS, MICROSOFT, RECURRENT

_LEAST_RANK = 3


@dataclass(eq=False)
class Filter(Weight):
    """The weight of a Conv or a recurrent layer, with a row for each output channel.

    A ConvTranspose's is `transposed`: within each of its `groups`, the root has the inputs first.
    """

    shape: tuple[int, ...] = ()  # with the rows first
    groups: int = 1

    def values(self) -> np.ndarray:
        values = self.constants.value(self.root)
        if self.transposed:
            values = values.reshape(self.groups, -1, *values.shape[1:]).swapaxes(1, 2)
        return values.reshape(self.n, self.k)


@dataclass(eq=False)
class FilterUse(Use):
    weight: Filter

    @property
    def output(self) -> Tensor:
        # A recurrent layer may give its last state alone.
        return next(tensor for tensor in self.node.outputs if tensor.name)


def find_filter_uses(model: Model) -> list[FilterUse]:
    """In the graph's order. A filter that cannot be quantized has a `reason`."""
    constants = model.constants
    filters: dict[Tensor, Filter] = {}
    uses = []
    for node in model.nodes():
        for slot in _filter_slots(node):
            operand = node.input(slot)
            if operand is None or not constants.is_constant(operand):
                continue
            root = operand
            while (copy := producer(root)) and copy.is_op("Identity"):
                root = copy.inputs[0]
            if root not in filters:
                filters[root] = _new_filter(root, node, constants)
            weight = filters[root]
            dtype = root_view(root, constants).dtype
            use = FilterUse(node, weight, slot, 0, weight.name, weight.shape, dtype, False, True)
            weight.uses.append(use)
            uses.append(use)
    return uses


def _filter_slots(node: Node) -> tuple[int, ...]:
    if node.domain not in ("", MICROSOFT) or not any(tensor.name for tensor in node.outputs):
        return ()
    if node.op in RECURRENT:
        return (1, 2)
    return (1,) if node.op in CONVOLUTIONS else ()


def _new_filter(root: Tensor, node: Node, constants: Constants) -> Filter:
    view = root_view(root, constants)
    shape, reason = view.shape, view.reason or why_not_float(view, root, constants)
    groups = node.attrs.get("group", 1) if node.op == "ConvTranspose" else 1
    if len(shape) < _LEAST_RANK or groups < 1 or shape[0] % groups:
        reason = reason or f"a shape that {node.op} does not take"
    # Where each of several groups has one output channel, a stored row lies within one already.
    transposed = not reason and node.op == "ConvTranspose" and (groups == 1 or shape[1] > 1)
    if transposed:
        shape = (groups * shape[1], shape[0] // groups, *shape[2:])
    row_axes = 2 if node.op in RECURRENT else 1  # directions, then gates and units
    n, k = math.prod(shape[:row_axes]), math.prod(shape[row_axes:])
    name, stored_bytes = stored_as(root, constants)
    common = (name, n, k, root, transposed, stored_bytes, reason, constants)
    return Filter(*common, shape=shape, groups=groups)

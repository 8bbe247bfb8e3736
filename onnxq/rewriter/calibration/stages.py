"""Group a model's MatMuls by the tensor that they read, in the order that they run."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from onnxq.graph import Filter, Linear, Model, Node, Tensor, Use, ops
from onnxq.graph.ir import only_reader, producer
from onnxq.model.interface import Sample, real_rows
from onnxq.running.probing.pieces import Values
from onnxq.running.probing.sessions import widened


@dataclass
class Stage:
    """MatMuls of one input, such as the q, k and v projections, which share a Hessian."""

    input: Tensor
    transposed: bool
    uses: list[Linear] = field(default_factory=list)
    residual: Tensor | None = None  # what a lone MatMul's output is added to

    @property
    def tensors(self) -> list[Tensor]:
        return [self.input] if self.residual is None else [self.input, self.residual]

    def rows(self, values: Values, sample: Sample) -> np.ndarray:
        """The input as [rows, K], without padding."""
        array = values[self.input.name]
        if self.transposed and array.ndim > 1:
            array = array.swapaxes(-1, -2)
        rows = real_rows(array, sample).reshape(-1, self.uses[0].k)  # an expert may get none
        return rows.astype(np.float32, copy=False)


def why_not_calibrated(use: Use) -> str | None:
    if use.node.graph.parent is not None:
        return "inside a subgraph"
    is_einsum = isinstance(use, Linear) and use.spelling.opaque and use.node.op == "Einsum"
    return "not used as a plain matrix product" if use.crosswise or is_einsum else None


def find_stages(model: Model, uses: Iterable[Use]) -> list[Stage]:
    """The stages of those `uses` that are MatMuls and can be calibrated."""
    position = {node: index for index, node in enumerate(model.graph.nodes)}
    products = [use for use in uses if isinstance(use, Linear) and not why_not_calibrated(use)]
    stages: dict[tuple[Tensor, bool], Stage] = {}
    for use in sorted(products, key=lambda use: position[use.node]):
        key = (use.input, use.spelling.transpose_input)
        stages.setdefault(key, Stage(*key)).uses.append(use)
    for stage in stages.values():
        if len(stage.uses) == 1:
            stage.residual = _residual(model, stage.uses[0], position)
    return list(stages.values())


def _residual(model: Model, use: Linear, position: dict[Node, int]) -> Tensor | None:
    """The tensor that a MatMul's output is added to, if that tensor is computed before it."""
    spelling = use.spelling
    if spelling.opaque or spelling.transpose_output or spelling.alpha != 1:
        return None
    tensor = use.output
    while node := only_reader(tensor):
        if node.is_op("Add") or (node.key in ops.NORMS and ops.NORMS[node.key].skip):
            if tensor not in node.inputs[:2] or node.graph is not model.graph:
                return None
            other = node.inputs[1] if node.inputs[0] is tensor else node.inputs[0]
            if not model.constants.is_constant(other):
                source = producer(other)
                return other if source is None or position[source] < position[use.node] else None
        elif not node.is_op("Reshape", "Cast", "Identity", "Dropout"):
            return None
        tensor = node.outputs[0]
    return None


def operand(use: Use) -> Tensor:
    return use.node.inputs[use.slot]


def as_operand(use: Use, matrix: np.ndarray) -> np.ndarray:
    """An [N, K] matrix in the shape and type that `use` reads in a piece."""
    values = (matrix.T if use.swapped else matrix).reshape(use.shape)
    if isinstance(weight := use.weight, Filter) and weight.transposed:
        by_group = values.reshape(weight.groups, -1, *use.shape[1:]).swapaxes(1, 2)
        values = by_group.reshape(-1, *by_group.shape[2:])
    return widened(np.ascontiguousarray(values, use.dtype))

"""The records of a model's weight matrices, and of the MatMuls and lookups that use them."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import numpy as np

from onnxq.graph import storage
from onnxq.graph.constants import Constants, stored_proto
from onnxq.graph.evaluator import FLOAT_TYPES, CannotEvaluate
from onnxq.graph.ir import Node, Tensor, producer
from onnxq.graph.linear_spellings import Spelling
from onnxq.graph.routing import Stack

MIN_ELEMENTS = 1024  # smaller weights stay float
WEIGHT_OPS = ("MatMul", "Gemm", "Einsum", "Gather", "FusedMatMul", "FusedGemm", "Attention")
ALREADY_QUANTIZED = "already quantized"


@dataclass(eq=False)
class Weight:
    """One stored matrix, seen as [n, k]: output features by input features, or rows by width."""

    name: str
    n: int
    k: int
    root: Tensor  # the constant that every use is a view of
    transposed: bool  # root is [k, n]
    stored_bytes: int  # of the data that root is, or is computed from
    reason: str | None  # why it cannot be quantized
    constants: Constants = field(repr=False)
    uses: list[Use] = field(default_factory=list, repr=False)

    def values(self) -> np.ndarray:
        """The [n, k] matrix in its stored type: read-only, and maybe a view of a mapped file."""
        values = self.constants.value(self.root)
        return values.reshape(self.k, self.n).T if self.transposed else values.reshape(self.n, -1)


@dataclass(eq=False)
class Use:
    node: Node
    weight: Weight
    slot: int  # the node's input that holds the weight
    input_slot: int  # the one that holds the activation, or the indices
    name: str  # of the initializer that this use reads
    shape: tuple[int, ...]  # of the weight operand
    dtype: np.dtype | None
    swapped: bool  # the operand's matrix is [weight.k, weight.n]
    rows_are_outputs: bool  # the operand's matrix is [self.n, self.k]
    routed: RoutedLinear | None = field(default=None, kw_only=True)  # what it is an expert of

    @property
    def input(self) -> Tensor:
        return self.node.inputs[self.input_slot]

    @property
    def output(self) -> Tensor:
        return self.node.outputs[0]

    @property
    def crosswise(self) -> bool:
        """This use wants the transpose of the weight, which is stored to suit another use."""
        return self.swapped == self.rows_are_outputs

    @property
    def n(self) -> int:
        return self.weight.k if self.crosswise else self.weight.n

    @property
    def k(self) -> int:
        return self.weight.n if self.crosswise else self.weight.k


@dataclass(eq=False)
class Linear(Use):
    """A use by a MatMul, Gemm or Einsum, or by a fused op that holds one."""

    spelling: Spelling


@dataclass(eq=False)
class Lookup(Use):
    """A Gather of the rows (or, if not `rows_are_outputs`, the columns) of a table."""


@dataclass(eq=False)
class RoutedLinear:
    """One projection of a mixture of experts: each token times the experts that it chose.

    Its tensors are read from the nodes each time, since a pass may put a rounding in front.
    """

    uses: list[Linear]  # one for each expert
    stack: Stack
    per_choice: bool  # the input has a row for each choice, not for each token
    chosen: Tensor
    nodes: list[Node]  # all on the way from the input to the output, in order
    bias: Tensor | None = None
    weighing: Node | None = None  # the node that reads the weights of the sum

    @property
    def input(self) -> Tensor:
        return self.nodes[0].inputs[0]

    @property
    def weights(self) -> Tensor | None:
        return self.weighing.inputs[0] if self.weighing else None

    @property
    def output(self) -> Tensor:
        return self.nodes[-1].outputs[0]


@dataclass
class View:
    """A constant operand, as a matrix that is its root's or the transpose of that."""

    root: Tensor
    shape: tuple[int, ...]
    dtype: np.dtype | None
    transposed: bool = False
    reason: str | None = None


def root_view(tensor: Tensor, constants: Constants) -> View:
    stored = stored_proto(tensor)
    if stored is not None:
        shape = tuple(stored.dims)
        return View(tensor, shape, storage.numpy_type(stored.data_type))
    if constants.is_dequantized(tensor):
        return _dequantized_view(tensor, constants)
    try:
        value = constants.value(tensor)
    except CannotEvaluate as error:
        return View(tensor, (), None, reason=str(error))
    return View(tensor, value.shape, value.dtype)


def _dequantized_view(tensor: Tensor, constants: Constants) -> View:
    node = producer(tensor)
    assert node is not None
    if "K" in node.attrs and "N" in node.attrs:
        shape = (node.attrs["N"], node.attrs["K"])
    else:
        shapes = [tuple(getattr(stored_proto(t), "dims", ())) for t in constants.sources(tensor)]
        shape = max(shapes, key=math.prod, default=())
    return View(tensor, shape, FLOAT_TYPES[0], reason=ALREADY_QUANTIZED)


def why_not_float(view: View, operand: Tensor, constants: Constants) -> str | None:
    """Why an operand is not a fixed tensor that the file holds in float."""
    if constants.is_overridable(operand):
        return "overridable: the initializer is also a graph input"
    if view.dtype not in FLOAT_TYPES:
        return f"element type {view.dtype}"
    if stored_proto(view.root) is None:
        largest, size = stored_proto(largest_source(view.root, constants)), math.prod(view.shape)
        dtype = storage.numpy_type(largest.data_type) if largest else None
        # Bytes that hold at least one bit for each value are the codes of some quantizer.
        if largest and dtype and dtype.itemsize == 1 and 8 * math.prod(largest.dims) >= size:
            return ALREADY_QUANTIZED
    return None


def _source_bytes(tensor: Tensor) -> int:
    stored = stored_proto(tensor)
    return storage.byte_size(stored) if stored else 0


def largest_source(root: Tensor, constants: Constants) -> Tensor:
    return max(constants.sources(root), key=_source_bytes, default=root)


def stored_as(root: Tensor, constants: Constants) -> tuple[str, int]:
    """The name that a constant goes by, and the bytes of all that it is computed from."""
    return largest_source(root, constants).name, sum(map(_source_bytes, constants.sources(root)))

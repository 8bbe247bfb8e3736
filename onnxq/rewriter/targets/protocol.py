"""What the planner and the passes ask of a target."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from onnx import helper

from onnxq.graph import Tensor, Use
from onnxq.graph.edit import Builder
from onnxq.graph.save import Store
from onnxq.quant import Packing, QuantizedWeight, WeightFormat
from onnxq.quant.activation import ActivationFormat


@dataclass(frozen=True)
class IntegerForm:
    """The operands of an integer MatMul; see integer.py."""

    code_type: np.dtype  # of the weight: int8 or uint8
    input_zero: int  # the uint8 code that stands for an activation of 0


@dataclass(frozen=True)
class StoredWeight:
    """A quantized [n, k] weight, as tensors of the main graph in the target's own layout."""

    codes: Tensor
    scales: Tensor
    zeros: Tensor | None
    n: int
    k: int
    bits: int
    block_size: int
    scale_type: np.dtype
    transposed: bool = False  # the codes are [k, n]
    # With ONNX Runtime's own ops, a linear is MatMulNBits unless one of these is set.
    expands: bool = False  # it is a MatMul by the float matrix
    integer: IntegerForm | None = None  # it is an integer MatMul


@dataclass(frozen=True)
class Epilogue:
    """What a linear does besides multiplying; see docs/ops.md."""

    bias: Tensor | None = None
    residual: Tensor | None = None
    gate: str | None = None
    split: tuple[int, ...] = ()
    activation: str | None = None


@dataclass(frozen=True)
class Rounding:
    format: ActivationFormat
    noise_key: int = 0  # tells the sites' noise apart, for stochastic rounding
    value_range: tuple[float, float] | None = None  # for a static scale


class Target(Protocol):
    """Other code asks a target what it can do, and never compares its name."""

    NAME: str
    IR_VERSION: int
    WEIGHT_OPSET: int
    HAS_OWN_OPS: bool  # `ai.onnxq` nodes, which fuse neighbours and need our library for speed
    HAS_MATMUL: bool  # it is a MatMulTarget; otherwise the model's nodes read a dequantized weight
    FOLLOWS_TENSORRT: bool  # grids are symmetric by default, and activation scales may be static
    ATTENTION_OPS: tuple[str, ...]  # those that it can write, the default first
    EXPERT_OP: str | None  # the node for a stack of experts

    def packing(self, format: WeightFormat) -> Packing:
        """How a format's codes are stored, which may be in a wider width."""

    def grid(
        self, length: int, k: int, scale_type: np.dtype, dtype: np.dtype
    ) -> tuple[int, np.dtype]:
        """The block size that rows of `k` are padded to, and the type that scales are stored in."""

    def rounding_opset(self, format: ActivationFormat) -> int:
        """The lowest opset for a rounding. Raises InputError if the target cannot express it."""

    def store(self, b: Builder, data: Store, weight: QuantizedWeight, use: Use) -> StoredWeight:
        """Write a weight out. `use` is the one that its layout should suit."""

    def dequantize(self, b: Builder, weight: StoredWeight, dtype: np.dtype) -> Tensor:
        """The float matrix: [n, k], or [k, n] if it is stored transposed."""

    def round(self, b: Builder, x: Tensor, dtype: np.dtype, rounding: Rounding) -> Tensor: ...


class MatMulTarget(Protocol):
    def matmul(
        self,
        b: Builder,
        x: Tensor,
        weight: StoredWeight,
        dtype: np.dtype,
        compute: str,
        epilogue: Epilogue,
    ) -> list[Tensor]: ...

    def lookup(
        self, b: Builder, indices: Tensor, weight: StoredWeight, dtype: np.dtype
    ) -> Tensor: ...


def add_initializer(
    b: Builder,
    data: Store,
    word: str,
    values: np.ndarray,
    data_type: int | None = None,
    dims: tuple[int, ...] | None = None,
) -> Tensor:
    """Add a large constant. Packed values come with the type and dimensions that they stand for."""
    data_type = data_type or helper.np_dtype_to_tensor_dtype(values.dtype)
    proto = data.tensor(
        b.fresh_name(word), data_type, values.shape if dims is None else dims, values
    )
    return b.graph.add_constant(proto)

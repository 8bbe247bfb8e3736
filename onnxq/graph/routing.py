"""A MatMul with each token's own experts, in standard ops.

The choices are sorted by expert and split, and each expert multiplies its share. So a token reads
only its own experts, and each of them is a plain MatMul, to be quantized and calibrated as one.
These functions are the one spelling: it is written with them, and recognized by them.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from onnx import TensorProto

ROUTING_OPSET = 13


class Speller(Protocol):
    """Makes nodes. Lists and arrays among the inputs stand for constants."""

    def op(self, op: str, *inputs: Any, **attrs: Any) -> Any: ...
    def outputs(self, op: str, count: int, *inputs: Any, **attrs: Any) -> Sequence[Any]: ...


class Stack(NamedTuple):
    experts: int
    n: int
    k: int


def routed_linear(
    b: Speller,
    a: Any,
    chosen: Any,
    stack: Stack,
    multiply: Callable[[int, Any], Any],
    *,
    per_choice: bool,
) -> Any:
    """[..., C, N], from `chosen` [..., C] and `a`, which is [..., C, K] or else [..., K]."""
    flat, shape = b.op("Reshape", chosen, [-1]), b.op("Shape", chosen)
    count = b.op("Shape", flat)
    order = b.outputs("TopK", 2, flat, count, largest=0)[1]
    places = b.outputs("TopK", 2, order, count, largest=0)[1]
    is_chosen = b.op("Equal", b.op("Reshape", chosen, [-1, 1]), np.arange(stack.experts))
    sizes = b.op("ReduceSum", b.op("Cast", is_chosen, to=TensorProto.INT64), [0], keepdims=0)

    sources = order if per_choice else b.op("Div", order, b.op("Gather", shape, [-1]))
    rows = b.op("Gather", b.op("Reshape", a, [-1, stack.k]), sources)
    shares = b.outputs("Split", stack.experts, rows, sizes)
    joined = b.op("Concat", *(multiply(*pair) for pair in enumerate(shares)), axis=0)
    return b.op("Reshape", b.op("Gather", joined, places), b.op("Concat", shape, [stack.n], axis=0))


def with_bias(b: Speller, linears: Any, chosen: Any, bias: Any) -> Any:
    return b.op("Add", linears, b.op("Gather", bias, chosen))


def weighted_sum(b: Speller, linears: Any, weights: Any) -> Any:
    weighted = b.op("Mul", linears, b.op("Unsqueeze", weights, [-1]))
    return b.op("ReduceSum", weighted, [-2], keepdims=0)

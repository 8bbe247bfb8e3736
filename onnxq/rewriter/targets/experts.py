"""The nodes for stacked experts: our ExpertMatMul, and ONNX Runtime's QMoE."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import onnx

from onnxq.analysis.activation_functions import Activation
from onnxq.graph import Constant, Tensor, routing
from onnxq.graph.activations import activation
from onnxq.graph.edit import Builder
from onnxq.graph.ops import MICROSOFT
from onnxq.rewriter.targets import custom, ort
from onnxq.rewriter.targets.functions import call
from onnxq.rewriter.targets.protocol import Epilogue, StoredWeight
from onnxq.rewriter.targets.widening import widened

_FLOAT32 = np.dtype(np.float32)
_QMOE_FUNCTIONS = {"relu": "relu", "silu": "silu", "gelu_tanh": "gelu"}


class Experts(NamedTuple):
    stack: routing.Stack
    weight: StoredWeight  # of all their rows
    bias: Tensor | None


def expert_matmul(
    b: Builder,
    a: Tensor,
    chosen: Tensor,
    weights: Tensor | None,
    experts: Experts,
    dtype: np.dtype,
    compute: str,
    gate: str | None,
    *,
    per_choice: bool,
) -> Tensor:
    stack, weight, bias = experts

    def body(inner: Builder, formal: dict[str, Any]) -> list[Tensor]:
        # The runtime cuts the stack up once, as it loads.
        each = _each_expert(inner, widened(inner, custom.inside(weight, formal)), stack)

        def multiply(expert: int, share: Tensor) -> Tensor:
            return ort.matmul(inner, share, each[expert], dtype, compute, Epilogue())[0]

        y = routing.routed_linear(
            inner, formal["A"], formal["chosen"], stack, multiply, per_choice=per_choice
        )
        if bias:
            y = routing.with_bias(inner, y, formal["chosen"], formal["bias"])
        y = inner.cast(y, dtype, np.float32)  # the CPU has little arithmetic in bfloat16
        if gate:
            first, second = (inner.slice(y, -1, start, stack.n, 2) for start in (0, 1))
            y = inner.op("Mul", activation(inner, first, gate, _FLOAT32), second)
        if weights:
            y = routing.weighted_sum(inner, y, inner.cast(formal["weights"], dtype, np.float32))
        return [inner.cast(y, np.float32, dtype)]

    inputs = {"A": a, "chosen": chosen, **custom.weight_inputs(weight)}
    inputs |= {"bias": bias, "weights": weights}
    attrs = custom.weight_attrs(weight) | {"N": stack.n, "experts": stack.experts}
    attrs |= {"bits": weight.bits, "compute": compute} | ({"gate": gate} if gate else {})
    variant = (weight.scale_type.name, per_choice)
    return call(b, "ExpertMatMul", inputs, attrs, [dtype], body, variant)[0]


def _each_expert(b: Builder, whole: StoredWeight, stack: routing.Stack) -> list[StoredWeight]:
    def cut(tensor: Tensor | None) -> list[Any]:
        if tensor is None:
            return [None] * stack.experts
        return b.outputs("Split", stack.experts, tensor, [stack.n] * stack.experts)

    parts = zip(cut(whole.codes), cut(whole.scales), cut(whole.zeros), strict=True)
    return [replace(whole, codes=c, scales=s, zeros=z, n=stack.n) for c, s, z in parts]


def qmoe(
    b: Builder,
    x: Tensor,
    chosen: Tensor,
    weights: Tensor,
    up: Experts,
    down: Experts,
    between: Activation,
    dtype: np.dtype,
    compute: str,
) -> Tensor:
    """QMoE chooses by scores of its own, so it is given ones that repeat the model's choice."""
    working = dtype if dtype == up.weight.scale_type == down.weight.scale_type else _FLOAT32
    (count, _, k), choices = up.stack, int(chosen.shape[-1])
    is_chosen = b.op("Equal", b.op("Reshape", chosen, [-1, choices, 1]), np.arange(count))
    marks = b.cast(is_chosen, bool, working)
    shares = b.op("Reshape", b.cast(weights, dtype, working), [-1, choices, 1])
    scores, mix = (
        b.op("ReduceSum", t, [1], keepdims=0) for t in (marks, b.op("Mul", marks, shares))
    )

    def operands(experts: Experts) -> list[Tensor | None]:
        weight = experts.weight
        codes, scales, zeros = (
            tensor and _by_expert(b, tensor, experts.stack)
            for tensor in (weight.codes, weight.scales, weight.zeros)
        )
        assert scales
        bias = experts.bias and b.cast(experts.bias, dtype, working)
        return [codes, b.cast(scales, weight.scale_type, working), bias, zeros]

    (*first, first_zeros), (*second, second_zeros) = operands(up), operands(down)
    y = b.op(
        "QMoE",
        b.op("Reshape", b.cast(x, dtype, working), [-1, k]),
        scores,
        *(*first, *second, None, None, None, first_zeros, second_zeros, None),
        mix,
        domain=MICROSOFT,
        k=choices,
        expert_weight_bits=up.weight.bits,
        block_size=up.weight.block_size,
        weights_prepacked=0,  # the default means a provider's own layout
        accuracy_level=ort.INT8_ACCURACY_LEVEL if compute == "int8" else 0,
        **_activation_attrs(between),
    )
    return b.reshape_like(b.cast(y, working, dtype), x)


def _by_expert(b: Builder, tensor: Tensor, stack: routing.Stack) -> Tensor:
    """As [E, N, the rest]. A stored tensor is declared so, to spare the runtime a copy."""
    if not isinstance(tensor, Constant):
        return b.op("Reshape", tensor, [stack.experts, stack.n, -1])
    proto = onnx.TensorProto()
    proto.CopyFrom(tensor.proto)
    proto.dims[:] = stack.experts, stack.n, tensor.size // (stack.experts * stack.n)
    return b.model.graph.add_constant(proto)


def _activation_attrs(between: Activation) -> dict[str, Any]:
    if between.rows is None:
        return {"activation_type": _QMOE_FUNCTIONS[between.name]}
    alpha, beta, limit = between.clamped
    attrs = {"activation_type": "swiglu", "swiglu_fusion": 1}
    attrs |= {"activation_alpha": alpha, "activation_beta": beta}
    return attrs | ({"swiglu_limit": limit} if math.isfinite(limit) else {})

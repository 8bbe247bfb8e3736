"""ONNX Runtime's MoE node, in standard ops."""

import math

import numpy as np
from onnx import TensorProto

from onnxq.graph import routing
from onnxq.graph.activations import activation
from onnxq.graph.edit import Builder
from onnxq.graph.gathered_experts import stack_shape, stacked_linear
from onnxq.graph.ir import Node, Tensor
from onnxq.graph.matrices import root_view
from onnxq.graph.model import Model
from onnxq.graph.ops import MICROSOFT

_UP, _DOWN, _LINEAR = 2, 4, 6  # the inputs that hold weights; each one's bias follows it
_FUNCTIONS = {"relu": "relu", "silu": "silu", "gelu": "gelu_tanh", "geglu": "gelu_tanh"}
_KNOWN = {"k", "activation_type", "normalize_routing_weights", "swiglu_fusion", "swiglu_limit"}
_KNOWN |= {"activation_alpha", "activation_beta"}


def is_plain_moe(model: Model, node: Node) -> bool:
    """Whether its weights are fixed, and all that it is asked to do can be spelled out."""
    if not node.is_op("MoE", domain=MICROSOFT):
        return False
    if any(value for name, value in node.attrs.items() if name not in _KNOWN):
        return False
    kind = node.attrs.get("activation_type", "relu")
    if kind.endswith("glu") and _is_fused(node) == bool(node.input(_LINEAR)):
        return False
    slots = (_UP, _DOWN, _LINEAR) if node.input(_LINEAR) else (_UP, _DOWN)
    is_fixed = all(stack_shape(model, node.input(slot)) for slot in slots)
    return is_fixed and kind in (*_FUNCTIONS, "swiglu", "identity")


def _is_fused(node: Node) -> bool:
    is_gated = node.attrs.get("activation_type", "").endswith("glu")
    return is_gated and node.attrs.get("swiglu_fusion", 0) in (1, 2)


def _down_stack(model: Model, node: Node) -> routing.Stack | None:
    """Old files declare each matrix's sizes the other way round, over the same bytes."""
    up, (count, *sizes) = (root_view(node.inputs[s], model.constants).shape for s in (_UP, _DOWN))
    width, parts = (node.inputs[0].shape or (None,))[-1], 1 + _is_fused(node)
    readings = set()
    for order in (1, -1):
        hidden, inner = sizes[::order]
        fits_input = width == hidden or not isinstance(width, int)
        if fits_input and up == (count, *(parts * inner, hidden)[::order]):
            readings.add(routing.Stack(count, hidden, inner))
    return readings.pop() if len(readings) == 1 else None


def spell_moe(b: Builder, node: Node) -> Tensor | None:
    """The node's result in other nodes, or None if the sizes of its weights are in doubt."""
    (x, logits), down = node.inputs[:2], _down_stack(b.model, node)
    if down is None:
        return None
    (count, hidden, inner), dtype = down, root_view(node.inputs[_DOWN], b.model.constants).dtype
    assert dtype is not None
    # These tell later steps the type and the rank, which inference loses after the runtime's ops.
    logits = b.op("Reshape", b.op("Cast", logits, to=TensorProto.FLOAT), [-1, count])
    scores = b.op("Softmax", logits, axis=-1)
    best, chosen = b.outputs("TopK", 2, scores, [node.attrs.get("k", 1)])
    if node.attrs.get("normalize_routing_weights"):
        best = b.op("Div", best, b.reduce_last("ReduceSum", best))

    def project(slot: int, a: Tensor) -> Tensor:
        matrices, bias = node.inputs[slot], node.input(slot + 1)
        stack = (
            down if slot == _DOWN else routing.Stack(count, inner * (1 + _is_fused(node)), hidden)
        )
        if root_view(matrices, b.model.constants).shape != stack:
            matrices = b.op("Reshape", matrices, list(stack))
        y = stacked_linear(b, a, chosen, matrices, stack, by_rows=True, per_choice=slot == _DOWN)
        return routing.with_bias(b, y, chosen, bias) if bias else y

    rows = b.op("Reshape", x, [-1, hidden])
    gate, linear = project(_UP, rows), project(_LINEAR, rows) if node.input(_LINEAR) else None
    if _is_fused(node):
        is_interleaved = node.attrs["swiglu_fusion"] == 1
        in_turn = [(0, 2 * inner, 2), (1, 2 * inner, 2)]
        cuts = in_turn if is_interleaved else [(0, inner, 1), (inner, 2 * inner, 1)]
        gate, linear = (b.slice(gate, -1, *cut) for cut in cuts)
    y = project(_DOWN, _activated(b, node, gate, linear, dtype))
    y = routing.weighted_sum(b, y, b.cast(best, np.float32, dtype))
    return b.reshape_like(y, x)


def _activated(
    b: Builder, node: Node, gate: Tensor, linear: Tensor | None, dtype: np.dtype
) -> Tensor:
    def number(name: str, default: float) -> np.ndarray:
        with np.errstate(over="ignore"):
            return np.array(node.attrs.get(name, default)).astype(dtype)

    kind = node.attrs.get("activation_type", "relu")
    if kind == "swiglu":
        if np.isfinite(limit := number("swiglu_limit", math.inf)):
            gate, linear = (
                b.op("Clip", gate, None, limit),
                b.op("Clip", linear, np.array(-limit), limit),
            )
        gate = b.op("Mul", gate, b.op("Sigmoid", b.op("Mul", gate, number("activation_alpha", 1))))
        linear = b.op("Add", linear, number("activation_beta", 0))
    elif kind != "identity":
        gate = activation(b, gate, _FUNCTIONS[kind], dtype)
    return b.op("Mul", gate, linear) if linear else gate

"""ONNX Runtime's MoE node, in standard ops."""

import math

import numpy as np

from onnxq.graph import routing
from onnxq.graph.activations import activation
from onnxq.graph.edit import Builder
from onnxq.graph.gathered import stack_shape, stacked_product
from onnxq.graph.ir import Node, Tensor
from onnxq.graph.matrices import root_view
from onnxq.graph.model import Model
from onnxq.graph.products import MICROSOFT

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
    kind, is_fused = node.attrs.get("activation_type", "relu"), _is_fused(node)
    slots = (_UP, _DOWN, _LINEAR) if node.input(_LINEAR) else (_UP, _DOWN)
    shapes = [stack_shape(model, node.input(slot)) or () for slot in slots]
    if not all(shapes) or kind not in (*_FUNCTIONS, "swiglu", "identity"):
        return False
    if kind.endswith("glu") and is_fused == bool(node.input(_LINEAR)):
        return False
    # Old files declare the last two axes the other way round, and providers differ on those.
    count, hidden, inner = shapes[1]
    up = (count, inner * (1 + is_fused), hidden)
    return all(shape == up for shape in (shapes[0], *shapes[2:])) and _has_width(node, hidden)


def _is_fused(node: Node) -> bool:
    is_gated = node.attrs.get("activation_type", "").endswith("glu")
    return is_gated and node.attrs.get("swiglu_fusion", 0) in (1, 2)


def _has_width(node: Node, hidden: int) -> bool:
    width = (node.inputs[0].shape or (None,))[-1]
    return width == hidden or not isinstance(width, int)


def spell_moe(b: Builder, node: Node) -> Tensor:
    x, logits = node.inputs[:2]
    down = root_view(node.inputs[_DOWN], b.model.constants)
    (_, hidden, inner), dtype = down.shape, down.dtype
    assert dtype is not None
    scores = b.op("Softmax", b.cast(logits, dtype, np.float32), axis=-1)
    best, chosen = b.outputs("TopK", 2, scores, [node.attrs.get("k", 1)])
    if node.attrs.get("normalize_routing_weights"):
        best = b.op("Div", best, b.reduce_last("ReduceSum", best))

    def project(slot: int, a: Tensor) -> Tensor:
        matrices, bias = node.inputs[slot], node.input(slot + 1)
        stack = routing.Stack(*root_view(matrices, b.model.constants).shape)
        y = stacked_product(b, a, chosen, matrices, stack, by_rows=True, per_choice=slot == _DOWN)
        return routing.with_bias(b, y, chosen, bias) if bias else y

    rows = b.op("Reshape", x, [-1, hidden])
    gate, linear = project(_UP, rows), project(_LINEAR, rows) if node.input(_LINEAR) else None
    if _is_fused(node):
        is_interleaved = node.attrs["swiglu_fusion"] == 1
        cuts = (
            [(0, 2 * inner, 2), (1, 2 * inner, 2)]
            if is_interleaved
            else [(0, inner), (inner, 2 * inner)]
        )
        gate, linear = (b.slice(gate, -1, *cut) for cut in cuts)
    y = project(_DOWN, _activated(b, node, gate, linear, dtype))
    y = routing.weighted_sum(b, y, b.cast(best, np.float32, dtype))
    return b.op("Reshape", y, b.op("Shape", x))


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

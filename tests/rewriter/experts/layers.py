"""A layer of experts, as each kind of exporter writes it. Its weights lose nothing at 4 bits."""

import numpy as np

from onnxq.graph import routing
from tests.graphs import Builder, model, node, normal, ternary

EXPERTS, CHOICES, HIDDEN, INNER = 5, 2, 64, 32
FEEDS = {"x": normal(7, HIDDEN)}


class Speller(Builder):
    def outputs(self, op, count, *inputs, **attributes):
        return self.op(op, *inputs, outputs=count, **attributes)


def halves(b, both):
    return b.op("Split", both, [INNER, INNER], outputs=2, axis=-1)


def turns(b, both):
    return [b.op("Slice", both, [start], [2 * INNER], [-1], [2]) for start in (0, 1)]


def silu(b, x):
    return b.op("Mul", x, b.op("Sigmoid", x))


def swiglu(b, both):
    gate, up = halves(b, both)
    return b.op("Mul", silu(b, gate), up)


def up_then_gelu(b, both):
    up, gate = turns(b, both)
    return b.op("Mul", up, b.op("Gelu", gate, approximate="tanh"))


def clamped(b, both):
    gate, up = turns(b, both)
    gate, up = b.op("Min", gate, 0.7), b.op("Clip", up, -0.7, 0.7)
    return b.op(
        "Mul", b.op("Mul", gate, b.op("Sigmoid", b.op("Mul", gate, 1.7))), b.op("Add", up, 1.0)
    )


def clamped_late(b, both):
    """It differs from SwiGLU only for large values."""
    gate, up = halves(b, both)
    return b.op("Mul", b.op("Min", silu(b, gate), 30.0), up)


def relu(b, x):
    return b.op("Relu", x)


def routed_layer(between=swiglu, *, bias=True, weights=ternary, score="Sigmoid", extra_outputs=()):
    """As `onnxq export` writes it, with a routing rule that QMoE does not have."""
    b = Speller()
    logits = b.linear("x", "router", HIDDEN, 4 * EXPERTS)
    scores = b.op(score, b.op("Slice", logits, [0], [EXPERTS], [-1]))
    shares, chosen = b.outputs("TopK", 2, scores, [CHOICES])

    def project(name, a, n, k, per_choice):
        def multiply(expert, share):
            matrix = b.constant(weights(k, n, seed=len(b.weights)), f"{name}.{expert}")
            return b.op("MatMul", share, matrix, name=f"{name}/{expert}")

        stack = routing.Stack(EXPERTS, n, k)
        y = routing.routed_linear(b, a, chosen, stack, multiply, per_choice=per_choice)
        return routing.with_bias(b, y, chosen, normal(EXPERTS, n) / 4) if bias else y

    both = project("up", "x", INNER if between is relu else 2 * INNER, HIDDEN, False)
    both = b.op("Identity", both, name="both")
    y = routing.weighted_sum(b, project("down", between(b, both), HIDDEN, INNER, True), shares)
    b.op("Add", "x", y, name="y")
    layer = model(b.nodes, FEEDS, {}, ("y", *extra_outputs), opset=21)
    layer.graph.initializer.extend(b.weights)
    layer.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "tokens"
    return layer


def moe_layer(dtype=np.float32, *, linear=False, weights=ternary, **attributes):
    """ONNX Runtime's own node. With `linear`, gate and up are two stacks."""
    n = 2 * INNER if attributes.get("swiglu_fusion") else INNER
    constants = {
        "router": normal(HIDDEN, EXPERTS) / 8,
        "up": weights(EXPERTS, n, HIDDEN),
        "up_bias": normal(EXPERTS, n) / 4,
        "down": weights(EXPERTS, HIDDEN, INNER, seed=1),
        "down_bias": normal(EXPERTS, HIDDEN) / 4,
    }
    constants |= {"linear": weights(EXPERTS, n, HIDDEN, seed=2)} if linear else {}
    inputs = ["x", "logits", *list(constants)[1:]]
    nodes = [
        node("MatMul", ["x", "router"], ["logits"]),
        node("MoE", inputs, ["y"], "moe", domain="com.microsoft", k=CHOICES, **attributes),
    ]
    constants = {name: values.astype(dtype) for name, values in constants.items()}
    return model(nodes, {"x": FEEDS["x"].astype(dtype)}, constants, dtype=dtype)

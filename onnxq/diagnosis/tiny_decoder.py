"""A Llama of our own ops with random weights, run through the decoding loop on CUDA and on the CPU.

The kernel cases run one op on an idle card. This covers what they cannot: kernels that overlap, a
KV cache that stays in place and grows, batches, and CUDA graphs.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from onnxq.decoding import Loop, open_loop
from onnxq.diagnosis.case import Case
from onnxq.errors import CheckFailed
from onnxq.model.bundle import Bundle, open_bundle

# Of a token's logits, relative to their length. Rounding to float16 gives about 0.005.
MOST_ERROR = 0.03
_ROPE_ROWS = 256


@dataclass(frozen=True)
class Shape:
    layers: int = 2
    heads: int = 4
    kv_heads: int = 2
    head_size: int = 64
    mlp: int = 256
    vocabulary: int = 256


class _Builder:
    def __init__(self, shape: Shape) -> None:
        self.shape, self.hidden = shape, shape.heads * shape.head_size
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[TensorProto] = []

    def constant(self, name: str, values: np.ndarray) -> str:
        self.weights.append(numpy_helper.from_array(values, name))
        return name

    def add(self, op: str, inputs: list[str], outputs: list[str], **attributes: Any) -> str:
        self.nodes.append(helper.make_node(op, inputs, outputs, domain="ai.onnxq", **attributes))
        return outputs[0]

    def weight(self, name: str, k: int, n: int, bits: int) -> tuple[list[str], dict[str, Any]]:
        """A random weight's inputs and attributes."""
        attributes = {"K": k, "N": n, "bits": bits, "block_size": 32}
        drawn: Any = Case("Dequantize", "float16", (), attributes, ("zeros", name)).inputs()
        parts = ("codes", "scales", "zeros")
        return [self.constant(f"{name}.{part}", drawn[part]) for part in parts], attributes

    def linear(
        self, name: str, x: str, k: int, n: int, *, residual: str = "", bits: int = 4, **more: Any
    ) -> str:
        weight, attributes = self.weight(name, k, n, bits)
        inputs = [x, *weight, "", residual, "gain" if "norm" in more else ""]
        return self.add("QuantMatMul", inputs, [name], compute="float", **attributes, **more)

    def layer(self, index: int, x: str) -> str:
        shape, hidden = self.shape, self.hidden
        width = (shape.heads + 2 * shape.kv_heads) * shape.head_size
        qkv = self.linear(f"qkv{index}", x, hidden, width, norm="rms")
        pasts, presents = _cache_names("past_key_values", index), _cache_names("present", index)
        mixed = self.add(
            "Attention",
            [qkv, "", "", *pasts, "attention_mask", "", "cos", "sin", "position_ids"],
            [f"mixed{index}", *presents],
            heads=shape.heads,
            kv_heads=shape.kv_heads,
            head_size=shape.head_size,
            causal=1,
        )
        x = self.linear(f"out{index}", mixed, hidden, hidden, residual=x)
        gated = self.linear(f"gate_up{index}", x, hidden, 2 * shape.mlp, norm="rms", gate="silu")
        return self.linear(f"down{index}", gated, shape.mlp, hidden, residual=x)


def _cache_names(prefix: str, layer: int) -> list[str]:
    return [f"{prefix}.{layer}.{part}" for part in ("key", "value")]


def build(shape: Shape) -> Bundle:
    """In float16, with the nodes that `onnxq rewrite` gives such a model."""
    b = _Builder(shape)
    angles = np.arange(_ROPE_ROWS)[:, None] * 1e4 ** -np.linspace(0, 1, shape.head_size // 2)
    b.constant("cos", np.cos(angles).astype(np.float16))
    b.constant("sin", np.sin(angles).astype(np.float16))
    b.constant("gain", np.linspace(0.5, 1.5, b.hidden, dtype=np.float32))
    like = b.constant("like", np.zeros(1, np.float16))
    table, attributes = b.weight("table", b.hidden, shape.vocabulary, bits=8)
    x = b.add("QuantGather", [like, "input_ids", *table], ["embedded"], **attributes)
    for index in range(shape.layers):
        x = b.layer(index, x)
    b.linear("logits", x, b.hidden, shape.vocabulary, bits=8, norm="rms")

    port, half = helper.make_tensor_value_info, TensorProto.FLOAT16
    lengths = {"input_ids": "tokens", "attention_mask": "total", "position_ids": "tokens"}
    inputs = [port(name, TensorProto.INT64, ["batch", axis]) for name, axis in lengths.items()]
    outputs = [port("logits", half, ["batch", "tokens", shape.vocabulary])]
    for ports, prefix, slots in (
        (inputs, "past_key_values", "past"),
        (outputs, "present", "total"),
    ):
        axes: list[str | int] = ["batch", shape.kv_heads, slots, shape.head_size]
        for index in range(shape.layers):
            ports += [port(name, half, axes) for name in _cache_names(prefix, index)]
    graph = helper.make_graph(b.nodes, "decoder", inputs, outputs, b.weights)
    opsets = [helper.make_opsetid("", 19), helper.make_opsetid("ai.onnxq", 1)]
    return open_bundle(helper.make_model(graph, opset_imports=opsets, ir_version=9))


def scripted_logits(loop: Loop) -> dict[str, np.ndarray]:
    """The logits at each point of a fixed script, which uses the loop as generation does."""
    draw, seen = np.random.default_rng(0), {}

    def tokens(count: int) -> list[int]:
        return draw.integers(loop.vocabulary or 256, size=count).tolist()

    def look(when: str, row: int = 0, at: int = -1) -> None:
        seen[when] = loop.logits(row, at).astype(np.float32)
        if loop.greedy(row, at) != seen[when].argmax():
            raise CheckFailed(f"{when}: the greedy token does not have the largest logit")

    loop.begin(tokens(60))
    look("after a prompt")
    for step in range(7):  # past the cache's first 64 slots
        loop.append(tokens(1))
        look(f"at step {step}")
    loop.append(tokens(4), scored=4)  # as prompt lookup tries its guesses, and takes some back
    for guess in range(4):
        look(f"at guess {guess}", at=guess)
    loop.rewind(len(loop.tokens) - 2)
    loop.append(tokens(1))
    look("after wrong guesses")
    loop.begin(tokens(5), row=1)
    loop.begin(tokens(18), row=2)
    for step in range(3):
        loop.step(tokens(3))
        for row in range(3):
            look(f"in row {row} of a batch, at step {step}", row)
    return seen


def logit_errors(model: Bundle, *, capture: bool) -> dict[str, float]:
    """How far CUDA's logits are from the CPU's at each point of the script, as in MOST_ERROR."""
    expected = scripted_logits(open_loop(model, cache="model", threads=2))
    got = scripted_logits(open_loop(model, "cuda", cache="model", capture=capture))
    norm = np.linalg.norm
    return {when: float(norm(got[when] - right) / norm(right)) for when, right in expected.items()}


def check(*, capture: bool) -> None:
    for when, error in logit_errors(build(Shape()), capture=capture).items():
        if not error <= MOST_ERROR:
            how = "with" if capture else "without"
            raise CheckFailed(
                f"a tiny decoder {how} graph capture, {when}: "
                f"the logits differ from the CPU's by {error:.1%}"
            )

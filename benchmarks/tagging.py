"""Show that tagging takes time in proportion to the nodes: `python -m benchmarks.tagging`."""

import time
from collections.abc import Callable

import numpy as np
from onnx import TensorProto, helper

from onnxq.analysis.weights import find_weights
from onnxq.graph import Model, Tensor, load, to_proto
from onnxq.graph.edit import Builder
from onnxq.tagging import select, tag

WIDTH = 32


def linear(b: Builder, x: Tensor, k: int = WIDTH, n: int = WIDTH) -> Tensor:
    return b.op("MatMul", x, np.ones((k, n), np.float32))


def norm(b: Builder, x: Tensor) -> Tensor:
    return b.op("LayerNormalization", x, np.ones(WIDTH, np.float32))


def attention(b: Builder, x: Tensor) -> Tensor:
    q, k, v = (linear(b, x) for _ in range(3))
    scores = b.op("MatMul", q, b.op("Transpose", k, perm=[0, 2, 1]))
    return linear(b, b.op("MatMul", b.op("Softmax", scores), v))


def mlp(b: Builder, x: Tensor, width: int) -> Tensor:
    return linear(b, b.op("Relu", linear(b, x, n=width)), k=width)


def blocks(b: Builder, stream: Tensor, size: int) -> Tensor:
    while len(b.graph.nodes) < size:
        stream = b.op("Add", stream, attention(b, norm(b, stream)))
        stream = b.op("Add", stream, mlp(b, norm(b, stream), 2 * WIDTH))
    return stream


def chain(b: Builder, value: Tensor, size: int) -> Tensor:
    for _ in range(size):
        value = b.op("Relu", value)
    return linear(b, value)


def fan(b: Builder, x: Tensor, size: int) -> Tensor:
    """One input read by every product, and one long sum of their results."""
    total = x
    while len(b.graph.nodes) < size:
        total = b.op("Add", total, mlp(b, x, WIDTH))
    return total


def build(shape: Callable[[Builder, Tensor, int], Tensor], size: int) -> Model:
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, None)
    empty = Model(helper.make_model(helper.make_graph([], "graph", [x], [])))
    output = shape(Builder(empty, empty.graph, ""), empty.graph.inputs[0], size)
    proto = to_proto(empty)
    proto.graph.output.append(helper.make_tensor_value_info(output.name, TensorProto.FLOAT, None))
    return load(proto)


def main() -> None:
    for shape in (blocks, chain, fan):
        for size in (10_000, 100_000):
            model = build(shape, size)
            weights = find_weights(model)
            start = time.process_time()
            sites = select([model], tag(model, weights), "all")
            seconds = time.process_time() - start
            print(f"{shape.__name__:6} {size:7,} nodes {len(sites):7,} sites {seconds:6.2f} s")


if __name__ == "__main__":
    main()

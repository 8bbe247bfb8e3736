"""The tests' small graphs, from nodes, from text or layer by layer, and ways to run them."""

import itertools
import warnings

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

import onnxq
from onnxq.graph import storage

TARGETS = ("onnxq", "ort", "qdq")
# With these options a ternary weight loses nothing, so any error is the rewrite's own.
LOSSLESS = {"method": "rtn", "symmetric": True}
LEVELS = [
    getattr(onnxruntime.GraphOptimizationLevel, f"ORT_{name}")
    for name in ("DISABLE_ALL", "ENABLE_BASIC", "ENABLE_EXTENDED", "ENABLE_ALL")
]
WIDTH = 32  # of Builder's layers
node = helper.make_node


def ternary(*shape, seed=0, dtype=np.float32):
    return (np.random.default_rng(seed).integers(-1, 2, shape) * 7 / 64).astype(dtype)


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def declare(name, like, shape="same"):
    data_type = helper.np_dtype_to_tensor_dtype(like.dtype)
    return helper.make_tensor_value_info(name, data_type, like.shape if shape == "same" else shape)


def graph(nodes, feeds=None, constants=None, outputs=("y",), dtype=np.float32):
    return helper.make_graph(
        nodes,
        "test",
        [declare(name, value) for name, value in (feeds or {}).items()],
        [declare(name, np.zeros(0, dtype), None) for name in outputs],
        [numpy_helper.from_array(np.asarray(v), name) for name, v in (constants or {}).items()],
    )


def model(nodes, feeds, constants, outputs=("y",), *, opset=17, dtype=np.float32, functions=()):
    domains = {n.domain for n in storage.all_nodes(nodes)} - {""}
    opsets = [helper.make_opsetid("", opset), *(helper.make_opsetid(d, 1) for d in sorted(domains))]
    body = graph(nodes, feeds, constants, outputs, dtype)
    proto = helper.make_model(body, opset_imports=opsets, ir_version=10, functions=functions)
    # The checker wants a shape on every output.
    for output, inferred in zip(
        proto.graph.output, onnx.shape_inference.infer_shapes(proto).graph.output, strict=True
    ):
        output.CopyFrom(inferred)
    return proto


def linear(k=64, n=48, **options):
    """One MatMul, and its feeds."""
    feeds = {"x": normal(3, k)}
    return model([node("MatMul", ["x", "w"], ["y"])], feeds, {"w": normal(k, n)}, **options), feeds


def parsed(text, **arrays):
    """A model from a graph in ONNX's text form. An array given as a shape is a random weight."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> g {text}')
    random = np.random.default_rng(0)
    for name, value in arrays.items():
        if isinstance(value, tuple):
            value = (random.standard_normal(value) / value[0] ** 0.5).astype(np.float32)
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    return model


def square_product(**arrays):
    return parsed(
        "(float[n, 64] x) => (float[n, 64] y) { y = MatMul(x, w) }", **{"w": (64, 64)} | arrays
    )


def bigram(table, length="t", batch="b"):
    """A language model whose logits are a row of `table`."""
    ports = f"(int64[{batch}, {length}] input_ids) => (float[{batch}, {length}, v] logits)"
    return parsed(ports + "{ logits = Gather(table, input_ids) }", table=table.astype(np.float32))


class Builder:
    """Each node is named after its first output, and a projection's weight `name.weight`."""

    def __init__(self):
        self.nodes, self.weights = [], []

    def op(self, op_type, *inputs, name=None, outputs=1, site=None, **attributes):
        domain, _, op_type = op_type.rpartition(".")
        name = name or f"t{len(self.nodes)}"
        results = [name, *(f"{name}.{index}" for index in range(1, outputs))]
        inputs = [i if isinstance(i, str) else self.constant(i) for i in inputs]
        node = helper.make_node(op_type, inputs, results, name, domain=domain, **attributes)
        if site:
            node.metadata_props.add(key="onnxq.site", value=site)
        self.nodes.append(node)
        return results if outputs > 1 else name

    def constant(self, value, name=None):
        name = name or f"c{len(self.weights)}"
        value = np.asarray(value)
        value = value.astype(np.float32) if value.dtype == np.float64 else value
        self.weights.append(numpy_helper.from_array(value, name))
        return name

    def matrix(self, name, rows=WIDTH, columns=WIDTH):
        values = np.random.default_rng(len(self.weights)).normal(size=(rows, columns))
        return self.constant(values / rows**0.5, f"{name}.weight")

    def linear(self, x, name, k=WIDTH, n=WIDTH, site=None):
        return self.op("MatMul", x, self.matrix(name, k, n), name=name, site=site)

    def norm(self, x, name=None):
        return self.op("LayerNormalization", x, np.ones(WIDTH), name=name)

    def attention(self, x, prefix=""):
        q, k, v = (self.linear(x, prefix + role) for role in "qkv")
        scores = self.op("MatMul", q, self.op("Transpose", k, perm=[0, 2, 1]))
        return self.linear(self.op("MatMul", self.op("Softmax", scores), v), prefix + "o")

    def mlp(self, x, prefix="", width=2 * WIDTH):
        hidden = self.op("Relu", self.linear(x, prefix + "up", n=width))
        return self.linear(hidden, prefix + "down", k=width)

    def block(self, x, prefix=""):
        h = self.op("Add", x, self.attention(self.norm(x), prefix))
        return self.op("Add", h, self.mlp(self.norm(h), prefix))

    def graph(self, *outputs, inputs=("x",)):
        types = {"ids": TensorProto.INT64, "flag": TensorProto.BOOL}
        ports = [
            [helper.make_tensor_value_info(n, types.get(n, TensorProto.FLOAT), None) for n in names]
            for names in (inputs, outputs)
        ]
        return helper.make_graph(self.nodes, "test", *ports, self.weights)

    def model(self, *outputs, inputs=("x",)):
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
        graph = self.graph(*outputs, inputs=inputs)
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def rewrite(proto, output=None, **options):
    if options.get("target") != "qdq":
        options.setdefault("compute", "float")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", onnxq.OnnxqWarning)
        return onnxq.rewrite(proto, output, **options)


def session(source, *, library=False, level=LEVELS[-1], exact=True, quiet=False):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = level
    options.intra_op_num_threads, options.log_severity_level = 1, 4 if quiet else 3
    if exact:  # ONNX Runtime fuses DequantizeLinear and MatMul, and rounds the activations too
        options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")
    if library:
        options.register_custom_ops_library(onnxq.library_path())
    source = source.SerializeToString() if isinstance(source, onnx.ModelProto) else str(source)
    return onnxruntime.InferenceSession(source, options)


def run(source, feeds, **options):
    return session(source, **options).run(None, feeds)


def assert_close(actual, expected, tolerance=2e-3):
    for got, wanted in zip(actual, expected, strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        got, wanted = got.astype(np.float64), wanted.astype(np.float64)
        assert np.linalg.norm(got - wanted) <= tolerance * np.linalg.norm(wanted)


def assert_runs_alike(original, rewritten, feeds, tolerance=2e-3, levels=LEVELS[-1:], exact=True):
    """On stock ONNX Runtime and, if the model has our ops, on the library's kernels too."""
    expected = run(original, feeds)
    has_ours = any(entry.domain == "ai.onnxq" for entry in rewritten.opset_import)
    for level, library in itertools.product(levels, {False, has_ours}):
        assert_close(
            run(rewritten, feeds, library=library, level=level, exact=exact), expected, tolerance
        )


def ops(proto):
    return [n.op_type for n in storage.all_nodes(proto.graph.node)]


def optimized_ops(proto, folder):
    """The nodes that stock ONNX Runtime runs, once it has folded and fused what it can."""
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(folder / "optimized.onnx"), 3
    onnxruntime.InferenceSession(proto.SerializeToString(), options)
    return ops(onnx.load(options.optimized_model_filepath))


def large_floats(proto):
    """The names of float matrices of weight size, wherever they are stored."""
    floats = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16)
    return [
        tensor.name
        for tensor, _ in storage.stored_tensors(proto)
        if tensor.data_type in floats
        and np.prod(tensor.dims) >= 1024
        and "/scales" not in tensor.name
    ]

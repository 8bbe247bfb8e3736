"""Small graphs written node by node, and ways to disguise a graph."""

import random

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from onnxq.graph import find_weights, load
from onnxq.tagging import tag

WIDTH = 32


def tagged(source):
    model = load(source)
    return tag(model, find_weights(model))


def roles(source):
    """The label of each weight's site, by the weight's name."""
    return {site.use.name: site.label for site in tagged(source) if site.use}


def readers(site):
    return sorted((node.name, slot) for edge in site.edges for node, slot in edge.readers)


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


def disguised(model, seed=0):
    """A copy with meaningless names, no metadata and shuffled nodes, and the way back to names."""
    generator = random.Random(seed)
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    new_names = {"": ""}

    def rename(name):
        return new_names.setdefault(name, f"{generator.getrandbits(64):x}")

    def visit(graph):
        for named in (*graph.input, *graph.output, *graph.initializer, *graph.value_info):
            named.name = rename(named.name)
        for node in graph.node:
            node.name, node.doc_string = rename(node.name), ""
            node.input[:], node.output[:] = map(rename, node.input), map(rename, node.output)
            del node.metadata_props[:]
            for attribute in node.attribute:
                if attribute.HasField("g"):
                    visit(attribute.g)
        graph.node.sort(key=lambda _: generator.random())

    visit(copy.graph)
    return copy, {new: old for old, new in new_names.items()}

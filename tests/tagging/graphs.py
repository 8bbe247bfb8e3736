"""Tag a graph, and disguise one."""

import random

import onnx

from onnxq.analysis.weights import find_weights
from onnxq.graph import load
from onnxq.tagging import tag


def tagged(source):
    model = load(source)
    return tag(model, find_weights(model))


def roles(source):
    """The label of each weight's site, by the weight's name."""
    return {site.use.name: site.label for site in tagged(source) if site.use}


def readers(site):
    return sorted((node.name, slot) for edge in site.edges for node, slot in edge.readers)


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

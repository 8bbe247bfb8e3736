"""Load a model into an editable graph whose weights stay on disk, query it, and save it."""

from onnxq.graph.filters import Filter, find_filter_uses
from onnxq.graph.ir import Constant, Graph, Node, Tensor, Variable
from onnxq.graph.load import ModelSource, load
from onnxq.graph.locate import find_model_file
from onnxq.graph.matrices import Linear, Lookup, Use, Weight
from onnxq.graph.model import Model
from onnxq.graph.serialize import node_to_proto, to_proto
from onnxq.graph.shapes import infer_types

__all__ = [
    "Constant",
    "Filter",
    "Graph",
    "Linear",
    "Lookup",
    "Model",
    "ModelSource",
    "Node",
    "Tensor",
    "Use",
    "Variable",
    "Weight",
    "find_filter_uses",
    "find_model_file",
    "infer_types",
    "load",
    "node_to_proto",
    "to_proto",
]

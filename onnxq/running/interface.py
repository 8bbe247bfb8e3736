"""What a graph must be fed, and how a sample is made up to that."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np
import onnx

from onnxq.errors import InputError
from onnxq.running.inputs import TokenInputs, token_inputs
from onnxq.running.inputs import _graph_port as graph_port

# The arrays of one run, by input name. Token ids and their mask go by the names below, whatever a
# graph calls them, so that one sample serves graphs from different exporters.
Sample = dict[str, np.ndarray]
IDS, MASK = "input_ids", "attention_mask"

_GATHERS = ("Gather", "GatherBlockQuantized")
_KEEPS_INDICES = {"Cast", "Flatten", "Identity", "Reshape", "Slice", "Squeeze", "Unsqueeze"}


class Interface:
    """The required inputs of a graph, and their roles if it reads tokens."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        weights = {tensor.name for tensor in graph.initializer}
        self.ports = {v.name: graph_port(v) for v in graph.input if v.name not in weights}
        tokens = token_inputs(graph)
        self.tokens = tokens if tokens and len(tokens.ids.shape) == 2 else None
        # By sample key, the length of the shortest table that an integer input indexes.
        self.limits = {
            self.sample_key(name): rows
            for name, port in self.ports.items()
            if port.dtype.kind in "iu" and (rows := _table_rows(graph, name))
        }
        cache = self.tokens.cache if self.tokens else {}
        self.results = [value.name for value in graph.output if value.name not in cache]

    @property
    def vocabulary(self) -> int | None:
        return self.limits.get(IDS)

    def text_inputs(self) -> TokenInputs:
        """The token inputs, given that text is all the model needs."""
        if self.tokens and not self.tokens.others:
            return self.tokens
        names = [port.name for port in self.tokens.others] if self.tokens else self.ports
        raise InputError(
            f"text cannot supply the model's inputs ({', '.join(names)}); give them in a .npz file"
        )

    def sample_key(self, name: str) -> str:
        """The key under which a sample holds this input."""
        if self.tokens and name == self.tokens.ids.name:
            return IDS
        return MASK if self.tokens and self.tokens.mask and name == self.tokens.mask.name else name

    def feeds(self, sample: Sample) -> dict[str, np.ndarray]:
        """Every input, in its own type. Masks, positions and empty caches are filled in."""
        feeds = {}
        if self.tokens and IDS in sample:
            mask = sample.get(MASK)
            usable = mask is not None and mask.shape == sample[IDS].shape
            feeds = self.tokens.feeds(sample[IDS], mask if usable else None)
        for name, port in self.ports.items():
            if (key := self.sample_key(name)) in sample:
                feeds[name] = np.asarray(sample[key], port.dtype, order="C")
        if missing := [name for name in self.ports if name not in feeds]:
            raise InputError(f"there is no data for the model's input {', '.join(missing)}")
        return feeds

    def logits_name(self, outputs: Mapping[str, np.ndarray]) -> str | None:
        """The output that is called `logits`, or else has a score for each token."""
        if "logits" in outputs and outputs["logits"].shape[-1:] > (1,):
            return "logits"
        scores = (n for n, array in outputs.items() if array.shape[2:] == (self.vocabulary,))
        return next(scores, None)


def _table_rows(graph: onnx.GraphProto, name: str) -> int | None:
    shapes = {tensor.name: list(tensor.dims) for tensor in graph.initializer}
    indices, limits = {name}, []
    for node in graph.node:
        attributes = defaultdict(int, {a.name: a.i for a in node.attribute})
        data = shapes.get(node.input[0]) if node.input else None
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            shapes[node.output[0]] = list(node.attribute[0].t.dims)
        elif node.op_type in ("Cast", "DequantizeLinear", "Identity") and data:
            shapes[node.output[0]] = data
        elif node.op_type == "Transpose" and data and len(data) == 2:
            shapes[node.output[0]] = data[::-1]
        elif node.op_type in _KEEPS_INDICES and node.input[0] in indices:
            indices.add(node.output[0])
        elif node.op_type == "QuantGather" and node.input[1] in indices:
            limits.append(attributes["N"])
        elif node.op_type in _GATHERS and data and node.input[1] in indices:
            limits.append(data[attributes["axis"]])
    return min(limits, default=None)


def real_rows(array: np.ndarray, sample: Sample) -> np.ndarray:
    """`array` as a matrix of its last axis, less the rows that belong to padding."""
    rows = array.reshape(-1, array.shape[-1]) if array.ndim and array.size else array.reshape(-1, 1)
    mask = sample.get(MASK)
    if mask is None or mask.all() or array.shape[:-1] not in (mask.shape, (mask.size,)):
        return rows
    return rows[mask.ravel() != 0]

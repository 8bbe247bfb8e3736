"""Run a graph a piece at a time, so that only one piece's weights are ever loaded.

A node that draws random numbers is seeded by the sample, so every run of a sample gets the same.
"""

import math
import threading
from collections import ChainMap
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from graphlib import TopologicalSorter
from itertools import zip_longest
from typing import Any

import numpy as np
import onnx
from onnx import helper

from onnxq.errors import require
from onnxq.graph import Constant, Model, Node, Tensor, node_to_proto, ops, storage
from onnxq.graph.ir import producer
from onnxq.graph.serialize import value_info
from onnxq.running import runtime
from onnxq.running.probing.sessions import open_loaded, widened

Values = Mapping[str, Any]  # the tensors of one sample that are still needed, by name

_NUMBER = "onnxq.sample"  # among those: which sample this is
_SEED_STRIDE = 7919  # ONNX Runtime's generator starts alike for neighbouring seeds
_LARGEST_INLINE = 1 << 26  # bytes; larger initializers are fed from their files, with no copy


def numbered(feeds: Iterable[Values]) -> list[Values]:
    """Tell samples apart, so that each gets random numbers of its own."""
    return [{**values, _NUMBER: number} for number, values in enumerate(feeds)]


def draws_numbers(proto: onnx.ModelProto) -> bool:
    return any(_random_nodes(proto))


def _random_nodes(proto: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    for body in (proto.graph, *proto.functions):
        for node in storage.all_nodes(body.node):
            is_idle = node.op_type == "Dropout" and len(node.input) < 3  # it has no training mode
            if node.op_type in ops.RANDOM and not is_idle:
                yield node


def _seeded(proto: onnx.ModelProto, number: int) -> onnx.ModelProto:
    """A copy. Its nodes all get one seed, since a rewrite may rename and reorder them."""
    copy, seed = onnx.ModelProto(), 1 + number * _SEED_STRIDE
    copy.CopyFrom(proto)
    for node in _random_nodes(copy):
        others = [attribute for attribute in node.attribute if attribute.name != "seed"]
        own = helper.make_attribute("seed", seed if node.op_type == "Dropout" else float(seed))
        node.ClearField("attribute")
        node.attribute.extend([*others, own])
    return copy


class Piece:
    """The nodes between tensors that are known and tensors that are wanted.

    `swappable` names constants, such as weights, for which `run` accepts other values. What is
    bfloat16 in the model runs, and is returned, in float32.
    """

    def __init__(
        self,
        model: Model,
        wanted: Iterable[Tensor],
        is_known: Callable[[Tensor], bool],
        swappable: Collection[Tensor] = (),
        provider: str = "cpu",
    ) -> None:
        self._model, self._provider = model, provider
        self.wanted = list(wanted)
        self.nodes: list[Node] = []
        self.inputs: list[Tensor] = []
        self.swappable: list[Tensor] = []
        self.initializers: list[Constant] = []
        self._collect(is_known, swappable)
        self.outputs = [tensor for tensor in self.wanted if tensor not in self.inputs]
        self.carried: list[str] = [tensor.name for tensor in self.wanted]  # what `run` returns
        self._lock = threading.Lock()
        self.close()

    def _collect(self, is_known: Callable[[Tensor], bool], swappable: Collection[Tensor]) -> None:
        seen: set[Tensor | Node] = set()
        pending = list(self.wanted)
        while pending:
            tensor = pending.pop()
            if tensor in seen or not tensor.name:
                continue
            seen.add(tensor)
            node = producer(tensor)
            if tensor in swappable:
                self.swappable.append(tensor)
            elif isinstance(tensor, Constant):
                if tensor in self._model.graph.initializers:
                    self.initializers.append(tensor)
            elif node is None or is_known(tensor):
                if node is not None or tensor in self._model.graph.inputs:
                    self.inputs.append(tensor)
            elif node.graph is self._model.graph and node not in seen:
                seen.add(node)
                self.nodes.append(node)
                pending.extend(node.reads())

    def close(self) -> None:
        """Let go of the session and the weights. The next run loads them again."""
        self._session: Any = None
        self._drawing: onnx.ModelProto | None = None  # the graph, if it draws random numbers
        self._constants: dict[str, np.ndarray] = {}

    def run(self, values: Values, swapped: Values | None = None) -> Values:
        """The carried tensors after this piece, given those before it."""
        if self.outputs:
            feeds = {tensor.name: widened(values[tensor.name]) for tensor in self.inputs}
            names = [tensor.name for tensor in self.outputs]
            with runtime.ort_errors("ONNX Runtime cannot run the model"):
                session = self._session_for(feeds, values.get(_NUMBER, 0))
                for name, value in self._constants.items():
                    feeds[name] = swapped.get(name, value) if swapped else value
                results = session.run(names, feeds)
            values = {**values, **dict(zip(names, results, strict=True))}
        number = [_NUMBER] if _NUMBER in values else []
        return {name: values[name] for name in (*self.carried, *number)}

    def _session_for(self, feeds: Values, number: int) -> Any:
        """A kernel's generator cannot be rewound, so a piece with one is opened for each run."""
        with self._lock:
            if not self._session and not self._drawing:
                proto = self._proto(feeds)
                if draws_numbers(proto):
                    self._drawing = proto
                else:
                    self._session = self._open(proto)
        return self._open(_seeded(self._drawing, number)) if self._drawing else self._session

    def _proto(self, feeds: Values) -> onnx.ModelProto:
        model = self._model
        large = [c for c in self.initializers if _is_fed(c)]
        self._constants = {
            tensor.name: widened(np.ascontiguousarray(model.constants.value(tensor)))
            for tensor in (*self.swappable, *large)
        }
        graph = helper.make_graph(
            [node_to_proto(node) for node in _in_order(self.nodes)],
            "piece",
            [_declaration(name, value) for name, value in {**feeds, **self._constants}.items()],
            [_output(tensor) for tensor in self.outputs],
            [constant.proto for constant in self.initializers if constant not in large],
            value_info=[value_info(tensor) for tensor in self._custom_outputs()],
        )
        graph.sparse_initializer.extend(model.proto.graph.sparse_initializer)
        return helper.make_model(
            graph,
            ir_version=max(model.ir_version, 4),
            opset_imports=model.proto.opset_import,
            functions=model.proto.functions,
        )

    def _open(self, proto: onnx.ModelProto) -> Any:
        # Many pieces may be open at once, so none keeps threads or a pool of memory of its own.
        options = require("onnxruntime", "cpu").SessionOptions()
        options.intra_op_num_threads = 1
        options.enable_cpu_mem_arena = False
        options.log_severity_level = 4
        return open_loaded(proto, self._provider, options)

    def _custom_outputs(self) -> list[Tensor]:
        """ONNX Runtime cannot infer the types of what a custom op returns."""
        tensors = (tensor for node in self.nodes if node.domain for tensor in node.outputs)
        return [t for t in tensors if t.dtype is not None and t not in self.outputs]


def _in_order(nodes: list[Node]) -> Iterable[Node]:
    """Sorted among themselves, since to scan the whole graph for each piece is quadratic."""
    makers = {tensor: node for node in nodes for tensor in node.outputs if tensor.name}
    needs = {node: [makers[t] for t in node.reads() if t in makers] for node in nodes}
    return TopologicalSorter(needs).static_order()


def _is_fed(constant: Constant) -> bool:
    size = storage.byte_size(constant.proto)
    is_packed = size < math.prod(constant.proto.dims)  # no array can hold those for a session
    return size > _LARGEST_INLINE and not is_packed


def _output(tensor: Tensor) -> onnx.ValueInfoProto:
    if tensor.dtype is None:
        return onnx.ValueInfoProto(name=tensor.name)
    element = helper.np_dtype_to_tensor_dtype(tensor.dtype)
    return helper.make_tensor_value_info(tensor.name, element, None)


def _declaration(name: str, value: Any) -> onnx.ValueInfoProto:
    """With no shape, because some shape inference takes an unknown dimension for 0."""
    if isinstance(value, list):
        element = helper.np_dtype_to_tensor_dtype(value[0].dtype)
        return helper.make_tensor_sequence_value_info(name, element, None)
    element = helper.np_dtype_to_tensor_dtype(value.dtype)
    return helper.make_tensor_value_info(name, element, None)


def cut_graph(
    model: Model,
    stops: Sequence[Sequence[Tensor]],
    swappable: Collection[Tensor] = (),
    provider: str = "cpu",
    supplied: Sequence[Sequence[Tensor]] = (),
) -> list[Piece]:
    """One piece for each stop, to be run in order, starting from the model's inputs.

    Each returns its stop's tensors and whatever later pieces read. No node runs twice, except
    those that compute constants. After each piece, the caller adds its entry of `supplied`.
    """
    makers: dict[Tensor, Piece] = {}
    pieces = []
    given: dict[Tensor, Piece] = {}
    known = ChainMap(makers, given).__contains__
    for stop, extra in zip_longest(stops, supplied, fillvalue=()):
        piece = Piece(model, dict.fromkeys(stop), known, swappable, provider)
        for node in piece.nodes:
            makers.update((t, piece) for t in node.outputs if not model.constants.is_constant(t))
        given.update(dict.fromkeys(extra, piece))
        pieces.append(piece)

    needed: dict[Tensor, None] = {}  # an ordered set
    for piece in reversed(pieces):
        needed = {tensor: None for tensor in needed if given.get(tensor) is not piece}
        passed_on = [tensor for tensor in needed if makers.get(tensor) is piece]
        piece.carried = [tensor.name for tensor in {**needed, **dict.fromkeys(piece.wanted)}]
        piece.outputs = list(dict.fromkeys([*piece.outputs, *passed_on]))
        for tensor in passed_on:
            del needed[tensor]
        needed.update(dict.fromkeys(piece.inputs))
    return pieces


def run_through(
    pieces: Iterable[Piece], values: Values, swapped: Values | None = None, *, close: bool = False
) -> Values:
    for piece in pieces:
        values = piece.run(values, swapped)
        if close:
            piece.close()
    return values

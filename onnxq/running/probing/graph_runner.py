"""Run a whole graph on several inputs, in memory that follows its widest layer."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx

from onnxq.errors import InputError, require
from onnxq.graph import Model, Node, Tensor, storage
from onnxq.graph.constants import stored_proto
from onnxq.model.interface import Interface, Sample
from onnxq.running import runtime
from onnxq.running.probing.pieces import Piece, Values, cut_graph, draws_numbers
from onnxq.running.probing.sessions import open_model, widened
from onnxq.running.probing.spilling import States

FAILURE = "onnxq.failure"  # in place of a run's outputs: why there are none

_MOST_WHOLE_BYTES = 128 << 20
_PIECE_BYTES = 32 << 20
_MAPPED_BYTES = 1 << 18
_LEAST_WEIGHT_BYTES = 1024  # smaller constants are shapes and factors, which make no place to cut


class GraphRunner:
    """A small graph runs in one session, as it will for its users. A large one runs in pieces."""

    def __init__(self, model: Model) -> None:
        self.interface = Interface(model.proto.graph)
        self._model, self._session = model, None
        size = sum(storage.byte_size(tensor) for tensor, _ in storage.stored_tensors(model.proto))
        # Only pieces can be made to draw the same random numbers in two models.
        self.is_whole = size <= _MOST_WHOLE_BYTES and not draws_numbers(model.proto)

    def run(self, feeds: Sequence[Values]) -> States:
        """The outputs for each of `feeds`, or else a FAILURE."""
        states = States(feeds)
        if self.is_whole:
            return states.after(partial(_unless_failed, self._run_whole), in_turn=True)
        for piece in _pieces(self._model):
            states = states.after(partial(_unless_failed, piece.run))
            piece.close()
        return states

    def results(self, sample: Sample) -> dict[str, np.ndarray]:
        """Of one sample. Raises InputError if the run fails."""
        (values,) = self.run([self.interface.feeds(sample)])
        if FAILURE in values:
            raise InputError(values[FAILURE])
        return numeric_results(self.interface, values)

    def _run_whole(self, values: Values) -> Values:
        session: Any = self._session or open_model(self._model, options=_quiet_options())[0]
        self._session, names = session, list(self.interface.outputs)
        feeds = {name: widened(values[name]) for name in self.interface.ports}
        with runtime.ort_errors("ONNX Runtime cannot run the model"):
            outputs = session.run(names, feeds, runtime.quiet_run_options())
        return dict(zip(names, outputs, strict=True))


def numeric_results(interface: Interface, values: Values) -> dict[str, np.ndarray]:
    arrays = {name: values[name] for name in interface.results}
    return {n: a for n, a in arrays.items() if isinstance(a, np.ndarray) and a.dtype.kind in "biuf"}


def check_loads(model: Model) -> None:
    """Raises InputError unless ONNX Runtime opens the whole model. Its weights stay on disk."""
    options = _quiet_options()
    levels = require("onnxruntime", "cpu").GraphOptimizationLevel
    options.graph_optimization_level = levels.ORT_DISABLE_ALL
    options.add_session_config_entry("session.disable_prepacking", "1")
    open_model(model, options=options)


def _quiet_options() -> Any:
    options = require("onnxruntime", "cpu").SessionOptions()
    options.log_severity_level = 4
    options.enable_cpu_mem_arena = False
    return options


def _unless_failed(run: Callable[[Values], Values], values: Values) -> Values:
    if FAILURE in values:
        return {FAILURE: values[FAILURE]}
    try:
        return run(values)
    except InputError as error:
        return {FAILURE: str(error)}


def _pieces(model: Model) -> list[Piece]:
    """Cut before each node whose weights would make its piece too large."""
    stops: list[Sequence[Tensor]] = []
    size, last = 0, None
    for node in model.graph.nodes:
        outputs = [t for t in node.outputs if t.name and not model.constants.is_constant(t)]
        if outputs and (own := _weight_bytes(model, node)) >= _LEAST_WEIGHT_BYTES:
            if last and size + own > _PIECE_BYTES:
                stops.append(last)
                size = 0
            size, last = size + own, outputs[:1]
    return cut_graph(model, [*stops, model.graph.outputs], _mapped_weights(model))


def _mapped_weights(model: Model) -> set[Tensor]:
    """The large float initializers. For a few runs it is quicker to feed them than to load them."""
    large = (c for c in model.graph.initializers if storage.byte_size(c.proto) >= _MAPPED_BYTES)
    return {c for c in large if c.proto.data_type == onnx.TensorProto.FLOAT}


def _weight_bytes(model: Model, node: Node) -> int:
    constants = filter(model.constants.is_constant, node.reads())
    sources = (source for tensor in constants for source in model.constants.sources(tensor))
    return sum(storage.byte_size(proto) for proto in map(stored_proto, sources) if proto)

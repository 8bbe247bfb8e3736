"""Choose how a model's loop runs, and open its session."""

import copy
from typing import Any

import onnx

from onnxq.decoding import step_graph
from onnxq.decoding.angles import Tables, tabulate_angles
from onnxq.decoding.decoder import Decoder, decoding_ports
from onnxq.decoding.in_place import InPlaceSteps
from onnxq.decoding.last_token import keep_last_token
from onnxq.decoding.loop import CopyingSteps, Loop, Steps
from onnxq.errors import InputError, check_choice, require, warn
from onnxq.graph import Model, load
from onnxq.model.interface import Interface
from onnxq.running import runtime

_CHOSEN_TYPES = ("float16", "int8")
# auto: float16 in place of float32, where that is faster. model: as the file declares.
CACHES = ("auto", "model", *_CHOSEN_TYPES)

# Prompt tokens a run. On the CPU more would take memory and gain little.
_CHUNK = {"cpu": 256, "cuda": 2048}
_CAPTURE_REFUSED = "cannot use the graph capture feature"


def open_loop(
    model: Model,
    provider: str = "cpu",
    *,
    threads: int | None = None,
    cache: str = "auto",
    every_token: bool = False,
) -> Loop:
    """A loop over a session of the model's step graph. `every_token` keeps all the logits."""
    check_choice("cache", cache, CACHES)
    (provider,) = runtime.provider_options(provider)
    interface = Interface(model.proto.graph)
    inputs, logits = decoding_ports(interface)

    def trim(graph: onnx.GraphProto) -> None:
        step_graph.keep_only(graph, {logits, *(state.present for state in inputs.state)})
        if inputs.state and not every_token:  # without state, the text may end in padding
            keep_last_token(graph, logits)

    proto = copy.deepcopy(model.proto)
    step_graph.feed_last_slot(proto.graph, inputs)
    tables = tabulate_angles(proto.graph, inputs.positions)
    trim(proto.graph)
    in_place = provider in (runtime.CPU, runtime.CUDA) and _suits_in_place(proto.graph, interface)
    may_retype = in_place and step_graph.is_ours(proto.graph)
    if cache_type := _cache_type(cache, interface, provider, may_retype):
        step_graph.set_cache_type(proto.graph, cache_type)
    if in_place and not every_token:
        step_graph.pick_greedy_token(proto, logits)
    if in_place and (session := _step_session(proto, provider, threads)):
        loop = _loop(session, proto.graph, tables)
        loop.narrowed = cache == "auto" and cache_type is not None
        return loop

    proto = copy.deepcopy(model.proto)
    trim(proto.graph)
    return _loop(open_session(proto, provider, threads), proto.graph)


def loop_on(session: Any, cache: str = "auto") -> Loop:
    """A loop over a caller's session, whose graph and cache type stay as they are."""
    check_choice("cache", cache, CACHES)
    if cache in _CHOSEN_TYPES:
        raise InputError("a session's cache type is fixed: pass the model's path to choose another")
    file = runtime.file_of(session)
    if file is None:
        return _loop(session, None)
    graph, provider = load(file).proto.graph, session.get_providers()[0]
    # On CUDA only our op is sure to have a kernel where the cache is.
    placed = provider == runtime.CPU or (provider == runtime.CUDA and step_graph.is_ours(graph))
    in_place = placed and _suits_in_place(graph, Interface(graph))
    return _loop(session, graph, {} if in_place else None)


def _suits_in_place(graph: onnx.GraphProto, interface: Interface) -> bool:
    inputs, logits = decoding_ports(interface)
    one_row = inputs.fixed_batch in (None, 1)
    known_width = interface.outputs[logits].size(2) is not None
    return one_row and known_width and step_graph.appends_in_place(graph, interface)


def _cache_type(cache: str, interface: Interface, provider: str, may_retype: bool) -> str | None:
    """None leaves the model's own."""
    if cache in _CHOSEN_TYPES:
        if not may_retype:
            raise InputError(
                f"a cache of {cache} needs onnxq's Attention op in every layer, "
                "which `onnxq rewrite` puts there by default"
            )
        return cache
    is_wide = all(state.past.dtype == "float32" for state in interface.state)
    # The CUDA kernels load a cache of the activations' own type fastest.
    gains = is_wide and provider == runtime.CPU
    return "float16" if cache == "auto" and may_retype and gains else None


def _step_session(proto: onnx.ModelProto, provider: str, threads: int | None) -> Any:
    """None if the graph cannot run in place on CUDA.

    With capture on, ONNX Runtime refuses a graph that copies between host and device. A graph that
    it takes has no attention on the host, where that would be bound to a copy of the cache.
    """
    options = {"enable_cuda_graph": "1"} if provider == runtime.CUDA else {}
    try:
        return open_session(proto, (provider, options), threads)
    except InputError as error:
        if _CAPTURE_REFUSED not in str(error):
            raise
    warn("part of this graph runs on the CPU, so each step copies the model's own type of cache")
    return None


def open_session(proto: onnx.ModelProto, provider: runtime.Provider, threads: int | None) -> Any:
    """A session of a loaded model's proto, which is changed to find its weights."""
    options = require("onnxruntime", "cpu").SessionOptions()
    if folder := step_graph.locate_weights(proto):
        key = "session.model_external_initializers_file_folder_path"
        options.add_session_config_entry(key, str(folder))
    return runtime.session(proto, provider, threads=threads, options=options)


def _loop(session: Any, graph: onnx.GraphProto | None, tables: Tables | None = None) -> Loop:
    """In place if given the `tables` to feed, of which there may be none."""
    interface = Interface(graph or session)
    longest = step_graph.rope_rows(graph) if graph else None
    steps: Steps
    if graph and tables is not None:
        steps = InPlaceSteps(session, graph, tables)
    else:
        steps = CopyingSteps(Decoder(session, interface))
    return Loop(steps, interface, _CHUNK[runtime.device_of(session).kind], longest)

"""Choose how a model's loop runs, and open its session."""

from typing import Any

import onnx

from onnxq.errors import InputError, check_choice, require, warn
from onnxq.graph import Model, load
from onnxq.running import runtime
from onnxq.running.decoder import Decoder, decoding_ports
from onnxq.running.interface import Interface
from onnxq.running.loop import step_graph
from onnxq.running.loop.in_place import InPlaceSteps
from onnxq.running.loop.last_token import keep_last_token
from onnxq.running.loop.loop import CopyingSteps, Loop

_CHOSEN_TYPES = ("float16", "int8")
# auto: float16 in place of float32, where the graph allows it. model: as the file declares.
CACHES = ("auto", "model", *_CHOSEN_TYPES)

# Prompt tokens a run. On the CPU more would take memory and gain no speed.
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

    def edited(*, in_place: bool) -> onnx.ModelProto:
        proto = onnx.ModelProto()
        proto.CopyFrom(model.proto)
        if in_place:
            step_graph.feed_last_slot(proto.graph, inputs)
        step_graph.keep_only(proto.graph, {logits, *(state.present for state in inputs.state)})
        if inputs.state and not every_token:  # without state, the text may end in padding
            keep_last_token(proto.graph, logits)
        return proto

    proto = edited(in_place=True)
    in_place = provider in (runtime.CPU, runtime.CUDA) and _suits_in_place(proto.graph, interface)
    if cache in _CHOSEN_TYPES and not (in_place and step_graph.is_ours(proto.graph)):
        raise InputError(
            f"a cache of {cache} needs onnxq's Attention op in every layer, "
            "which `onnxq rewrite` puts there by default"
        )
    if in_place:
        if provider == runtime.CUDA and not every_token:
            step_graph.pick_greedy_token(proto, logits)
        try:
            return _in_place_loop(proto, interface, provider, threads, cache)
        except InputError as error:
            if _CAPTURE_REFUSED not in str(error) or cache in _CHOSEN_TYPES:
                raise
        warn("part of this graph runs on the CPU, so no CUDA graph is captured and it is slower")
    proto = edited(in_place=False)
    return _loop(_session(proto, provider, threads), proto.graph, in_place=False)


def loop_on(session: Any, cache: str = "auto") -> Loop:
    """A loop over a caller's session, whose graph and cache type stay as they are."""
    check_choice("cache", cache, CACHES)
    if cache in _CHOSEN_TYPES:
        raise InputError("a session's cache type is fixed: pass the model's path to choose another")
    file = runtime.file_of(session)
    if file is None:
        return _loop(session, None, in_place=False)
    graph, provider = load(file).proto.graph, session.get_providers()[0]
    # On CUDA only our op is sure to have a kernel where the cache is.
    placed = provider == runtime.CPU or (provider == runtime.CUDA and step_graph.is_ours(graph))
    return _loop(session, graph, in_place=placed and _suits_in_place(graph, Interface(graph)))


def _suits_in_place(graph: onnx.GraphProto, interface: Interface) -> bool:
    inputs, logits = decoding_ports(interface)
    one_row = inputs.fixed_batch in (None, 1)
    known_width = interface.outputs[logits].size(2) is not None
    return one_row and known_width and step_graph.appends_in_place(graph, interface)


def _in_place_loop(
    proto: onnx.ModelProto, interface: Interface, provider: str, threads: int | None, cache: str
) -> Loop:
    is_wide = all(state.past.dtype == "float32" for state in interface.state)
    narrowed = cache == "auto" and is_wide and step_graph.is_ours(proto.graph)
    if narrowed or cache in _CHOSEN_TYPES:
        step_graph.set_cache_type(proto.graph, "float16" if narrowed else cache)
    # With capture on, ONNX Runtime refuses a graph that copies between host and device. That also
    # shows that no attention is on the host, where it would be bound to a copy of the cache.
    options = {"enable_cuda_graph": "1"} if provider == runtime.CUDA else {}
    loop = _loop(_session(proto, (provider, options), threads), proto.graph, in_place=True)
    loop.narrowed = narrowed
    return loop


def _session(proto: onnx.ModelProto, provider: runtime.Provider, threads: int | None) -> Any:
    options = require("onnxruntime", "cpu").SessionOptions()
    if folder := step_graph.locate_weights(proto):
        key = "session.model_external_initializers_file_folder_path"
        options.add_session_config_entry(key, str(folder))
    return runtime.session(proto, provider, threads=threads, options=options)


def _loop(session: Any, graph: onnx.GraphProto | None, *, in_place: bool) -> Loop:
    interface = Interface(graph or session)
    inputs, logits = decoding_ports(interface)
    longest = step_graph.rope_rows(graph) if graph else None
    chunk = _CHUNK[runtime.device_of(session).kind]
    if in_place:
        steps = InPlaceSteps(session, inputs, interface.outputs, logits, longest)
        return Loop(steps, interface, chunk, longest)
    return Loop(CopyingSteps(Decoder(session, interface)), interface, chunk, longest)

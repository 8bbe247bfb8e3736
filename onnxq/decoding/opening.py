"""Choose how a model's loop runs, and open its sessions."""

import copy
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import onnx
from google.protobuf.message import DecodeError

from onnxq.decoding import step_graph
from onnxq.decoding.angles import tabulate_angles
from onnxq.decoding.capture import is_replayable
from onnxq.decoding.encoder import Encoder
from onnxq.decoding.joining import join_embedding
from onnxq.decoding.kv_cache import KvCache
from onnxq.decoding.last_token import score_chosen_tokens
from onnxq.decoding.lengths import Lengths, read_lengths
from onnxq.decoding.loop import Loop
from onnxq.decoding.narrowing import bears_float16
from onnxq.decoding.same_bits import same_bits
from onnxq.decoding.sessions import open_session
from onnxq.decoding.steps import Graph, GraphSteps, decoding_ports
from onnxq.errors import InputError, check_choice, some, warn
from onnxq.graph import Model, load
from onnxq.model.bundle import DECODER, EMBED, ENCODER, MERGED, MODEL, WITH_PAST, Bundle
from onnxq.model.interface import ENCODED, ENCODER_MASK, Interface
from onnxq.model.ports import keep_outputs, proto_with_ports
from onnxq.model.state import find_state
from onnxq.running import cuda_verdict, runtime

_CHOSEN_TYPES = ("float16", "int8")
# auto: float16 in place of float32, where that is faster and harmless.
# model: as the file declares.
CACHES = ("auto", "model", *_CHOSEN_TYPES)

_CAPTURE_REFUSED = "cannot use the graph capture feature"


@dataclass(frozen=True)
class _Settings:
    provider: str
    threads: int | None
    cache: str
    in_place: bool
    capture: bool


def open_loop(
    bundle: Bundle,
    provider: str = "cpu",
    *,
    threads: int | None = None,
    cache: str = "auto",
    in_place: bool = True,
    capture: bool = True,
) -> Loop:
    """A loop over a causal model, an encoder-decoder, or a vision-language model's text side.

    Without `in_place`, the graphs keep the inputs that their files declare. Without `capture`,
    CUDA runs each step node by node.
    """
    check_choice("cache", cache, CACHES)
    (provider,) = runtime.provider_options(provider)
    if bundle.is_vision_language:
        decoder = bundle.graphs.get(MERGED) or bundle.graphs[DECODER]
        models = {MODEL: join_embedding(bundle.graphs[EMBED], decoder)}
    else:
        models = bundle.steps
    interfaces = {role: Interface(model.proto.graph) for role, model in models.items()}
    _check_inputs(interfaces)
    settings = _Settings(provider, threads, cache, in_place, capture)
    role = next(role for role in (MODEL, WITH_PAST, DECODER) if role in models)

    encoder = opening = None
    if ENCODER in models:
        session = open_session(copy.deepcopy(models[ENCODER].proto), provider, threads, once=True)
        encoder = Encoder(session, interfaces[ENCODER])
    if role == WITH_PAST:
        opening = _carrying_graph(models[DECODER], interfaces[DECODER], settings, once=True)

    def open_steps(settings: _Settings) -> GraphSteps:
        model, interface = models[role], interfaces[role]
        if steps := _in_place_steps(model, interface, opening, settings):
            return steps
        graph = _carrying_graph(model, interface, settings)
        lengths = read_lengths(model, decoding_ports(interface)[0])
        return GraphSteps(
            graph,
            opening,
            longest=step_graph.rope_rows(model),
            lengths=lengths,
            same_bits=same_bits(model, graph.session),
        )

    loop = Loop(open_steps(settings), interfaces, encoder)
    if cache == "auto" and loop.cache_type == "float16" and _is_wide(interfaces[role]):
        wider_steps = partial(open_steps, replace(settings, cache="model"))
        if not bears_float16(loop):
            del loop  # so that its session is closed before the next is opened
            return Loop(wider_steps(), interfaces)
        loop.wider_steps = wider_steps
    return loop


def loop_on(session: Any, cache: str = "auto") -> Loop:
    """A loop over a caller's session, whose graph and cache type stay as they are."""
    check_choice("cache", cache, CACHES)
    if cache in _CHOSEN_TYPES:
        raise InputError("a session's cache type is fixed: pass the model's path to choose another")
    file = runtime.file_of(session)
    model = load(file) if file else None
    interface = Interface(model.proto.graph if model else session)
    _check_inputs({MODEL: interface})
    longest = step_graph.rope_rows(model) if model else None
    kv_cache = None
    if model and _suits_in_place(model, interface):
        provider = session.get_providers()[0]
        # On CUDA only our op is sure to have a kernel where the cache is.
        if provider == runtime.CPU or (provider == runtime.CUDA and step_graph.is_ours(model)):
            kv_cache = KvCache(runtime.device_of(session), interface.state, {}, longest)
    seen = model or _model_of(session)
    lengths = read_lengths(seen, decoding_ports(interface)[0]) if seen else Lengths()
    steps = GraphSteps(
        Graph(session, interface),
        cache=kv_cache,
        longest=longest,
        lengths=lengths,
        same_bits=same_bits(seen, session) if seen else None,
    )
    return Loop(steps, {MODEL: interface})


def _model_of(session: Any) -> Model | None:
    """The graph of a session that onnxq did not open, if its private attributes still give it."""
    if path := getattr(session, "_model_path", None):
        with suppress(InputError):  # it is gone by now, or in ONNX Runtime's own format
            return load(path)
    if serialized := getattr(session, "_model_bytes", None):
        with suppress(InputError, DecodeError):
            return load(onnx.ModelProto.FromString(serialized))
    return None


def _check_inputs(interfaces: dict[str, Interface]) -> None:
    """Refuse a decoder that needs more than tokens and what the graphs before it give."""
    for role, interface in interfaces.items():
        if role == ENCODER:
            continue
        given = set() if role == MODEL else {ENCODED, ENCODER_MASK}
        if role == WITH_PAST:
            started = find_state(interface.ports, interfaces[DECODER].outputs, None)
            given |= {each.past.name for each in started}
        others = interface.tokens.others if interface.tokens else ()
        if missing := [port.name for port in others if port.name not in given]:
            graph, giver = ("the model", "text") if role == MODEL else (role, "onnxq")
            raise InputError(f"{graph} has inputs that {giver} cannot supply: {some(missing)}")
        decoding_ports(interface)


def _carrying_graph(
    model: Model, interface: Interface, settings: _Settings, *, once: bool = False
) -> Graph:
    """The model's own graph, less the logits and outputs that the loop has no use for."""
    step = Model(model.proto)
    if settings.in_place:
        _trim(step, interface)
    proto = proto_with_ports(step)
    described = Interface(proto.graph)
    return Graph(open_session(proto, settings.provider, settings.threads, once=once), described)


def _trim(step: Model, interface: Interface) -> None:
    _, logits = decoding_ports(interface)
    presents = [name for name in interface.outputs if name.startswith("present")]
    keep_outputs(step, {logits.name, *presents})
    if logits.size(1) != 1:
        score_chosen_tokens(step, logits.name)


def _in_place_steps(
    model: Model, interface: Interface, opening: Graph | None, settings: _Settings
) -> GraphSteps | None:
    """None if the graph's KV cache has to be carried."""
    inputs, logits = decoding_ports(interface)
    step, tables, suits = Model(model.proto, model.path), {}, False
    has_kernels = settings.provider in (runtime.CPU, runtime.CUDA)
    if settings.in_place and has_kernels and step_graph.attention_nodes(step):
        step_graph.feed_last_slot(step, inputs)
        step_graph.feed_past_length(step, inputs)
        tables = tabulate_angles(step, model, inputs.positions)
        _trim(step, interface)
        suits = _suits_in_place(step, interface)
    is_ours = suits and step_graph.is_ours(step)
    if settings.cache in _CHOSEN_TYPES and not is_ours:
        raise InputError(
            f"a cache of {settings.cache} needs onnxq's Attention op in every layer, "
            "which `onnxq rewrite` puts there by default"
        )
    if not suits:
        return None

    # The CUDA kernels load a cache of the activations' own type fastest.
    may_narrow = is_ours and _is_wide(interface) and settings.provider == runtime.CPU
    if settings.cache in _CHOSEN_TYPES:
        step_graph.set_cache_type(step, settings.cache)
    elif settings.cache == "auto" and may_narrow and not opening:
        step_graph.set_cache_type(step, "float16")
    step_graph.pick_greedy_token(step, logits.name)
    proto = proto_with_ports(step)
    edited = Interface(proto.graph)
    captures = settings.capture and decoding_ports(edited)[0].has_fixed_steps and not opening
    # With capture on, ONNX Runtime refuses a graph that copies between host and device. So a graph
    # that it takes has no attention on the host, where that would be bound to a copy of the cache.
    asks_capture = settings.provider == runtime.CUDA and (captures or not is_ours)
    options = {"enable_cuda_graph": "1"} if asks_capture else {}
    try:
        session = open_session(proto, (settings.provider, options), settings.threads)
    except InputError as error:
        if _CAPTURE_REFUSED not in str(error):
            raise
        warn("part of this graph runs on the CPU, so each step copies the model's own cache")
        return None
    longest = step_graph.rope_rows(step)
    device = runtime.device_of(session)
    cache = KvCache(device, edited.state, tables, longest)
    captures = captures and device.kind == "cuda" and cuda_verdict.may_capture(device.number)
    return GraphSteps(
        Graph(session, edited),
        opening,
        cache,
        longest=longest,
        lengths=read_lengths(step, decoding_ports(edited)[0]),
        replays=captures and is_replayable(step),
        same_bits=same_bits(step, session),
    )


def _suits_in_place(model: Model, interface: Interface) -> bool:
    inputs, logits = decoding_ports(interface)
    is_sized = inputs.fixed_batch in (None, 1) and logits.size(2) is not None
    return is_sized and step_graph.appends_in_place(model, interface.state)


def _is_wide(interface: Interface) -> bool:
    """Whether its state is a float32 KV cache and nothing else."""
    return all(each.kind == "cache" and each.past.dtype == "float32" for each in interface.state)

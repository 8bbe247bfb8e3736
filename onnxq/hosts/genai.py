"""The genai_config.json by which onnxruntime-genai opens a folder. See docs/hosts.md."""

import copy
import json
import zlib
from pathlib import Path
from typing import Any

import onnx

from onnxq.analysis.attention.form import INPUTS
from onnxq.decoding.step_graph import appends_in_place, attention_nodes
from onnxq.errors import InputError, some
from onnxq.files import write_file
from onnxq.graph import Model, Node, ops
from onnxq.graph.storage import all_nodes
from onnxq.model.generation_config import OUR_LOG_ID, GenerationConfig, as_list
from onnxq.model.interface import Interface
from onnxq.model.state import State
from onnxq.model.tokenizer import find_tokenizer

CONFIG = "genai_config.json"
Config = dict[str, Any]

_PAST, _PRESENT = "past_key_values.%d.", "present.%d."
_SEARCH = ("do_sample", "temperature", "top_k", "top_p", "repetition_penalty", "min_length")
# For these, genai reads the text again where their RoPE changes. "decoder" serves all others.
_OWN_TYPES = ("phi3", "phimoe", "phi3small")
_USUAL_CONTEXT = 4096  # for a model that names no limit


def make_config(graph: onnx.GraphProto, file_name: str, source: Path) -> Config:
    """One that needs no op library. `source` has the model's own files beside it.

    Raises InputError, with the reason, if genai cannot run the model.
    """
    interface = Interface(graph)
    inputs, logits = interface.tokens, interface.logits_name()
    if not (inputs and logits and interface.decodes_with_state):
        raise InputError("it is not a causal model with a KV cache")
    roles = {
        "input_ids": inputs.ids,
        "attention_mask": inputs.mask,
        "position_ids": inputs.positions,
    }
    names = {role: port.name for role, port in roles.items() if port}
    fed = {*names.values(), *(state.past.name for state in interface.state)}
    if unfed := [name for name in interface.ports if name not in fed]:
        raise InputError(f"genai does not feed its inputs {some(unfed)}")
    layers, heads, head_size = _cache_layout(interface.state)
    if interface.state[0].past.dtype != interface.outputs[logits].dtype:
        raise InputError("its KV cache has another type than its activations")

    own, tokenizer = GenerationConfig([source]), find_tokenizer(source)
    ends = sorted(own.end_tokens(tokenizer)) if tokenizer else []
    vocabulary = interface.outputs[logits].size(-1)
    if not ends or not vocabulary:
        raise InputError("it needs a tokenizer.json, an end token and logits of a fixed width")
    context, model_type = own.context_length() or _USUAL_CONTEXT, own.model_config.get("model_type")
    decoder = {
        "filename": file_name,
        "session_options": {"provider_options": []},
        "num_hidden_layers": layers,
        "num_key_value_heads": heads,
        "head_size": head_size,
        "inputs": names | {f"past_{part}_names": _PAST + part for part in ("key", "value")},
        "outputs": {"logits": logits}
        | {f"present_{part}_names": _PRESENT + part for part in ("key", "value")},
    }
    special = {
        key: [*as_list(own.settings.get(key, own.model_config.get(key))), ends[0]][0]
        for key in ("bos_token_id", "pad_token_id")
    }
    return {
        "model": {
            "type": model_type if model_type in _OWN_TYPES else "decoder",
            "vocab_size": vocabulary,
            "context_length": context,
            "eos_token_id": ends,
            **special,
            "decoder": decoder,
        },
        "search": {
            "max_length": context,
            "past_present_share_buffer": False,
            **{key: own.settings[key] for key in _SEARCH if key in own.settings},
        },
    }


def update_config(graph: onnx.GraphProto, model_file: Path) -> bool:
    """Write one beside a new model if genai can run it, and return whether it did.

    Ours for an earlier model does not stay. One that the user wrote or edited does.
    """
    place = model_file.with_name(CONFIG)
    if not is_free(place):
        return False
    try:
        write_file(place, stamped(make_config(graph, model_file.name, model_file)))
    except InputError:  # most models are not for genai, and nobody asked
        place.unlink(missing_ok=True)
    return place.exists()


def _cache_layout(state: tuple[State, ...]) -> tuple[int, int, int]:
    """The layers, KV heads and head size. genai allocates every layer's cache alike."""
    layers = len(state) // 2
    expected = {
        (_PAST % layer + part, _PRESENT % layer + part)
        for layer in range(layers)
        for part in ("key", "value")
    }
    if {(each.past.name, each.present) for each in state} != expected:
        raise InputError("its state is not one key and one value for each layer")
    shapes = {(len(each.past.shape), each.past.size(1), each.past.size(3)) for each in state}
    (rank, heads, head_size), *others = shapes
    if others or rank != 4 or not heads or not head_size:
        raise InputError("its layers' KV caches are not all [batch, heads, tokens, size] alike")
    return layers, heads, head_size


def tuned(config: Config, model: Model, library: str | None) -> Config:
    """With the op library of that name, and one buffer for past and present if that is safe."""
    config = copy.deepcopy(config)
    if library:
        config["model"]["decoder"].setdefault("session_options", {})["custom_ops_library"] = library
    # Our op learns the text's length from a mask, a bias or `total`, and not from a roomy past.
    takes_room = all(
        _reads_length(node) if library else _body_takes_room(model, node)
        for node in attention_nodes(model)
    )
    if takes_room and appends_in_place(model, Interface(model.proto.graph).state):
        config.setdefault("search", {})["past_present_share_buffer"] = True
    return config


def _reads_length(node: Node) -> bool:
    named = dict(zip(INPUTS, node.inputs, strict=False))
    is_ours = node.domain == ops.DOMAIN
    return not is_ours or any(
        named[role].name for role in ("mask", "bias", "total") if role in named
    )


def _body_takes_room(model: Model, node: Node) -> bool:
    """Without the library, only GroupQueryAttention writes into a past that has unused slots."""
    function = model.functions.get((node.domain, node.op, node.overload))
    if function is None:
        return node.domain != ops.DOMAIN
    return any(inner.op_type == "GroupQueryAttention" for inner in all_nodes(function.node))


def stamped(config: Config) -> bytes:
    """The file's content, with a checksum in its log id by which `is_untouched` knows it."""
    config = copy.deepcopy(config)
    options = config["model"]["decoder"].setdefault("session_options", {})
    options.pop("log_id", None)
    options["log_id"] = f"{OUR_LOG_ID}{zlib.crc32(json.dumps(config).encode()):08x}"
    return (json.dumps(config, indent=2) + "\n").encode()


def is_free(path: Path) -> bool:
    return not path.exists() or is_untouched(path)


def is_untouched(path: Path) -> bool:
    """Whether a file is exactly as onnxq wrote it, so that nothing is lost by writing it again."""
    try:
        return stamped(json.loads(content := path.read_bytes())) == content
    except (OSError, ValueError, LookupError, TypeError, AttributeError):  # it is someone else's
        return False

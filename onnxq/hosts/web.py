"""What transformers.js needs of a model and its folder. See docs/hosts.md."""

import json
import re
from pathlib import Path

import numpy as np
import onnx

from onnxq.errors import InputError, some
from onnxq.graph import storage
from onnxq.model.config_files import find_file, read_config
from onnxq.model.interface import IDS, MASK, Interface
from onnxq.model.ports import Port
from onnxq.terminal import size_text

# transformers.js makes these names from the "dtype" in its settings, whatever the weights' widths.
GRAPH = Path("onnx", "model_q4.onnx")
DATA = f"{GRAPH.name}_data"
CONFIG = "config.json"

_SETTINGS_KEY = "transformers.js_config"
_SETTINGS = {"dtype": "q4", "use_external_data_format": {GRAPH.name: 1}}
_CACHE_NAME = re.compile(r"past_key_values\.\d+\.(key|value)")
_ABSENT_TYPE = re.compile(r"float64|bfloat16|float[48]_.*|u?int16")
_BATCH = "batch_size"
_TOKENIZER_CONFIG = "tokenizer_config.json"
_MOST_BYTES = 2_000_000_000  # it reads the data file into one ArrayBuffer


def check_inputs(graph: onnx.GraphProto, source: Path) -> None:
    """Raises InputError, with the reason, if transformers.js would not feed the model rightly."""
    config, interface = read_config(source, CONFIG), Interface(graph)
    if "model_type" not in config:
        raise InputError(f"it needs a {CONFIG} that names its model_type")
    if not (tokens := interface.tokens):
        return
    if not (find_file(source, "tokenizer.json") and find_file(source, _TOKENIZER_CONFIG)):
        raise InputError(f"it needs a tokenizer.json and a {_TOKENIZER_CONFIG}")

    # Without a cache it would still pass only the newest token, and so write nonsense.
    architecture = str((config.get("architectures") or [""])[0])
    is_causal = architecture.endswith(("CausalLM", "LMHeadModel")) and interface.logits_name()
    if is_causal and not tokens.state:
        raise InputError("transformers.js generates only with a KV cache: export it with one")

    fed = {IDS, MASK, "token_type_ids", *(["position_ids"] if tokens.state else [])}
    ports = filter(None, (tokens.ids, tokens.mask, tokens.positions, tokens.token_types))
    unfed = [port.name for port in ports if port.name not in fed or port.dtype != np.int64]
    pasts = (interface.ports[each.past.name] for each in tokens.state)
    unfed += [past.name for past in pasts if not _is_usual_cache(past)]
    if unfed:
        raise InputError(f"transformers.js does not feed its inputs {some(unfed)}")


def _is_usual_cache(past: Port) -> bool:
    """Whether it is [batch, heads, tokens, size] under the usual name, with its sizes stated."""
    is_stated = len(past.shape) == 4 and past.shape[0] and past.size(1) and past.size(3)
    return bool(is_stated and _CACHE_NAME.fullmatch(past.name))


def check_loadable(model: onnx.ModelProto, weight_bytes: int) -> None:
    """Refuse a size, an op or a type that the runtime of transformers.js does not have."""
    if weight_bytes > _MOST_BYTES:
        most, size = size_text(_MOST_BYTES), size_text(weight_bytes)
        raise InputError(f"a browser loads {most} of weights, and these take {size} or more")
    nodes = [n for part in (model.graph, *model.functions) for n in storage.all_nodes(part.node)]
    if any(node.op_type == "GatherBlockQuantized" for node in nodes):
        raise InputError("a browser has no GatherBlockQuantized: start from the float model")
    types = {tensor.data_type for tensor, _ in storage.stored_tensors(model)}
    types |= {value.type.tensor_type.elem_type for value in model.graph.input}
    types |= {each.i for node in nodes for each in node.attribute if each.name == "to"}
    names = {dtype.name for dtype in map(storage.numpy_type, types) if dtype is not None}
    if absent := sorted(filter(_ABSENT_TYPE.fullmatch, names)):
        raise InputError(f"a browser does not compute in {some(absent)}, and this model would")


def name_batch_axis(graph: onnx.GraphProto) -> None:
    """In the first KV cache that it makes, transformers.js gives any other free axis no length."""
    names = {state.past.shape[0] for state in Interface(graph).state}
    for value in (*graph.input, *graph.output, *graph.value_info):
        for axis in value.type.tensor_type.shape.dim:
            if axis.dim_param and axis.dim_param in names:
                axis.dim_param = _BATCH


def is_usable(config: Path) -> bool:
    """Whether the output's folder has no config yet, or one that leads to our files."""
    if not config.exists():
        return True
    settings = read_config(config, CONFIG).get(_SETTINGS_KEY)
    return isinstance(settings, dict) and settings | _SETTINGS == settings


def changed_files(source: Path) -> dict[str, bytes]:
    """Those of the model's own files that transformers.js needs in another form, by name."""
    changed = {CONFIG: read_config(source, CONFIG) | {_SETTINGS_KEY: _SETTINGS}}
    if template := find_file(source, "chat_template.jinja"):  # its tokenizers do not look there
        try:
            in_config = {"chat_template": template.read_text("utf-8-sig")}
        except UnicodeDecodeError:
            raise InputError(f"{template} is not UTF-8 text") from None
        changed[_TOKENIZER_CONFIG] = read_config(source, _TOKENIZER_CONFIG) | in_config
    return {name: f"{json.dumps(config, indent=2)}\n".encode() for name, config in changed.items()}

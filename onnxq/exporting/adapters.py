"""Finding a PEFT adapter and its base model. Only a LoRA that can be merged exactly is taken."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from onnxq.errors import InputError
from onnxq.model import hub
from onnxq.model.config_files import find_file, read_config

_CONFIG = "adapter_config.json"
_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_BASE_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin", "gptq_model*")

# Settings that the merge follows, that the stored tensors imply, or that matter only in training.
# Any other that is switched on, such as one that peft adds later, is refused.
_KNOWN_SETTINGS = {
    *("peft_type", "base_model_name_or_path", "revision", "task_type", "auto_mapping"),
    *("lora_alpha", "alpha_pattern", "use_rslora", "use_dora", "modules_to_save"),
    *("r", "rank_pattern", "target_modules", "exclude_modules", "layers_to_transform"),
    *("layers_pattern", "bias", "lora_bias", "fan_in_fan_out", "init_lora_weights"),
    *("lora_dropout", "inference_mode", "peft_version", "megatron_core", "qalora_group_size"),
    *("eva_config", "runtime_config", "merge_weights", "unsloth_fixed"),
}
# The others, such as PiSSA, change the base model's weights before training starts.
_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal")


@dataclass(frozen=True)
class Adapter:
    source: str  # a folder or a hub id
    base: str  # where the model that it adapts is; this may be `source` too
    settings: dict[str, Any]
    weights: Path


def refuse(source: str, reason: str) -> NoReturn:
    raise InputError(
        f"cannot merge the adapter in {source}: {reason}. Load it with peft, "
        "call merge_and_unload() and save_pretrained(), and export the saved model"
    )


def find_adapter(source: str) -> Adapter | None:
    """The adapter in a folder or hub repository; None if there is none."""
    weights = next(filter(None, (find_file(source, name) for name in _WEIGHTS)), None)
    if not find_file(source, _CONFIG):
        if weights:
            raise InputError(f"{source} has {weights.name}, but no {_CONFIG} to say how it applies")
        return None
    settings = read_config(source, _CONFIG)
    _check_settings(source, settings)
    if weights is None:
        raise InputError(f"{source} has {_CONFIG}, but no {_WEIGHTS[0]}")
    return Adapter(source, _base(source, settings), settings, weights)


def _check_settings(source: str, settings: dict[str, Any]) -> None:
    if settings.get("peft_type") != "LORA":
        kind = settings.get("peft_type")
        raise InputError(f"the adapter in {source} is of type {kind}, and onnxq merges only LORA")
    for key, value in settings.items():
        if value and key not in _KNOWN_SETTINGS:
            raise InputError(f"the adapter in {source} sets {key}, which onnxq cannot merge")
    if (start := settings.get("init_lora_weights")) not in _PLAIN_STARTS:
        refuse(source, f"init_lora_weights is '{start}', which changes the base model too")


def _base(source: str, settings: dict[str, Any]) -> str:
    """As in transformers, a folder's own model comes before the one that the adapter names."""
    is_folder = os.path.isdir(source)
    if is_folder and any(any(Path(source).glob(pattern)) for pattern in _BASE_WEIGHTS):
        return source
    base = settings.get("base_model_name_or_path")
    if not is_folder and base == source.partition("@")[0]:
        return source
    if not isinstance(base, str) or not (os.path.isdir(base) or hub.is_hub_id(base)):
        raise InputError(
            f"the adapter in {source} is for the base model {base!r}, which is no folder or hub "
            f"id. Set base_model_name_or_path in its {_CONFIG}"
        )
    if settings.get("revision") and hub.is_hub_id(base):
        base = f"{base}@{settings['revision']}"
    try:
        is_adapted = find_file(base, _CONFIG)
    except InputError as error:
        raise InputError(f"the adapter in {source} needs its base model: {error}") from error
    if is_adapted:
        refuse(source, f"its base model, {base}, holds an adapter too")
    return base

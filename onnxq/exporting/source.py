"""Loading a Hugging Face model, with a plain reason when that cannot be done."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

import torch
import transformers
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key
from transformers.models.auto import modeling_auto

from onnxq.errors import InputError, warn
from onnxq.exporting import support
from onnxq.exporting.quiet import first_line
from onnxq.model import hub


def load_config(source: str, raw: dict[str, Any], trust_remote_code: bool) -> Any:
    if raw["model_type"] not in transformers.CONFIG_MAPPING:
        if "auto_map" not in raw:
            raise InputError(
                f"unsupported architecture '{raw['model_type']}': "
                f"transformers {transformers.__version__} does not know it"
            )
        if not trust_remote_code:
            raise InputError(
                f"{source} needs to run Python code of its own. "
                "Read that code, then pass --trust-remote-code"
            )
    place, options = hub.locate(source)
    try:
        config = transformers.AutoConfig.from_pretrained(
            place, trust_remote_code=trust_remote_code, **options
        )
    except Exception as error:  # each config class validates in its own way
        raise InputError(f"cannot load the config of {source}: {first_line(error)}") from error
    support.check_config(config)
    return config


def model_class(source: str, config: Any, trust_remote_code: bool) -> Any:
    """The class that the checkpoint was saved from, so that its head is exported too."""
    name = (config.architectures or [""])[0]
    remote = getattr(config, "auto_map", None) or {}
    remote = {auto: path for auto, path in remote.items() if auto.startswith("AutoModel")}
    if remote and trust_remote_code:
        from transformers.dynamic_module_utils import get_class_from_dynamic_module

        paths = [path for path in remote.values() if path.endswith(f".{name}")]
        place, options = hub.locate(source)
        return get_class_from_dynamic_module((paths or [*remote.values()])[0], place, **options)
    if name and hasattr(transformers, name):
        return getattr(transformers, name)
    if name:
        hint = " It brings code of its own; see --trust-remote-code" if remote else ""
        raise InputError(f"unsupported architecture '{name}': transformers lacks it.{hint}")

    kind = config.model_type
    causal = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    is_encoder = kind in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES or kind not in causal
    writers = (
        modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
        | modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES
    )
    names = modeling_auto.MODEL_MAPPING_NAMES if is_encoder else causal
    if kind in writers and getattr(config, "is_encoder_decoder", False):
        names = writers
    if not isinstance(names.get(kind), str):
        raise InputError(f"the config of {source} names no architecture")
    return getattr(transformers, str(names[kind]))


def load_model(
    cls: Any, source: str, config: Any, dtype: torch.dtype, tensors: Any = None
) -> tuple[torch.nn.Module, list[str]]:
    """The model, from `source` or else from `tensors`, and the stored tensors it has no use for."""
    support.check_class(config, cls)
    place, options = hub.locate(source) if tensors is None else (None, {})
    try:
        with ignoring_adapters():
            model, info = cls.from_pretrained(
                place,
                config=config,
                state_dict=tensors,
                dtype=dtype,
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # reported below, by name
                **options,
            )
    except Exception as error:  # from the hub client, safetensors, pickle or the model's code
        raise InputError(f"cannot load the weights of {source}: {first_line(error)}") from error

    if info["mismatched_keys"]:
        name, stored, wanted = min(info["mismatched_keys"])
        raise InputError(f"{source}: {name} is {list(stored)}, but the config says {list(wanted)}")
    # Wav2Vec2's mask vector is for training alone, and many checkpoints lack it.
    missing = sorted(name for name in info["missing_keys"] if "masked_spec_embed" not in name)
    if missing and all(name.startswith("pooler.") for name in missing):
        warn(f"{source} has no pooler weights, so the export has no pooler_output")
        model.pooler = None
    elif missing:
        raise InputError(f"{source} lacks {len(missing)} of its weights, such as {missing[0]}")
    return model, sorted(info["unexpected_keys"])


def ignoring_adapters() -> AbstractContextManager[Any]:
    """If peft is installed, transformers applies an adapter by itself. `lora.merge` does that."""
    return patch("transformers.integrations.peft.is_peft_available", return_value=False)


def module_finder(model: Any) -> Callable[[str], tuple[str, Any] | None]:
    """Finds the module into which transformers loads a stored layer, and its name in `model`."""
    transforms = get_model_conversion_mapping(model)
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    modules = dict(model.named_modules(remove_duplicate=False))
    prefix = f"{model.base_model_prefix}."

    def find(layer: str) -> tuple[str, Any] | None:
        renamed = rename_source_key(f"{layer}.weight", renamings, [])[0].removesuffix(".weight")
        for stem in (renamed, layer):
            for name in (stem, prefix + stem, stem.removeprefix(prefix)):
                if name in modules:
                    return name, modules[name]
        return None

    return find


def is_causal(model: Any) -> bool:
    """A model that also reads images counts, since its text side can be exported alone."""
    name = type(model).__name__
    known = [*modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()]
    known += modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.values()
    return name in known or name.endswith("ForCausalLM")

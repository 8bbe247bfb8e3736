"""Merging a LoRA adapter into a model's weights, as peft does, but without that package."""

import re
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from onnxq.errors import InputError
from onnxq.exporting.adapters import Adapter, refuse
from onnxq.exporting.checkpoints.shards import map_file
from onnxq.exporting.source import module_finder

_PEFT_PREFIX = "base_model.model."
_LORA_KEY = re.compile(r"(?P<layer>.+)\.(?P<part>lora_\w+(\.bias)?)(\.weight)?")
_MAGNITUDE, _BIAS = "lora_magnitude_vector", "lora_B.bias"


@torch.no_grad()
def merge(model: Any, adapter: Adapter) -> None:
    """Every tensor of the adapter goes into the model, or else the adapter is refused."""
    tensors = map_file(adapter.weights)
    if not tensors:
        raise InputError(f"{adapter.weights} holds no tensors")
    find = module_finder(model)

    def module(stored_name: str) -> nn.Module:
        if (found := find(stored_name)) is None:
            refuse(adapter.source, f"{type(model).__name__} has no layer {stored_name}")
        return found[1]

    layers: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        key = key.removeprefix(_PEFT_PREFIX)
        if match := _LORA_KEY.fullmatch(key):
            layers[match["layer"]][match["part"]] = tensor.float()
        else:
            name, _, attribute = key.replace(".base_layer.", ".").rpartition(".")
            _replace(module(name), name, attribute, tensor, adapter)
    for name, parts in layers.items():
        try:
            _add_update(module(name), parts, _alpha(name, adapter), adapter.settings)
        except (RuntimeError, TypeError, re.error) as error:
            raise InputError(
                f"the adapter in {adapter.source} does not fit {name} of {adapter.base}: {error}"
            ) from error


def _replace(module: Any, name: str, attribute: str, tensor: Tensor, adapter: Adapter) -> None:
    """An adapter may also hold whole tensors: a head, biases or embeddings."""
    old = getattr(module, attribute, None)
    if not isinstance(old, Tensor) or old.shape != tensor.shape:
        reason = f"its {name}.{attribute} is {list(tensor.shape)}, which the base model's is not"
        refuse(adapter.source, reason)
    copied = adapter.settings.get("modules_to_save") or ()
    if isinstance(old, nn.Parameter) and any(f"{each}." in f"{name}." for each in copied):
        setattr(module, attribute, nn.Parameter(tensor.to(old.dtype)))  # no longer a tied weight
    else:
        old.data = tensor.to(old.dtype)


def _alpha(layer: str, adapter: Adapter) -> float:
    for pattern, alpha in (adapter.settings.get("alpha_pattern") or {}).items():
        if re.fullmatch(rf"(.*\.)?({pattern})", layer):
            return alpha
    if "lora_alpha" not in adapter.settings:
        raise InputError(f"the adapter in {adapter.source} has no lora_alpha in its config")
    return adapter.settings["lora_alpha"]


def _add_update(module: Any, parts: dict[str, Tensor], alpha: float, settings: Any) -> None:
    """weight += scale × B × A, in float32. DoRA then sets the length of each output's weights."""
    stem = "lora_embedding" if isinstance(module, nn.Embedding) else "lora"
    expected = {f"{stem}_A", f"{stem}_B"}
    expected |= {_MAGNITUDE} if settings.get("use_dora") else set()
    expected |= {_BIAS} if settings.get("lora_bias") else set()
    if parts.keys() != expected:
        raise TypeError(f"it has {', '.join(sorted(parts))}, not {', '.join(sorted(expected))}")
    is_transposed = isinstance(module, Conv1D | nn.Embedding)  # these are [inputs, outputs]
    is_plain = is_transposed or isinstance(module, nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d)
    if not is_plain or (_MAGNITUDE in parts and not isinstance(module, nn.Linear | Conv1D)):
        raise TypeError(f"onnxq cannot merge it into a {type(module).__name__}")

    old = module.weight.T if is_transposed else module.weight
    down, up = parts[f"{stem}_A"], parts[f"{stem}_B"]
    if (len(up), *down.shape[1:]) != old.shape or not len(down):
        shapes = f"{list(down.shape)} and {list(up.shape)}"
        raise TypeError(f"its matrices are {shapes}, and the weight is {list(old.shape)}")
    rank = len(down)
    scale = alpha / (rank**0.5 if settings.get("use_rslora") else rank)
    new = old.float() + scale * (up.flatten(1) @ down.flatten(1)).view(old.shape)
    if _MAGNITUDE in parts:
        new *= (parts[_MAGNITUDE] / new.norm(dim=1))[:, None]
    # A new parameter, since the old one may be tied to a layer that the adapter leaves alone.
    module.weight = nn.Parameter((new.T if is_transposed else new).to(old.dtype).contiguous())
    if _BIAS in parts:
        bias = scale * parts[_BIAS] + (0 if module.bias is None else module.bias)
        module.bias = nn.Parameter(bias.to(old.dtype))

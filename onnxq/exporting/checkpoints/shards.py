"""A checkpoint's tensors by name, memory-mapped from one file or several."""

import os
from collections.abc import Iterator
from pathlib import Path

import safetensors.torch
import torch

from onnxq.errors import InputError
from onnxq.model import hub
from onnxq.model.config_files import find_file, read_config


def map_tensors(source: str) -> dict[str, torch.Tensor]:
    tensors: dict[str, torch.Tensor] = {}
    for name in _shard_names(source):
        path = find_file(source, name)
        if path is None:
            raise InputError(f"{source} lacks its shard {name}")
        tensors |= map_file(path)
    return tensors


def _shard_names(source: str) -> list[str]:
    for single in _likely_names(source):
        if index := read_config(source, f"{single}.index.json"):
            return _indexed_names(source, index.get("weight_map"))
        if find_file(source, single):
            return [single]
    listed = hub.list_files(source) if hub.is_hub_id(source) else os.listdir(source)
    names = [name for name in listed if name.endswith(".safetensors") and "/" not in name]
    if len(names) != 1:
        raise InputError(f"{source} has no model.safetensors, and no index of shards")
    return names


def _likely_names(source: str) -> Iterator[str]:
    yield from ("model.safetensors", "pytorch_model.bin")
    # AutoGPTQ names the file after its settings, unless it was told a name.
    settings = read_config(source, "config.json").get("quantization_config") or {}
    settings = settings | read_config(source, "quantize_config.json")
    default = f"gptq_model-4bit-{settings.get('group_size', -1)}g"
    for stem in filter(None, (settings.get("model_file_base_name"), default)):
        yield from (Path(f"{stem}.{suffix}").name for suffix in ("safetensors", "bin"))


def _indexed_names(source: str, weight_map: object) -> list[str]:
    if not isinstance(weight_map, dict) or not weight_map:
        raise InputError(f"the shard index of {source} has no weight_map")
    names = sorted(set(map(str, weight_map.values())))
    for name in names:
        if os.path.basename(name) != name:
            raise InputError(f"the shard index of {source} points outside its folder: {name}")
    return names


def map_file(path: Path) -> dict[str, torch.Tensor]:
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        return dict(torch.load(path, "cpu", weights_only=True, mmap=True))
    except Exception as error:  # from safetensors, zip or the restricted unpickler
        reason = str(error).partition("\n")[0]
        raise InputError(f"cannot read {path}: {reason}") from error

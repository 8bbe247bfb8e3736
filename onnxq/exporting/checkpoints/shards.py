"""A checkpoint's tensors by name, memory-mapped from one file or several."""

import os
from pathlib import Path

import safetensors.torch
import torch

from onnxq.data.tokenizer import companion_file, companion_json
from onnxq.errors import InputError


def map_tensors(source: str) -> dict[str, torch.Tensor]:
    tensors: dict[str, torch.Tensor] = {}
    for name in _shard_names(source):
        path = companion_file(source, name)
        if path is None:
            raise InputError(f"{source} lacks its shard {name}")
        tensors |= _map_file(path)
    return tensors


def _shard_names(source: str) -> list[str]:
    for single in ("model.safetensors", "pytorch_model.bin"):
        if index := companion_json(source, f"{single}.index.json"):
            return _indexed_names(source, index.get("weight_map"))
        if companion_file(source, single):
            return [single]
    # AutoGPTQ names the file after its settings.
    stem = companion_json(source, "quantize_config.json").get("model_file_base_name")
    if isinstance(stem, str) and companion_file(source, f"{Path(stem).name}.safetensors"):
        return [f"{Path(stem).name}.safetensors"]
    names = [path.name for path in Path(source).glob("*.safetensors")]
    if len(names) != 1:
        raise InputError(f"{source} has no model.safetensors, and no index of shards")
    return names


def _indexed_names(source: str, weight_map: object) -> list[str]:
    if not isinstance(weight_map, dict) or not weight_map:
        raise InputError(f"the shard index of {source} has no weight_map")
    names = sorted(set(map(str, weight_map.values())))
    for name in names:
        if os.path.basename(name) != name:
            raise InputError(f"the shard index of {source} points outside its folder: {name}")
    return names


def _map_file(path: Path) -> dict[str, torch.Tensor]:
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        return dict(torch.load(path, "cpu", weights_only=True, mmap=True))
    except Exception as error:  # from safetensors, zip or the restricted unpickler
        reason = str(error).partition("\n")[0]
        raise InputError(f"cannot read {path}: {reason}") from error

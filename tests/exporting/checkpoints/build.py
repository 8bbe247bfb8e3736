"""Tiny 4-bit checkpoints, and the torch models that they stand for."""

import json

import numpy as np
import safetensors.torch
import torch
from transformers.pytorch_utils import Conv1D

from onnxq import layouts
from tests.hub_models import tiny_model

SCHEME = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}
CONFIGS = {
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm"},
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": 32},
    "gptq_v2": {"quant_method": "gptq", "group_size": 32, "checkpoint_format": "gptq_v2"},
    "compressed-tensors": {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"group_0": {"weights": SCHEME}},
    },
}
PACKERS = {
    "awq": layouts.pack_awq,
    "gptq": layouts.pack_gptq,
    "gptq_v2": lambda *weight: layouts.pack_gptq(*weight, version=2),
    "compressed-tensors": layouts.pack_compressed_tensors,
}


def random_weight(n, k, group=32, seed=0, symmetric=False, act_order=False):
    """Codes, scales and zeros, each column's group, and the float32 matrix that they make."""
    rng, count = np.random.default_rng(seed), -(-k // group)
    codes = rng.integers(0, 16, (n, k), np.uint8)
    scales = rng.uniform(0.01, 0.04, (n, count)).astype(np.float16)
    zeros = np.full((n, count), 8, np.uint8) if symmetric else rng.integers(1, 16, (n, count))
    groups = (rng.permutation(k) if act_order else np.arange(k)).astype(np.int32) // group
    values = (codes.astype(np.float32) - zeros[:, groups]) * scales[:, groups]
    return layouts.Unpacked(codes, scales, zeros), groups, values.astype(np.float32)


def save(folder, tensors, config, shards=1):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {name: torch.as_tensor(value).contiguous().clone() for name, value in tensors.items()}
    if shards == 1:
        safetensors.torch.save_file(tensors, folder / "model.safetensors")
        return
    # Dealt out in turn, so that one layer's tensors lie in different files.
    files = {name: f"model-{i % shards}.safetensors" for i, name in enumerate(tensors)}
    for file in set(files.values()):
        part = {name: value for name, value in tensors.items() if files[name] == file}
        safetensors.torch.save_file(part, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


def save_checkpoint(folder, format, family="llama", shards=1, extra=(), settings=(), **options):
    """Returns the torch model with the dequantized weights, and each layer's unpacked weight."""
    model = tiny_model(family, **{"num_hidden_layers": 1, **dict(settings)})
    return model, save_quantized(model, folder, format, shards=shards, extra=extra, **options)


def save_quantized(model, folder, format, within="", shards=1, extra=(), **options):
    """Give the linear layers whose names start with `within` 4-bit weights, and return those."""
    tensors, weights = model.state_dict(), {}
    if model.config.tie_word_embeddings:
        del tensors["lm_head.weight"]
    for seed, (name, module) in enumerate(model.named_modules()):
        is_linear = isinstance(module, torch.nn.Linear | Conv1D)
        if not is_linear or name == "lm_head" or not name.startswith(within):
            continue
        matrix = module.weight.data.T if isinstance(module, Conv1D) else module.weight.data
        weights[name], groups, values = random_weight(*matrix.shape, seed=seed, **options)
        matrix.copy_(torch.from_numpy(values))
        parts = PACKERS[format](*weights[name])
        if format.startswith("gptq"):
            parts |= {"g_idx": groups, "bias": tensors.get(f"{name}.bias", np.zeros(len(values)))}
        del tensors[f"{name}.weight"]
        tensors |= {f"{name}.{part}": value for part, value in parts.items()}
    config = model.config.to_dict() | {
        "architectures": [type(model).__name__],
        "quantization_config": CONFIGS[format],
    }
    save(folder, tensors | dict(extra), config, shards)
    return weights

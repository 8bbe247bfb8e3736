"""The memory that exporting a 4-bit checkpoint takes, beside the model's size in float32.

    python benchmarks/checkpoint_memory.py [--layers N] [--target onnxq|ort|qdq]

The checkpoint is a random AWQ Llama. The baseline is the export of a single narrow block, which is
what importing torch and tracing cost anyway. Linux only.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

VOCABULARY, GROUP = 512, 128


def write_checkpoint(folder: Path, width: int, layers: int) -> int:
    """Returns the number of quantized weights."""
    rng, wide = np.random.default_rng(0), 4 * width
    shapes = {f"self_attn.{name}_proj": (width, width) for name in "qkvo"}
    shapes |= {"mlp.gate_proj": (width, wide), "mlp.up_proj": (width, wide)}
    shapes["mlp.down_proj"] = (wide, width)
    tensors = {
        "model.embed_tokens.weight": rng.standard_normal((VOCABULARY, width), np.float32),
        "model.norm.weight": np.ones(width, np.float16),
    }
    for layer in (f"model.layers.{index}" for index in range(layers)):
        for norm in ("input_layernorm", "post_attention_layernorm"):
            tensors[f"{layer}.{norm}.weight"] = np.ones(width, np.float16)
        for name, (k, n) in shapes.items():
            for part, rows in (("qweight", k), ("qzeros", k // GROUP)):
                words = rng.integers(-(2**31), 2**31, (rows, n // 8), np.int32)
                tensors[f"{layer}.{name}.{part}"] = words
            tensors[f"{layer}.{name}.scales"] = np.full((k // GROUP, n), 0.1 / k**0.5, np.float16)
    config = {
        "model_type": "llama",
        "hidden_size": width,
        "intermediate_size": wide,
        "num_hidden_layers": layers,
        "num_attention_heads": width // 64,
        "vocab_size": VOCABULARY,
        "tie_word_embeddings": True,
        "quantization_config": {"quant_method": "awq", "bits": 4, "group_size": GROUP},
    }
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return layers * sum(k * n for k, n in shapes.values())


def measure(width: int, layers: int, target: str) -> tuple[int, int]:
    """The weights, and the export's peak resident bytes, memory-mapped files included."""
    with tempfile.TemporaryDirectory() as folder:
        weights = write_checkpoint(Path(folder), width, layers)
        command = [sys.executable, "-m", "onnxq", "export", folder, "-o", folder]
        child = subprocess.Popen([*command, "--target", target])
        _, status, usage = os.wait4(child.pid, 0)
        if status:
            sys.exit("the export failed")
    return weights, usage.ru_maxrss * 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--target", default="onnxq")
    arguments = parser.parse_args()
    _, baseline = measure(GROUP, 1, arguments.target)
    weights, peak = measure(2048, arguments.layers, arguments.target)
    print(f"{weights / 1e6:.0f} M weights: {4 * weights / 1e6:.0f} MB in float32")
    print(f"peak {peak / 1e6:.0f} MB, of which {baseline / 1e6:.0f} MB is the baseline")
    print(f"the rest is {(peak - baseline) / (4 * weights):.2f} of the float32 size")


if __name__ == "__main__":
    main()

"""The importance matrix that `llama-imatrix` would give, if our GGUF files had a vocabulary."""

from functools import cache
from pathlib import Path

import gguf
import numpy as np
import torch
import transformers
from text_loss import windows

WINDOWS = 32


@cache
def importance(checkpoint: Path, text: Path) -> dict[str, np.ndarray]:
    """The mean square of each input of each linear, by its weight's GGUF name."""
    body = transformers.AutoModel.from_pretrained(checkpoint, dtype=torch.float32)
    body.requires_grad_(False)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, body.config.num_hidden_layers)
    linears = {m: name for name, m in body.named_modules() if isinstance(m, torch.nn.Linear)}
    sums = {linear: torch.zeros(linear.in_features) for linear in linears}

    def add(linear: torch.nn.Linear, inputs: tuple[torch.Tensor]) -> None:
        sums[linear] += inputs[0].square().sum(dim=(0, 1))

    for linear in linears:
        linear.register_forward_pre_hook(add)
    samples = windows(checkpoint, text, WINDOWS)
    for window in samples:
        body(torch.from_numpy(window)[None])
    tokens = sum(map(len, samples))
    return {
        names.get_name(f"model.{name}") + ".weight": (sums[linear] / tokens).numpy()
        for linear, name in linears.items()
    }

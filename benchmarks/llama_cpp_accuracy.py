"""llama.cpp's formats, with an importance matrix, scored on the windows that `onnxq compare` takes.

`llama-quantize` makes the file. Its weights are then read back into the torch model, so that the
tokens and the measure are ours. Activations stay in float, which favours llama.cpp a little.
"""

import subprocess
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import gguf
import numpy as np
import torch
import transformers
from language_models import write_gguf

from onnxq.data.text import read_documents
from onnxq.data.windows import WINDOW, token_windows
from onnxq.model.tokenizer import load_tokenizer
from onnxq.running.probing.metrics import Divergence

_MEASURED_WINDOWS, _IMPORTANCE_WINDOWS = 8, 32


class Contender:
    def __init__(self, checkpoint: Path, calibration: Path, folder: Path) -> None:
        self._checkpoint, self._folder = checkpoint, folder
        self._model = self._float_model()
        self._names = gguf.get_tensor_name_map(
            gguf.MODEL_ARCH.LLAMA, self._model.config.num_hidden_layers
        )
        write_gguf(checkpoint, folder / "f16.gguf")
        self._write_importance(calibration)

    def quantize(self, format: str, output: Path) -> None:
        files = ("--imatrix", self._folder / "imatrix.gguf", self._folder / "f16.gguf", output)
        subprocess.run(["llama-quantize", *files, format], check=True, capture_output=True)

    def figures(self, file: Path, text: Path) -> dict[str, float]:
        reference, divergence = self._float_model(), Divergence()
        self._load(file)
        for window in self._windows(text, _MEASURED_WINDOWS):
            targets = np.append(window[0, 1:], -1)
            divergence.add(_logits(reference, window), _logits(self._model, window), targets)
        return divergence.figures()

    def _float_model(self) -> transformers.PreTrainedModel:
        loader = transformers.AutoModelForCausalLM
        return loader.from_pretrained(self._checkpoint, dtype=torch.float32).requires_grad_(False)

    def _windows(self, text: Path, count: int) -> Iterator[torch.Tensor]:
        tokenizer = load_tokenizer(self._checkpoint)
        windows = token_windows(read_documents(text), tokenizer, WINDOW, special_tokens=False)
        return (torch.from_numpy(window)[None] for window in islice(windows, count))

    def _gguf_name(self, name: str) -> str:
        return self._names.get_name(name, try_suffixes=[".weight"])

    def _write_importance(self, text: Path) -> None:
        """What `llama-imatrix` writes, which needs a vocabulary: each input's sum of squares."""
        body, count = self._model.model, 0
        layers = {m: name for name, m in body.named_modules() if isinstance(m, torch.nn.Linear)}
        sums = {layer: torch.zeros(layer.in_features) for layer in layers}

        def add(layer: torch.nn.Linear, inputs: tuple[torch.Tensor]) -> None:
            sums[layer] += inputs[0].square().sum(dim=(0, 1))

        hooks = [layer.register_forward_pre_hook(add) for layer in layers]
        for window in self._windows(text, _IMPORTANCE_WINDOWS):
            body(window)
            count += window.numel()
        for hook in hooks:
            hook.remove()

        writer = gguf.GGUFWriter(self._folder / "imatrix.gguf", "llama")
        writer.add_type("imatrix")
        writer.add_array("imatrix.datasets", [text.name])
        writer.add_uint32("imatrix.chunk_count", count // WINDOW)
        writer.add_uint32("imatrix.chunk_size", WINDOW)
        for layer, name in layers.items():
            stored = self._gguf_name(f"model.{name}.weight")
            writer.add_tensor(f"{stored}.in_sum2", sums[layer].numpy()[None])
            writer.add_tensor(f"{stored}.counts", np.full((1, 1), count, np.float32))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()

    def _load(self, file: Path) -> None:
        config = self._model.config
        heads = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}
        stored = {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}
        for name, parameter in self._model.named_parameters():
            tensor = stored[self._gguf_name(name)]
            weight = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
            if count := heads.get(name.split(".")[-2]):  # undo what `write_gguf` did
                weight = weight.view(count, -1, 2, weight.shape[1]).transpose(1, 2)
            parameter.copy_(weight.reshape(parameter.shape))


def _logits(model: transformers.PreTrainedModel, window: torch.Tensor) -> np.ndarray:
    return model(window).logits[0].numpy()

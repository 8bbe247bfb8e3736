"""sentence-transformers' modules after the transformer, in NumPy: pooling, Dense and the norms."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import safetensors
from scipy import special

from onnxq.errors import InputError
from onnxq.hosts.text_session import POOLED
from onnxq.model.config_files import find_file
from onnxq.model.sentence_modules import Step, pooling_modes

Layer = Callable[[np.ndarray], np.ndarray]

_LAYER_NORM_EPSILON = 1e-5
_ACTIVATIONS: dict[str, Layer] = {
    "GELU": lambda x: x * special.ndtr(x),
    "Identity": lambda x: x,
    "ReLU": lambda x: np.maximum(x, 0),
    "Sigmoid": special.expit,
    "SiLU": lambda x: x * special.expit(x),
    "Tanh": np.tanh,
}
# Each takes one text's states [tokens, width], and their positions from 1.
_POOLINGS: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "cls": lambda states, _: states[0],
    "lasttoken": lambda states, _: states[-1],
    "max": lambda states, _: states.max(axis=0),
    "mean": lambda states, _: states.mean(axis=0),
    "mean_sqrt_len_tokens": lambda states, _: states.sum(axis=0) / len(states) ** 0.5,
    "weightedmean": lambda states, positions: np.average(states, axis=0, weights=positions),
}


class SentenceHead:
    """From each token's state to one vector for the text. `steps` start with the pooling."""

    def __init__(self, model: Path, steps: Sequence[Step]) -> None:
        if not steps or steps[0].kind != "Pooling":
            raise InputError(f"the modules.json beside {model} lists no Pooling after the model")
        self._modes = pooling_modes(steps[0].config)
        if unknown := [mode for mode in self._modes if mode not in _POOLINGS]:
            raise InputError(f"Embedder does not have the pooling mode {unknown[0]}")
        self._layers = [_layer(model, step) for step in steps[1:] if step.kind != "Dropout"]

    def __call__(self, states: np.ndarray, lengths: Sequence[int], skipped: int) -> np.ndarray:
        """`states` are padded on the right. The first `skipped` of each text are not pooled."""
        pooled = np.zeros((len(states), len(self._modes), states.shape[2]), np.float32)
        for row, length in enumerate(lengths):
            if length > skipped:
                real, positions = states[row, skipped:length], np.arange(skipped, length) + 1
                pooled[row] = [_POOLINGS[mode](real, positions) for mode in self._modes]
        vectors = pooled.reshape(len(states), -1)
        for layer in self._layers:
            vectors = layer(vectors)
        return vectors


def normalized(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)


def _layer(model: Path, step: Step) -> Layer:
    for key in ("module_input_name", "module_output_name"):
        if step.config.get(key) not in (None, POOLED):
            raise InputError(f"Embedder does not have a {step.kind} module on {step.config[key]}")
    if step.kind == "Normalize":
        return normalized
    if step.kind not in ("Dense", "LayerNorm"):
        raise InputError(f"Embedder does not have the module {step.kind}")
    weights = _weights(model, step)
    try:
        return _dense(step, weights) if step.kind == "Dense" else _layer_norm(weights)
    except KeyError as error:
        raise InputError(f"the weights of the module {step.folder} lack {error}") from error


def _dense(step: Step, weights: dict[str, np.ndarray]) -> Layer:
    path = step.config.get("activation_function", "torch.nn.Tanh")
    activation = _ACTIVATIONS.get(path.rpartition(".")[2]) if path.startswith("torch.nn.") else None
    if activation is None:
        raise InputError(f"Embedder does not have the activation {path}")
    weight, bias = weights["linear.weight"], weights.get("linear.bias", 0)

    def dense(x: np.ndarray) -> np.ndarray:
        y = activation(x @ weight.T + bias)
        if not step.config.get("use_residual"):
            return y
        return y + (x @ weights["residual.weight"].T if "residual.weight" in weights else x)

    return dense


def _layer_norm(weights: dict[str, np.ndarray]) -> Layer:
    gain, bias = weights["norm.weight"], weights["norm.bias"]

    def layer_norm(x: np.ndarray) -> np.ndarray:
        deviation = np.sqrt(x.var(axis=-1, keepdims=True) + _LAYER_NORM_EPSILON)
        return (x - x.mean(axis=-1, keepdims=True)) / deviation * gain + bias

    return layer_norm


def _weights(model: Path, step: Step) -> dict[str, np.ndarray]:
    path = find_file(model, str(step.folder / "model.safetensors"))
    if path is None:
        raise InputError(
            f"there is no {step.folder}/model.safetensors beside {model}, "
            "and a pytorch_model.bin would need torch"
        )
    try:
        with safetensors.safe_open(path, "np") as file:
            return {name: file.get_tensor(name).astype(np.float32) for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise InputError(f"cannot read {path}: {error}") from error

"""What each case should give, in numpy, for machines without torch.

The tests hold this to `onnxq.reference`, so either may judge a kernel.
"""

import math
from typing import Any

import numpy as np

from onnxq.diagnosis import experts
from onnxq.diagnosis.attention import oracle as attention
from onnxq.diagnosis.attention.case import AttentionCase
from onnxq.diagnosis.case import Case
from onnxq.diagnosis.elements import representable

_FLOAT8 = {"e4m3": (448, 3, -6), "e5m2": (57344, 2, -14)}  # largest, mantissa bits, least exponent


def outputs(case: Case, inputs: dict[str, Any]) -> list[np.ndarray]:
    with np.errstate(invalid="ignore", over="ignore"):
        if isinstance(case, AttentionCase):
            return attention.outputs(case, inputs)
        if isinstance(case, experts.ExpertCase):
            return [experts.expected(case, inputs, lambda *one: outputs(*one)[0])]
        if case.op == "Greedy":
            logits = inputs["logits"]
            return [np.where(np.isfinite(logits.max(-1)), logits.argmax(-1), -1).astype(np.float32)]
        if case.op == "QuantizeDequantize":
            result = _rounded(inputs["X"], case.attributes)
        elif case.op.endswith("MatMul"):
            result = linear(case, inputs)
            if gate := case.attributes.get("gate"):
                result = _gate(gate, result[..., 0::2]) * result[..., 1::2]
            if activation := case.attributes.get("activation"):
                result = _gate(activation, result)
            if case.attributes.get("normed"):
                result = np.concatenate([result, prologue(case, inputs)[0]], -1)
        else:
            result = _weight(case, inputs)[inputs.get("indices", slice(None))]
        return split_outputs(case, representable(result, case.dtype))


def split_outputs(case: Case, whole: np.ndarray) -> list[np.ndarray]:
    widths = [shape[-1] for shape in case.output_shapes()[:-1]]
    return np.split(whole, np.cumsum(widths), axis=-1) if widths else [whole]


def prologue(case: Case, inputs: dict[str, Any]) -> tuple[np.ndarray, np.ndarray]:
    """What a product multiplies, and how far float32 arithmetic may stray from each value."""
    a = inputs["A"].astype(np.float64)
    if case.op != "QuantMatMul":
        return inputs["A"], np.zeros_like(a)
    norm = case.attributes.get("norm")
    mean = a.mean(-1, keepdims=True) if norm == "layer" else 0
    factor = 1 if inputs["gain"] is None else inputs["gain"]
    if norm:
        variance = np.mean((a - mean) ** 2, -1, keepdims=True)
        factor = factor / np.sqrt(variance + case.attributes.get("epsilon", 1e-5))
    shift = 0 if inputs["shift"] is None else inputs["shift"]
    doubt = 5e-7 * ((np.abs(a) + np.abs(mean)) * np.abs(factor) + np.abs(shift))
    return ((a - mean) * factor + shift).astype(np.float32), doubt


def linear(case: Case, inputs: dict[str, Any]) -> np.ndarray:
    """A product before its gate or activation, in float64."""
    a, _ = prologue(case, inputs)
    if case.attributes["compute"] == "int8":
        a = _rounded(a, {"scope": "group", "group_size": case.attributes["block_size"]})
    addends = [inputs[name] for name in ("bias", "residual") if inputs[name] is not None]
    return sum(addends, a.astype(np.float64) @ _weight(case, inputs).T)


def per_group(reduce: np.ufunc, x: np.ndarray, options: dict[str, Any]) -> np.ndarray:
    """For each element, a reduction over the group that it is rounded with."""
    if x.size == 0:
        return x
    rows = x.reshape(-1, x.size if options["scope"] == "tensor" or x.ndim == 0 else x.shape[-1])
    columns = np.arange(rows.shape[1])
    size = options.get("group_size", len(columns))
    return reduce.reduceat(rows, columns[::size], axis=1)[:, columns // size].reshape(x.shape)


def _weight(case: Case, inputs: dict[str, Any]) -> np.ndarray:
    def field(packed: np.ndarray, index: np.ndarray) -> np.ndarray:
        byte, shift = np.divmod(index * case.bits, 8)
        stream = np.pad(packed.reshape(len(packed), -1), ((0, 0), (0, 1))).astype(np.int32)
        return (stream[:, byte] | stream[:, byte + 1] << 8) >> shift & (2**case.bits - 1)

    column = np.arange(case.attributes["K"])
    block = column // case.attributes["block_size"]
    zero = 2 ** (case.bits - 1) if inputs["zeros"] is None else field(inputs["zeros"], block)
    return (field(inputs["codes"], column) - zero).astype(np.float32) * inputs["scales"][:, block]


def _gate(name: str, x: np.ndarray) -> np.ndarray:
    if name == "relu":
        return np.maximum(x, 0)
    if name == "silu":
        return x / (1 + np.exp(-x))
    if name == "gelu":
        return x / 2 * np.vectorize(math.erfc, otypes=[float])(-x / math.sqrt(2))
    return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def _rounded(x: np.ndarray, options: dict[str, Any]) -> np.ndarray:
    def step(extent: np.ndarray, levels: int) -> np.ndarray:
        return np.where(extent / levels == 0, 1, extent / levels)

    def nearest(value: np.ndarray, *, ties_up: bool = False) -> np.ndarray:
        if options.get("stochastic"):
            noise = _noise(x.size, options.get("seed", 0), options.get("site", 0)).reshape(x.shape)
            return np.floor(value) + (noise < value - np.floor(value))
        return np.floor(value + 0.5) if ties_up else np.rint(value)

    low, high = per_group(np.minimum, x, options), per_group(np.maximum, x, options)
    absmax, levels = np.maximum(-low, high), 2 ** options.get("bits", 8)
    if "format" in options:
        largest, mantissa, least = _FLOAT8[options["format"]]
        d = step(absmax, largest)
        value = np.clip(x / d, -largest, largest)
        spacing = np.ldexp(np.float32(1), np.maximum(np.frexp(value)[1] - 1, least) - mantissa)
        return np.rint(value / spacing) * spacing * d
    if options.get("grid") == "deepspeed":
        if options["asymmetric"]:
            d = step(high - low + 1e-5, levels)
            return np.clip(nearest((x - low) / d, ties_up=True), 0, levels - 1) * d + low
        s = levels / (2 * absmax + 1e-5)
        return np.clip(nearest(x * s), -levels // 2, levels // 2 - 1) / s
    if options.get("asymmetric"):
        d = step(np.maximum(high, 0) - np.minimum(low, 0), levels - 1)
        zero = np.rint(-np.minimum(low, 0) / d)
        return (np.clip(nearest(x / d) + zero, 0, levels - 1) - zero) * d
    d = step(absmax, levels // 2 - 1)
    return np.clip(nearest(x / d), 1 - levels // 2, levels // 2 - 1) * d


def _noise(count: int, seed: int, site: int) -> np.ndarray:
    """Philox4x32-10, with the counter's even words in one array and its odd words in another."""
    index: np.ndarray = np.arange(-(-count // 4), dtype=np.uint64)
    even, odd = np.stack([index, np.full_like(index, site)]), np.zeros((2, 1), np.uint64)
    key: np.ndarray = np.array([[seed % 2**32], [(seed >> 32) % 2**32]], np.uint64)
    for _ in range(10):
        product = (even * np.array([[0xD2511F53], [0xCD9E8D57]], np.uint64))[::-1]
        even, odd = product >> 32 ^ odd ^ key, product % 2**32
        key = (key + np.array([[0x9E3779B9], [0xBB67AE85]], np.uint64)) % 2**32
    words = np.stack([even[0], odd[0], even[1], odd[1]], axis=1).ravel()[:count]
    return (words >> 8).astype(np.float32) / 2**24

"""A case: a node of docs/ops.md, with inputs that are drawn from its name."""

import zlib
from dataclasses import dataclass
from random import Random
from typing import Any

import numpy as np

from onnxq.diagnosis.elements import representable
from onnxq.quant import Packing

_TYPED_INPUTS = {"A", "X", "like", "bias", "residual", "logits", "weights"}
_TYPED_INPUTS |= {"query", "key", "value", "past_key", "past_value", "cos", "sin"}

Inputs = dict[str, np.ndarray | None]


@dataclass(frozen=True)
class Case:
    op: str
    dtype: str
    shape: tuple[int, ...]  # of X, logits or the indices; of A or query without the last axis
    attributes: dict[str, Any]
    traits: tuple[str, ...] = ()  # optional inputs, and what is special about the data

    @property
    def name(self) -> str:
        values = (f"{key}={_text(value)}" for key, value in self.attributes.items())
        return "-".join([self.op, self.dtype, _text(self.shape) or "scalar", *values, *self.traits])

    @property
    def bits(self) -> int:
        return self.attributes.get("bits", 4 if self.op == "Int4MatMul" else 8)

    def inputs(self) -> Inputs:
        """The node's inputs in order, None where absent."""
        inputs = self._draw(np.random.default_rng(zlib.crc32(self.name.encode())))
        for name, values in inputs.items():
            if name in _TYPED_INPUTS and values is not None and values.dtype == np.float64:
                inputs[name] = representable(values, self.dtype)
        return inputs

    def output_shapes(self) -> list[tuple[int, ...]]:
        if self.op == "QuantizeDequantize":
            return [self.shape]
        if self.op == "Greedy":
            return [self.shape[:-1]]
        n, k = self.attributes["N"], self.attributes["K"]
        if self.op.endswith("MatMul"):
            widths = self.attributes.get("split", [n // 2 if "gate" in self.attributes else n])
            normed = [k] if self.attributes.get("normed") else []
            return [(*self.shape, width) for width in (*widths, *normed)]
        return [(*self.shape, k) if self.op == "QuantGather" else (n, k)]

    def output_types(self) -> list[str]:
        return ["int64" if self.op == "Greedy" else self.dtype] * len(self.output_shapes())

    def _draw(self, rng: np.random.Generator) -> Inputs:
        if self.op == "QuantizeDequantize":
            return {"X": _activations(rng, self.shape, self.traits)}
        if self.op == "Greedy":
            return {"logits": _logits(rng, self.shape, self.traits)}
        if not self.op.endswith("MatMul"):
            lookup = {"indices": _indices(rng, self)} if self.op == "QuantGather" else {}
            return {"like": np.zeros(1), **lookup, **_weight(rng, self)}
        n, k = self.attributes["N"], self.attributes["K"]
        return {
            "A": _activations(rng, (*self.shape, k), self.traits),
            **_weight(rng, self),
            "bias": rng.normal(size=n) if "bias" in self.traits else None,
            "residual": rng.normal(size=(*self.shape, n)) if "residual" in self.traits else None,
            **(_prologue(rng, self) if self.op == "QuantMatMul" else {}),
        }


def is_typed(name: str, values: np.ndarray) -> bool:
    """Whether an input holds T, and so travels as float32. The others keep their own type."""
    return name in _TYPED_INPUTS and values.dtype == np.float32


def some(draw: Random, *traits: str) -> list[str]:
    return [trait for trait in traits if draw.random() < 0.5]


def _text(value: Any) -> str:
    return "x".join(map(str, value)) if isinstance(value, tuple | list) else str(value)


def _weight(rng: np.random.Generator, case: Case) -> Inputs:
    """Every byte is random, so the padding past K and past the last zero point holds junk."""
    n, k, block_size = (case.attributes[name] for name in ("N", "K", "block_size"))
    blocks = -(-k // block_size)
    packing = Packing(case.bits)
    codes = rng.integers(0, 256, (n, blocks, packing.byte_count(block_size)), np.uint8)
    zeros = rng.integers(0, 256, (n, packing.byte_count(blocks)), np.uint8)
    scales = rng.uniform(0.5, 2, (n, blocks)) / (packing.middle * k**0.5)
    if "saturated" in case.traits:  # the largest sums that an integer accumulator can meet
        codes[0::2], zeros[0::2], codes[1::2], zeros[1::2] = 255, 0, 0, 255
    else:
        scales *= rng.choice([1, -1, 0], scales.shape, p=[0.6, 0.38, 0.02])
    return {
        "codes": codes,
        "scales": scales.astype(np.float32 if "scales32" in case.traits else np.float16),
        "zeros": zeros if "zeros" in case.traits else None,
    }


def _prologue(rng: np.random.Generator, case: Case) -> Inputs:
    gain, shift = rng.normal(size=(2, case.attributes["K"])).astype(np.float32)
    return {
        "gain": 1 + gain if "gain" in case.traits else None,
        "shift": shift if "shift" in case.traits else None,
    }


def _logits(
    rng: np.random.Generator, shape: tuple[int, ...], traits: tuple[str, ...]
) -> np.ndarray:
    logits = rng.normal(size=shape) - 9  # below 0, where a careless maximum would start
    for i, row in enumerate(logits.reshape(-1, shape[-1])):
        places = rng.integers(0, len(row), 3)
        if "ties" in traits:
            row[places] = (0.0, -0.0, 0.0) if i % 2 else (-0.0, 0.0, -0.0)
        if "edges" in traits:
            row[0 if i % 2 else -1] = 1
        if "infinity" in traits:
            row[slice(None) if i % 3 == 2 else places] = np.inf if i % 3 == 1 else -np.inf
        if "nan" in traits and i % 4 < 3:
            row[(places[0], 0, -1)[i % 4]] = np.nan
    return logits


def _indices(rng: np.random.Generator, case: Case) -> np.ndarray:
    n = case.attributes["N"]
    indices = np.asarray(rng.integers(-n, n, case.shape))
    edges = [n - 1, -n, 0, -1]
    if "bad_index" in case.traits:
        edges = [n, -n - 1, 2**31 - 1 if "int32" in case.traits else 2**32, 0]
    indices.flat[: len(edges)] = edges[: indices.size]
    return indices.astype(np.int32 if "int32" in case.traits else np.int64)


def _activations(
    rng: np.random.Generator, shape: tuple[int, ...], traits: tuple[str, ...]
) -> np.ndarray:
    x = np.asarray(rng.normal(size=shape))
    if x.size < 2:
        return x
    rows = x.reshape(-1, shape[-1])
    if "outliers" in traits:
        x.flat[rng.integers(0, x.size, 1 + x.size // 200)] *= 100
        rows[0, -1], rows[-1, 0] = 300, -300
    if "offset" in traits:  # a variance that is taken in one pass loses its digits
        rows += 300
    if "loud" in traits:  # a residual stream, whose squares do not fit in float16
        rows *= 150
    if "saturated" in traits:
        rows[0::2], rows[1::2] = 1, -1
    if "flat" in traits:  # groups with no range at all
        rows[0], rows[1:2], rows[2:, : shape[-1] // 2] = 0, 0.75, 0
    if "far" in traits:  # wholly beyond ±10000, where a careless min or max would start
        rows[:] = np.abs(rows) * 4000 + 12000
        rows[1::2] *= -1
    if "tiny" in traits:  # subnormal in float16, and below the deepspeed grid's epsilon
        rows *= 1e-6
    if "ties" in traits:  # the step is 1 at 4 symmetric bits, and values fall between its levels
        rows[:] = rng.integers(-14, 15, rows.shape) / 2
        rows[:, 0] = 7
    if "nan" in traits:
        rows[0, shape[-1] // 2] = np.nan
    if "infinity" in traits:
        rows[-1, -1] = np.inf
    return x

"""A case of Attention or CrossAttention. Every key and value that no query sees is NaN."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxq.diagnosis.attention.rows import SCALE_BYTES, write_rows
from onnxq.diagnosis.case import Case, Inputs
from onnxq.diagnosis.elements import STORAGE

MASKS = {"mask64": np.int64, "mask32": np.int32, "mask8": np.bool_}
# Whether a bias has its batch, head and token axes, or broadcasts along them.
BIASES = {
    "bias": (True, True, True),
    "head_bias": (False, True, False),
    "token_bias": (True, False, True),
    "shared_bias": (False, True, True),
}
ROPES = ("tables", "positions", "shared_positions", "angles", "shared_angles")
_CHUNK = 100  # slots
_DEFAULTS = {"causal": 0, "window": 0, "softcap": 0, "interleaved": 0, "epsilon": 1e-6, "cache": ""}


@dataclass(frozen=True, kw_only=True)
class AttentionCase(Case):
    total: int
    past: int | None  # its slots; None without a cache

    @property
    def name(self) -> str:
        return f"{super().name}-past={self.past}-total={self.total}"

    @property
    def settings(self) -> dict[str, Any]:
        return _DEFAULTS | {"scale": self.attributes["head_size"] ** -0.5} | self.attributes

    @property
    def is_cross(self) -> bool:
        return self.op == "CrossAttention"

    @property
    def slots(self) -> int:
        return max(self.past or 0, self.total)

    @property
    def cache_type(self) -> str:
        return self.attributes.get("cache") or self.dtype

    def output_shapes(self) -> list[tuple[int, ...]]:
        size = self.attributes["head_size"]
        output = (*self.shape, self.attributes["heads"] * size)
        row = size + SCALE_BYTES if self.cache_type == "int8" else size
        present = (self.shape[0], self.attributes["kv_heads"], self.slots, row)
        return [output] if self.past is None else [output, present, present]

    def output_types(self) -> list[str]:
        return [self.dtype] if self.past is None else [self.dtype, self.cache_type, self.cache_type]

    def ends(self, last: np.ndarray | None) -> np.ndarray:
        return np.full(self.shape[0], self.total) if last is None else last + 1

    def starts(self, last: np.ndarray | None) -> np.ndarray:
        return np.maximum(self.ends(last) - self.shape[1], 0)

    def new_slots(self, last: np.ndarray | None) -> np.ndarray:
        """[batch, tokens]"""
        return self.starts(last)[:, None] + np.arange(self.shape[1])

    def seen(self, last: np.ndarray | None, mask: np.ndarray | None) -> np.ndarray:
        """[batch, tokens, slots]"""
        settings = self.settings
        seen = np.zeros((*self.shape, self.slots), bool)
        ends = self.ends(last)
        for (row, token), slot in np.ndenumerate(self.new_slots(last)):
            first = max(slot + 1 - settings["window"], 0) if settings["window"] else 0
            end = min(slot + 1, ends[row]) if settings["causal"] else ends[row]
            seen[row, token, first:end] = True
        if mask is not None:
            seen[..., : self.total] &= mask[:, None] != 0
        return seen

    def _draw(self, rng: np.random.Generator) -> Inputs:
        last, mask, bias = _last(rng, self), _mask(rng, self), _bias(rng, self)
        if self.is_cross:
            key, value = _rows(rng, self, last, mask).transpose(0, 1, 3, 2, 4).copy()
            query = _queries(rng, self)
            return {"query": query, "key": key, "value": value, "mask": mask, "bias": bias}
        if mask is not None or bias is not None:
            implied = self.total
        else:
            implied = (self.past or 0) + (self.shape[1] if last is None else 0)
        stated = "total" in self.traits or implied != self.total
        gains = 1 + rng.normal(size=(2, self.attributes["head_size"])).astype(np.float32) / 3
        return {
            **_heads(rng, self, last, mask),
            "mask": mask,
            "bias": bias,
            **_rope(rng, self),
            "query_gain": gains[0] if "query_norm" in self.traits else None,
            "key_gain": gains[1] if "key_norm" in self.traits else None,
            "last": last,
            "total": np.array(self.total, np.int32) if stated else None,
            "sinks": _sinks(rng, self),
        }


def _chosen(case: Case, options: Any) -> str | None:
    return next((trait for trait in case.traits if trait in options), None)


def _last(rng: np.random.Generator, case: AttentionCase) -> np.ndarray | None:
    if "last" not in case.traits:
        return None
    last = rng.integers(0, case.total, case.shape[0], np.int32)
    last[:1] = rng.integers(case.total * 3 // 4, case.total)  # so that a long case is long
    last[2:3] = case.total - 1
    return last


def _mask(rng: np.random.Generator, case: AttentionCase) -> np.ndarray | None:
    """Padding on the left, on the right and scattered, in turn from row to row."""
    if not (kind := _chosen(case, MASKS)):
        return None
    mask: np.ndarray = np.ones((case.shape[0], case.total), MASKS[kind])
    for style, row in enumerate(mask, int(rng.integers(3))):
        padding = rng.integers(0, case.total // 2 + 1)
        hidden = (slice(padding), slice(case.total - padding, None), rng.random(case.total) < 0.2)
        row[hidden[style % 3]] = 0
    if "blind" in case.traits:
        mask[-1] = 0
    return mask


def _bias(rng: np.random.Generator, case: AttentionCase) -> np.ndarray | None:
    if not (kind := _chosen(case, BIASES)):
        return None
    whole = (case.shape[0], case.attributes["heads"], case.shape[1])
    bias = rng.normal(size=(*np.where(BIASES[kind], whole, 1), case.total))
    # Exporters hide a slot with either of these.
    lowest = -65504 if case.dtype == "float16" else -(2.0**128 - 2.0**120)
    bias[rng.random(bias.shape) < 0.1] = rng.choice([-np.inf, lowest])
    if "chunks" in case.traits:
        _hide_other_chunks(rng, case, bias, lowest)
    if "blind" in case.traits:
        bias[-1, -1, -1] = -np.inf
    return bias


def _hide_other_chunks(
    rng: np.random.Generator, case: AttentionCase, bias: np.ndarray, lowest: float
) -> None:
    """Whole tiles, which a kernel may skip. Some queries lose their own chunk too, or all slots."""
    slots = np.arange(case.total)
    own = slots[-case.shape[1] :, None]
    is_other = own // _CHUNK != slots // _CHUNK
    bias[..., is_other] = lowest
    bias[-1, 0] = np.where(is_other, rng.normal(size=is_other.shape), lowest)
    # In float16 the lowest number is too small to swallow a score, as it does in the other types.
    bias[0, -1, ::50] = -np.inf if case.dtype == "float16" else lowest


def _sinks(rng: np.random.Generator, case: AttentionCase) -> np.ndarray | None:
    """About as heavy as all the slots together; or with `far_sinks`, everything and nothing."""
    if not {"sinks", "far_sinks"} & set(case.traits):
        return None
    sinks = rng.normal(np.log(case.total + 1) + 2, 2, case.attributes["heads"]).astype(np.float32)
    if "far_sinks" in case.traits:
        sinks[:3] = 1000, -1000, -np.inf
    return sinks


def _rope(rng: np.random.Generator, case: AttentionCase) -> Inputs:
    if not (kind := _chosen(case, ROPES)):
        return dict.fromkeys(("cos", "sin", "positions"))
    size = case.attributes["head_size"]
    pairs = max(size * 3 // 16, 1) if "partial" in case.traits else size // 2
    tokens = (1 if kind.startswith("shared") else case.shape[0], case.shape[1])
    rows = tokens if kind.endswith("angles") else (case.total,)
    angles = rng.uniform(0, 2 * np.pi, (*rows, pairs))
    positions = rng.integers(0, case.total, tokens)
    if "bad_index" in case.traits:
        positions[1:4, 0] = case.total, -1, 2**32
    return {
        "cos": np.cos(angles),
        "sin": np.sin(angles),
        "positions": positions if kind.endswith("positions") else None,
    }


def _queries(rng: np.random.Generator, case: AttentionCase) -> np.ndarray:
    width = case.attributes["heads"] * case.attributes["head_size"]
    return rng.normal(size=(*case.shape, width)) * (30 if "sharp" in case.traits else 2)


def _rows(
    rng: np.random.Generator, case: AttentionCase, last: np.ndarray | None, mask: np.ndarray | None
) -> np.ndarray:
    """Keys, then values, as [batch, slots, heads, size]. Sizes differ, so that 8-bit scales do."""
    heads = case.attributes["kv_heads"], case.attributes["head_size"]
    rows = rng.normal(size=(2, case.shape[0], case.slots, *heads))
    rows *= rng.uniform(0.3, 1.5, (*rows.shape[:-1], 1))
    if "flat" in case.traits:
        rows[:, :, ::3] = 0
    rows[:, ~case.seen(last, mask).any(1)] = np.nan
    return rows


def _heads(
    rng: np.random.Generator, case: AttentionCase, last: np.ndarray | None, mask: np.ndarray | None
) -> Inputs:
    """The new tokens' queries, keys and values, and the past."""
    kv_heads, size = case.attributes["kv_heads"], case.attributes["head_size"]
    batch, tokens = case.shape
    query, rows = _queries(rng, case), _rows(rng, case, last, mask)
    new = np.arange(batch)[:, None], case.new_slots(last)
    key, value = (half[new].reshape(batch, tokens, kv_heads * size) for half in rows)
    inputs: Inputs = {"query": query, "key": key, "value": value}
    if "packed" in case.traits:
        inputs = {"query": np.concatenate([query, key, value], -1), "key": None, "value": None}
    for name, half in zip(("past_key", "past_value"), rows, strict=True):
        half[new] = np.nan
        past = write_rows(half[:, : case.past].transpose(0, 2, 1, 3), case.cache_type)
        if "cache" in case.attributes:
            past = past.astype(STORAGE[case.cache_type])
        inputs[name] = None if case.past is None else np.ascontiguousarray(past)
    return inputs

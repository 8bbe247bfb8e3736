"""What a case of Attention or CrossAttention should give, in numpy."""

from typing import Any

import numpy as np

from onnxq.analysis.attention.form import INPUTS
from onnxq.diagnosis.attention.case import AttentionCase
from onnxq.diagnosis.attention.rows import read_rows, write_rows
from onnxq.diagnosis.elements import representable


def with_absent(inputs: dict[str, Any]) -> dict[str, Any]:
    """With None for each input of Attention that CrossAttention lacks."""
    return dict.fromkeys(INPUTS) | inputs


def outputs(case: AttentionCase, inputs: dict[str, Any]) -> list[np.ndarray]:
    inputs = with_absent(inputs)
    query, key, value = new_heads(case, inputs)
    presents = [
        present(case, inputs, write_rows(new, case.cache_type), inputs[past])
        for new, past in ((key, "past_key"), (value, "past_value"))
    ]
    keys, values = (as_read(case, inputs, read_rows(rows, case.cache_type)) for rows in presents)
    output = representable(by_token(weights(case, inputs, query, keys) @ values), case.dtype)
    return [output] if case.past is None else [output, *presents]


def new_heads(case: AttentionCase, inputs: dict[str, Any]) -> list[np.ndarray]:
    """Queries, keys and values as [batch, heads, tokens, head_size], after their norm and RoPE."""
    settings = case.settings
    heads, kv_heads, size = settings["heads"], settings["kv_heads"], settings["head_size"]
    if case.is_cross:
        query = inputs["query"].reshape(*case.shape, heads, size).transpose(0, 2, 1, 3)
        return [x.astype(np.float64) for x in (query, inputs["key"], inputs["value"])]
    parts = [inputs[name] for name in ("query", "key", "value") if inputs[name] is not None]
    packed = np.concatenate(parts, -1, dtype=np.float64)
    packed = packed.reshape(*case.shape, heads + 2 * kv_heads, size)
    query, key, value = np.split(packed, [heads, heads + kv_heads], axis=2)
    for x, gain in ((query, inputs["query_gain"]), (key, inputs["key_gain"])):
        if gain is not None:
            x *= gain / np.sqrt(np.mean(x**2, -1, keepdims=True) + settings["epsilon"])
        if inputs["cos"] is not None:
            _rotate(x, _turns(case, inputs)[:, :, None], settings["interleaved"])
    return [x.transpose(0, 2, 1, 3) for x in (query, key, value)]


def present(
    case: AttentionCase, inputs: dict[str, Any], new: np.ndarray, past: np.ndarray | None
) -> np.ndarray:
    """The past's slots in use, then the new ones, then zeros."""
    if case.is_cross:
        return new
    rows = np.zeros((*new.shape[:2], case.slots, new.shape[3]), new.dtype)
    for row, start in enumerate(case.starts(inputs["last"])):
        if past is not None:
            rows[row, :, :start] = past[row, :, :start]
        rows[row, :, start : start + case.shape[1]] = new[row]
    return rows


def as_read(case: AttentionCase, inputs: dict[str, Any], rows: np.ndarray) -> np.ndarray:
    """Rows for each query head, up to the total length, and zeros where no query looks."""
    seen = np.any(case.seen(inputs["last"], inputs["mask"])[:, None, ..., None], axis=2)
    group = case.attributes["heads"] // case.attributes["kv_heads"]
    return np.where(seen, rows, 0)[:, :, : case.total].repeat(group, axis=1)


def weights(
    case: AttentionCase, inputs: dict[str, Any], query: np.ndarray, keys: np.ndarray
) -> np.ndarray:
    """[batch, heads, tokens, total]"""
    scores = query @ keys.swapaxes(2, 3) * case.settings["scale"]
    if cap := case.settings["softcap"]:
        scores = cap * np.tanh(scores / cap)
    if inputs["bias"] is not None:
        scores += inputs["bias"]
    seen = case.seen(inputs["last"], inputs["mask"])[:, None, :, : case.total]
    scores = np.where(seen, scores, -np.inf)
    sinks = -np.inf if inputs["sinks"] is None else inputs["sinks"][:, None, None]
    largest = np.maximum(scores.max(-1, keepdims=True, initial=-1e300), sinks)
    powers = np.exp(scores - largest)
    return powers / np.maximum(powers.sum(-1, keepdims=True) + np.exp(sinks - largest), 1)


def by_token(x: np.ndarray) -> np.ndarray:
    batch, heads, tokens, size = x.shape
    return x.transpose(0, 2, 1, 3).reshape(batch, tokens, heads * size)


def _turns(case: AttentionCase, inputs: dict[str, Any]) -> np.ndarray:
    """Each token's rotations as complex numbers; NaN for a position out of range."""
    turns = inputs["cos"] + 1j * inputs["sin"]
    if turns.ndim == 3:
        return turns
    rows = case.new_slots(inputs["last"]) if inputs["positions"] is None else inputs["positions"]
    valid = (rows >= 0) & (rows < len(turns))
    return np.where(valid[..., None], turns.take(rows, axis=0, mode="clip"), np.nan)


def _rotate(x: np.ndarray, turns: np.ndarray, interleaved: int) -> None:
    part = x[..., : 2 * turns.shape[-1]]
    real, imaginary = (part[..., 0::2], part[..., 1::2]) if interleaved else np.split(part, 2, -1)
    turned = (real + 1j * imaginary) * turns
    real[...], imaginary[...] = turned.real, turned.imag

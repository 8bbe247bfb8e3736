"""How far Attention's outputs may be from those expected, each value by itself."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxq.diagnosis.attention import oracle
from onnxq.diagnosis.attention.case import AttentionCase
from onnxq.diagnosis.attention.rows import read_rows, row_scales, write_rows
from onnxq.diagnosis.elements import ROUNDOFF
from onnxq.diagnosis.tolerance import SMALLEST_FLOAT16, SUMMING_ERROR, Comparison

# Of a head's largest value: what its norm and RoPE may lose in float32.
_POSITIONING_ERROR = 1e-6
# Six standard deviations of a rounding error, in steps.
_STEPS = 6 / 12**0.5
_TILE = 64


def comparisons(
    case: AttentionCase,
    inputs: dict[str, Any],
    actual: Sequence[np.ndarray],
    expected: Sequence[np.ndarray],
    device: str,
    in_place: bool,
) -> list[Comparison]:
    """The cache comes first, since a fault in it spoils the output too."""
    inputs = oracle.with_absent(inputs)
    heads = oracle.new_heads(case, inputs)
    key_doubt = oracle.present(case, inputs, _key_doubt(case, inputs, heads[1]), None)
    found = []
    if case.past is not None:
        halves = zip(("key", "value"), actual[1:], expected[1:], (key_doubt, 0), strict=True)
        for name, got, rows, doubt in halves:
            if in_place:  # the slots after the new ones are left alone
                ends = case.starts(inputs["last"]) + case.shape[1]
                unused = np.arange(case.slots) >= ends[:, None]
                rows = np.where(unused[:, None, :, None], inputs[f"past_{name}"], rows)
            found += _compare_rows(f"present {name}s", got, rows, doubt, case.cache_type)
    allowed = _output_tolerance(case, inputs, heads, key_doubt, device)
    allowed += 2 * ROUNDOFF[case.dtype] * np.abs(expected[0]) + SMALLEST_FLOAT16
    return [*found, Comparison("values", actual[0], expected[0], allowed)]


def _compare_rows(
    what: str, got: np.ndarray, expected: np.ndarray, doubt: Any, kind: str
) -> list[Comparison]:
    values = Comparison(what, read_rows(got, kind), read_rows(expected, kind), doubt)
    if kind != "int8":
        return [values]
    doubtful = np.broadcast_to(doubt, values.got.shape).any(-1, keepdims=True)
    return [values, Comparison(f"bytes of {what}", np.where(doubtful, expected, got), expected)]


def _key_doubt(case: AttentionCase, inputs: dict[str, Any], key: np.ndarray) -> np.ndarray:
    """A key that is computed may fall on either side of a tie, when it is rounded to be stored."""
    if inputs["cos"] is None and inputs["key_gain"] is None:
        return np.zeros_like(key)
    nudge = np.copysign(_POSITIONING_ERROR * np.abs(key).max(-1, keepdims=True), key)
    outer, inner = (write_rows(x, case.cache_type) for x in (key + nudge, key - nudge))
    doubt = np.abs(read_rows(outer, case.cache_type) - read_rows(inner, case.cache_type))
    if case.cache_type == "int8":
        doubt = np.where(row_scales(outer) == row_scales(inner), doubt, row_scales(outer))
    return np.nan_to_num(doubt)


def _output_tolerance(
    case: AttentionCase,
    inputs: dict[str, Any],
    heads: list[np.ndarray],
    key_doubt: np.ndarray,
    device: str,
) -> np.ndarray:
    """Roundings are independent and add as squares, so one lost slot of thousands still shows."""

    def stored(new: np.ndarray, past: str) -> np.ndarray:
        rows = oracle.present(case, inputs, write_rows(new, case.cache_type), inputs[past])
        return oracle.as_read(case, inputs, read_rows(rows, case.cache_type))

    query, keys, values = heads[0], stored(heads[1], "past_key"), stored(heads[2], "past_value")
    weights = oracle.weights(case, inputs, query, keys)
    output = np.abs(weights @ values)
    relative = SUMMING_ERROR
    if device == "cuda":  # tensor cores round their operands
        relative += 4 * ROUNDOFF["bfloat16" if case.dtype == "bfloat16" else "float16"]
    scale = abs(case.settings["scale"])
    score_error = relative * (1 + scale * np.sqrt(query**2 @ keys.swapaxes(2, 3) ** 2))
    score_error += scale * np.abs(query) @ oracle.as_read(case, inputs, key_doubt).swapaxes(2, 3)
    if inputs["bias"] is not None:
        sizes = np.abs(inputs["bias"].astype(np.float64))
        # A huge bias swallows the score, on every back end alike.
        score_error += 4 * ROUNDOFF["float32"] * np.where(sizes < 1e30, sizes, 0)
    error = SUMMING_ERROR * (weights @ np.abs(values))
    may_round = case.cache_type != "float32" or case.attributes.get("compute") == "int16"
    if device == "cpu" and may_round and weights.size:
        score_error += scale * _integer_score_error(query, keys)
        error += _integer_value_error(weights, values)
    shifts = (weights * score_error) ** 2
    error += np.sqrt(shifts @ values**2) + np.sqrt(shifts.sum(-1, keepdims=True)) * output
    return oracle.by_token(error)


def _integer_score_error(query: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Where the CPU may multiply 16-bit integers, with the steps of docs/cpu.md."""
    sizes = np.abs(query)
    query_step = np.maximum(sizes.max(-1) / 32767, sizes.sum(-1) / 262000)[..., None]
    key_step = np.abs(keys).max(-1)[:, :, None] / 8191
    query_length, key_length = (np.linalg.norm(x, axis=-1, keepdims=True) for x in (query, keys))
    return _STEPS * np.hypot(query_length * key_step, query_step * key_length.swapaxes(2, 3))


def _integer_value_error(weights: np.ndarray, values: np.ndarray) -> np.ndarray:
    value_steps = np.abs(values).max(-1, keepdims=True) / 4095
    codes = values / np.where(value_steps > 0, value_steps, 1)
    # A weight takes in its value's step. Its own step then comes from its tile, which lies within a
    # tile's length on either side.
    scaled = weights * value_steps.swapaxes(2, 3)
    slots = np.arange(weights.shape[-1])
    peaks = np.maximum.reduceat(scaled, slots[::_TILE], axis=-1)
    nearby = [peaks.take(slots // _TILE + side, -1, mode="clip") for side in (-1, 0, 1)]
    weight_steps = np.max(nearby, axis=0) / 8192 * (weights > 0)
    return _STEPS * np.sqrt(weight_steps**2 @ codes**2 + (scaled**2).sum(-1, keepdims=True))

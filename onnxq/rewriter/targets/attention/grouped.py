"""Attention as ONNX Runtime's GroupQueryAttention."""

from typing import Any

import numpy as np

from onnxq.analysis.attention.form import AttentionForm
from onnxq.graph import Tensor
from onnxq.graph.edit import Builder
from onnxq.graph.ops import MICROSOFT
from onnxq.rewriter.targets.attention.new_tokens import normed, size_of, unpacked

HEAD_STEP = 8  # a head's size must be a multiple of this


def grouped_attention(
    b: Builder, inputs: dict[str, Any], form: AttentionForm, dtype: np.dtype
) -> list[Tensor]:
    """For a causal form with `last` and `total`, whose RoPE, if any, goes by the slot."""
    tokens = [inputs.get(name) for name in ("query", "key", "value")]
    if form.epsilon is not None:
        query, key, value = unpacked(b, inputs, form)
        query = normed(b, query, inputs["query_gain"], form.heads, form, dtype)
        tokens = [query, normed(b, key, inputs["key_gain"], form.kv_heads, form, dtype), value]
    optional = {
        "local_window_size": form.window,
        "softcap": form.softcap,
        "do_rotary": int(form.rotary_size > 0),
        "rotary_interleaved": int(form.interleaved),
    }
    rest = ("past_key", "past_value", "last", "total", "cos", "sin", "positions", "bias")
    sinks = inputs.get("sinks") and b.cast(inputs["sinks"], np.float32, dtype)
    node = b.node(
        "GroupQueryAttention",
        [*tokens, *map(inputs.get, rest), sinks],
        3,
        MICROSOFT,
        num_heads=form.heads,
        kv_num_heads=form.kv_heads,
        scale=form.scale,
        **{name: value for name, value in optional.items() if value},
    )
    return list(node.outputs)


def slots_in_use(b: Builder, inputs: dict[str, Any], form: AttentionForm) -> dict[str, Tensor]:
    """`last` and `total`. A row has as many slots in use as its mask has ones, from the left."""
    mask, past = inputs.get("mask"), inputs.get("past_key")
    if mask:
        total = size_of(b, mask, 1)
        ones = b.cast(b.cast(mask, mask.dtype, bool), bool, np.int64)
        counts = _checked_counts(b, ones, total, inputs, form)
    else:
        total = size_of(b, inputs["query"], 1)
        total = b.op("Add", total, size_of(b, past, 2)) if past else total
        counts = b.op("Expand", total, b.slice(b.op("Shape", inputs["query"]), 0, 0, 1))
    return {
        "last": b.cast(b.op("Sub", counts, 1), np.int64, np.int32),
        "total": b.cast(total, np.int64, np.int32),
    }


def _checked_counts(
    b: Builder, ones: Tensor, total: Tensor, inputs: dict[str, Any], form: AttentionForm
) -> Tensor:
    """Each row's count of ones. The run fails on a mask that this count would misrepresent.

    A prompt's ones must come first. After it the op packs its cache, so padding may lie in the past
    of a later step, unless a window counts those slots. The new tokens must then all be real.
    """
    counts = b.reduce_last("ReduceSum", ones)
    slot = b.op("Range", 0, total, 1)
    must_be_real = b.op("Less", slot, counts)
    if inputs.get("past_key"):
        start = b.op("Sub", total, size_of(b, inputs["query"], 1))
        is_new = b.op("Not", b.op("Less", slot, start))
        in_step = b.op("Or", is_new, b.op("Less", slot, total if form.window else 1))
        is_step = b.op("Greater", start, 0)
        in_prompt = b.op("And", b.op("Not", is_step), must_be_real)
        must_be_real = b.op("Or", in_prompt, b.op("And", is_step, in_step))
    misplaced = b.op("Mul", b.cast(must_be_real, bool, np.int64), b.op("Sub", 1, ones))
    faults = b.reduce_last("ReduceSum", b.op("Reshape", misplaced, [-1]))
    # Reshape takes no length under -1, on any provider, and its error has the node's name.
    check = b.node("Reshape", [counts, b.op("Sub", [-1], faults)])
    check.name = b.model.fresh_name(
        "GroupQueryAttention needs a mask that pads a prompt on the right"
    )
    return check.outputs[0]

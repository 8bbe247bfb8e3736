"""Attention as ONNX Runtime's GroupQueryAttention."""

from typing import Any

import numpy as np

from onnxq.analysis.attention.form import AttentionForm
from onnxq.graph import Tensor
from onnxq.graph.edit import Builder
from onnxq.graph.ops import MICROSOFT
from onnxq.rewriter.targets.attention.new_tokens import normed, size_of, unpacked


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
    node = b.node(
        "GroupQueryAttention",
        [*tokens, *map(inputs.get, rest)],
        3,
        MICROSOFT,
        num_heads=form.heads,
        kv_num_heads=form.kv_heads,
        scale=form.scale,
        **{name: value for name, value in optional.items() if value},
    )
    return list(node.outputs)


def slots_in_use(b: Builder, inputs: dict[str, Any]) -> dict[str, Tensor]:
    """`last` and `total`. A row has as many slots in use as its mask has ones, from the left."""
    mask, past = inputs.get("mask"), inputs.get("past_key")
    if mask:
        total = size_of(b, mask, 1)
        ones = b.cast(b.cast(mask, mask.dtype, bool), bool, np.int64)
        counts = b.op("Reshape", b.reduce_last("ReduceSum", ones), [-1])
    else:
        total = size_of(b, inputs["query"], 1)
        total = b.op("Add", total, size_of(b, past, 2)) if past else total
        counts = b.op("Expand", total, b.slice(b.op("Shape", inputs["query"]), 0, 0, 1))
    return {
        "last": b.cast(b.op("Sub", counts, 1), np.int64, np.int32),
        "total": b.cast(total, np.int64, np.int32),
    }

"""Attention with standard ops, in float32.

Without `last`, the past must hold just the slots in use. A slot that the mask hides must be finite,
as in the graph that the node came from.
"""

import math
from functools import partial, reduce
from typing import Any

import numpy as np
from onnx import TensorProto

from onnxq.analysis.attention.form import AttentionForm
from onnxq.graph import Tensor
from onnxq.graph.edit import Builder
from onnxq.graph.ops import MICROSOFT
from onnxq.rewriter.targets.attention.cache_rows import from_cache, to_cache
from onnxq.rewriter.targets.attention.new_tokens import normed, size_of, unpacked

Inputs = dict[str, Any]

_FLOAT = np.dtype(np.float32)
_SWAP_HEADS_AND_TOKENS = [0, 2, 1, 3]


class _Slots:
    """Where the new tokens go. `last` and `start` are scalars, or [batch, 1, 1, 1].

    Sizes are read from the inputs that layers share, where there are any. The runtime then works
    out what follows from them once for all layers.
    """

    def __init__(self, b: Builder, inputs: Inputs, form: AttentionForm) -> None:
        self.tokens = size_of(b, inputs["cos" if form.per_token else "query"], 1)
        self.past = size_of(b, inputs["past_key"], 2) if inputs["past_key"] else b.constant(_int(0))
        self.last: Tensor | None = None
        mask = inputs["mask"]
        self.total: Tensor = size_of(b, mask, 1) if mask else b.op("Add", self.past, self.tokens)
        self.start: Tensor = b.op("Sub", self.total, self.tokens)
        if inputs["last"]:
            self.total = b.cast(b.op("Reshape", inputs["total"], _int([])), np.int32, np.int64)
            self.last = b.cast(b.op("Reshape", inputs["last"], [-1, 1, 1, 1]), np.int32, np.int64)
            self.start = _larger(b, b.op("Sub", b.op("Add", self.last, 1), self.tokens), _int(0))
        # Each token's slot, as a column.
        self.own = b.op("Add", self.start, b.op("Reshape", _count(b, self.tokens), [-1, 1]))


def _int(value: int | list[int]) -> np.ndarray:
    return np.array(value, np.int64)


def _count(b: Builder, end: Tensor) -> Tensor:
    return b.op("Range", 0, end, 1)


def _larger(b: Builder, x: Tensor, y: Tensor | np.ndarray) -> Tensor:
    """Max takes no integers before opset 12."""
    return b.op("Where", b.op("Greater", x, y), x, y)


def spelled_out(b: Builder, inputs: Inputs, form: AttentionForm, dtype: np.dtype) -> list[Tensor]:
    slots = _Slots(b, inputs, form)
    query, key, value = _new_heads(b, inputs, form, dtype, slots)
    presents = []
    if inputs["past_key"]:
        pasts = inputs["past_key"], inputs["past_value"]
        presents = _append(
            b, pasts, [to_cache(b, x, form, dtype) for x in (key, value)], form, dtype, slots
        )
        key, value = (from_cache(b, _in_use(b, x, slots), form, dtype) for x in presents)

    # The heads of a group are rows of one MatMul, so that no key or value is repeated.
    query = b.op("Reshape", b.op("Mul", query, form.scale), [0, form.kv_heads, -1, 0])
    scores = b.op("MatMul", query, b.op("Transpose", key, perm=[0, 1, 3, 2]))
    # A mask of the wrong width fails here, where it might broadcast later.
    scores = b.op("Reshape", scores, _shape(b, [0, form.heads], slots.tokens, slots.total))
    if form.softcap:
        scores = b.op("Mul", b.op("Tanh", b.op("Div", scores, form.softcap)), form.softcap)
    offsets = _offsets(b, inputs, form, dtype, slots)
    weights = b.op("Softmax", b.op("Add", scores, offsets) if offsets else scores, axis=3)
    mixed = b.op("MatMul", b.op("Reshape", weights, [0, form.kv_heads, -1, 0]), value)
    mixed = b.op("Reshape", mixed, [0, form.heads, -1, 0])
    if offsets and any(inputs[name] for name in ("mask", "bias", "last")):
        is_seen = b.cast(b.op("Greater", offsets, -math.inf), bool, _FLOAT)
        sees_any = b.op("Greater", b.reduce_last("ReduceMax", is_seen), 0.0)
        mixed = b.op("Where", sees_any, mixed, 0.0)
    mixed = b.op("Transpose", mixed, perm=_SWAP_HEADS_AND_TOKENS)
    output = b.op("Reshape", mixed, [0, 0, form.heads * form.head_size])
    return [b.cast(output, _FLOAT, dtype), *presents]


def _new_heads(
    b: Builder, inputs: Inputs, form: AttentionForm, dtype: np.dtype, slots: _Slots
) -> list[Tensor]:
    """The query, key and value as [batch, heads, tokens, size], normed and rotated."""
    query, key, value = (b.cast(x, dtype, _FLOAT) for x in unpacked(b, inputs, form))
    query = normed(b, query, inputs["query_gain"], form.heads, form, _FLOAT)
    key = normed(b, key, inputs["key_gain"], form.kv_heads, form, _FLOAT)
    if inputs["cos"]:
        angles = _angles(b, inputs, form, dtype, slots)
        query, key = (
            b.op(
                "RotaryEmbedding",
                x,
                *angles,
                domain=MICROSOFT,
                num_heads=heads,
                rotary_embedding_dim=form.rotary_size,
                interleaved=int(form.interleaved),
            )
            for x, heads in ((query, form.heads), (key, form.kv_heads))
        )
    split = (
        b.op("Reshape", x, [0, 0, heads, form.head_size])
        for x, heads in ((query, form.heads), (key, form.kv_heads), (value, form.kv_heads))
    )
    return [b.op("Transpose", x, perm=_SWAP_HEADS_AND_TOKENS) for x in split]


def _angles(
    b: Builder, inputs: Inputs, form: AttentionForm, dtype: np.dtype, slots: _Slots
) -> list[Tensor]:
    """Rows, cos and sin for RotaryEmbedding. The tables have one row for each new token."""
    tables = [inputs["cos"], inputs["sin"]]
    if not form.per_token:
        positions = inputs["positions"] or b.op("Reshape", slots.own, _shape(b, [-1], slots.tokens))
        tables = [b.op("Gather", table, positions) for table in tables]
    given = b.slice(b.op("Shape", tables[0]), 0, 0, 2)
    tables = [b.op("Reshape", table, [-1, form.rotary_size // 2]) for table in tables]
    rows = b.op("Reshape", _count(b, size_of(b, tables[0], 0)), given)
    rows = b.op("Expand", rows, b.slice(b.op("Shape", inputs["query"]), 0, 0, 2))
    return [rows, *(b.cast(table, dtype, _FLOAT) for table in tables)]


def _shape(b: Builder, leading: list[int], *sizes: Tensor) -> Tensor:
    return b.op("Concat", leading, *(b.op("Reshape", size, [1]) for size in sizes), axis=0)


def _append(
    b: Builder,
    pasts: tuple[Tensor, Tensor],
    news: list[Tensor],
    form: AttentionForm,
    dtype: np.dtype,
    slots: _Slots,
) -> list[Tensor]:
    if slots.last is None:
        return [b.op("Concat", past, new, axis=2) for past, new in zip(pasts, news, strict=True)]
    # Each slot of the present is a row of the past, a new token's row, or a last row of zeros.
    head_count = b.op("Mul", size_of(b, pasts[0], 0), form.kv_heads)
    head = b.op("Reshape", _count(b, head_count), [-1, form.kv_heads, 1])
    slot = _count(b, _larger(b, slots.past, slots.total))
    token = b.op("Sub", slot, b.op("Reshape", slots.start, [-1, 1, 1]))
    old_row = b.op("Add", b.op("Mul", head, slots.past), slot)
    new_row = b.op("Add", b.op("Mul", head, slots.tokens), token)
    new_row = b.op("Add", new_row, b.op("Mul", head_count, slots.past))
    row = b.op("Where", b.op("Less", token, slots.tokens), new_row, -1)
    row = b.op("Where", b.op("Less", token, 0), old_row, row)
    zeros = np.zeros((1, form.cache_width), form.cache_type(dtype))
    presents: list[Tensor] = []
    for parts in zip(pasts, news, strict=True):
        rows = [b.op("Reshape", part, [-1, form.cache_width]) for part in parts]
        presents.append(b.op("Gather", b.op("Concat", *rows, zeros, axis=0), row))
    return presents


def _in_use(b: Builder, present: Tensor, slots: _Slots) -> Tensor:
    if slots.last is None:
        return present
    return b.op("Slice", present, [0], b.op("Reshape", slots.total, [1]), [2])


def _offsets(
    b: Builder, inputs: Inputs, form: AttentionForm, dtype: np.dtype, slots: _Slots
) -> Tensor | None:
    """What is added to the scores: the bias, and -inf where a query does not see a slot."""
    slot = _count(b, slots.total)
    hidden = []
    if form.causal:
        hidden.append(b.op("Greater", slot, slots.own))
    if form.window:
        hidden.append(b.op("Less", slot, b.op("Sub", slots.own, form.window - 1)))
    if slots.last:
        hidden.append(b.op("Greater", slot, slots.last))
    if inputs["mask"]:
        mask = b.op("Reshape", inputs["mask"], [0, 1, 1, -1])
        hidden.append(b.op("Not", b.op("Cast", mask, to=TensorProto.BOOL)))
    bias = inputs["bias"] and b.cast(inputs["bias"], dtype, _FLOAT)
    if not hidden:
        return bias
    return b.op("Where", reduce(partial(b.op, "Or"), hidden), -math.inf, bias or 0.0)

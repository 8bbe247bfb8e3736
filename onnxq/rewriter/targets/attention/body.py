"""Attention and CrossAttention with standard ops, in float32.

Without `last`, the past must hold just the slots in use; in_place.py is for one with room. A slot
that the mask hides must be finite, as in the graph that the node came from. An input may have no
rows or no tokens, so no Reshape has a -1 beside a length that can be 0.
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


class Slots:
    """Where the new tokens go. `last` and `start` are scalars, or [batch, 1, 1, 1].

    Sizes are read from the inputs that layers share, where there are any. The runtime then works
    out what follows from them once for all layers.
    """

    def __init__(self, b: Builder, inputs: Inputs, form: AttentionForm) -> None:
        self.batch = size_of(b, inputs["mask"] or inputs["query"], 0)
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
    slots = Slots(b, inputs, form)
    new = new_tokens(b, inputs, form, dtype, slots)
    offsets = score_offsets(b, inputs, dtype, hidden_slots(b, form, slots))
    return append_and_attend(b, inputs, form, dtype, slots, new, offsets)


def append_and_attend(
    b: Builder,
    inputs: Inputs,
    form: AttentionForm,
    dtype: np.dtype,
    slots: Slots,
    new: list[Tensor],
    offsets: Tensor | None,
) -> list[Tensor]:
    """The op's outputs, from the results of `new_tokens` and `score_offsets`."""
    counts = (form.heads, form.kv_heads, form.kv_heads)
    query, key, value = (_by_head(b, x, heads, form) for x, heads in zip(new, counts, strict=True))
    presents = []
    if inputs["past_key"]:
        pasts = inputs["past_key"], inputs["past_value"]
        presents = _append(
            b, pasts, [to_cache(b, x, form, dtype) for x in (key, value)], form, dtype, slots
        )
        key, value = (from_cache(b, _in_use(b, x, slots), form, dtype) for x in presents)
    sizes = slots.batch, slots.tokens
    return [_attend(b, inputs, form, dtype, (query, key, value), sizes, offsets), *presents]


def cross_spelled_out(
    b: Builder, inputs: Inputs, form: AttentionForm, dtype: np.dtype
) -> list[Tensor]:
    query, key, value = (b.cast(inputs[name], dtype, _FLOAT) for name in ("query", "key", "value"))
    heads = _by_head(b, query, form.heads, form), key, value
    sizes = size_of(b, query, 0), size_of(b, query, 1)
    return [_attend(b, inputs, form, dtype, heads, sizes, score_offsets(b, inputs, dtype, []))]


def _attend(
    b: Builder,
    inputs: Inputs,
    form: AttentionForm,
    dtype: np.dtype,
    heads: tuple[Tensor, Tensor, Tensor],
    sizes: tuple[Tensor, Tensor],
    offsets: Tensor | None,
) -> Tensor:
    """The op's output, from the query, key and value as [batch, heads, tokens or slots, size].

    `sizes` are the query's batch and tokens.
    """
    query, key, value = heads
    batch, tokens = sizes
    group = form.heads // form.kv_heads

    def regrouped(x: Tensor, count: int, rows: Tensor) -> Tensor:
        return b.op("Reshape", x, _shape(b, batch, [count], rows, [0])) if group > 1 else x

    # The heads of a group are rows of one MatMul, so that no key or value is repeated.
    group_rows = b.op("Mul", tokens, group)
    query = b.op("Mul", regrouped(query, form.kv_heads, group_rows), form.scale)
    scores = b.op("MatMul", query, b.op("Transpose", key, perm=[0, 1, 3, 2]))
    if inputs["mask"]:  # one of the wrong width fails here, where it might broadcast later
        width = size_of(b, inputs["mask"], 1)
        scores = b.op("Reshape", scores, _shape(b, [0, form.heads], tokens, width))
    else:
        scores = regrouped(scores, form.heads, tokens)
    if form.softcap:
        scores = b.op("Mul", b.op("Tanh", b.op("Div", scores, form.softcap)), form.softcap)
    weights = _softmax(b, b.op("Add", scores, offsets) if offsets else scores, inputs.get("sinks"))
    mixed = b.op("MatMul", regrouped(weights, form.kv_heads, group_rows), value)
    mixed = regrouped(mixed, form.heads, tokens)
    if offsets and any(inputs.get(name) for name in ("mask", "bias", "last")):
        mixed = b.op("Where", sees_any(b, offsets), mixed, 0.0)
    mixed = b.op("Transpose", mixed, perm=_SWAP_HEADS_AND_TOKENS)
    return b.cast(b.op("Reshape", mixed, [0, 0, form.heads * form.head_size]), _FLOAT, dtype)


def sees_any(b: Builder, offsets: Tensor) -> Tensor:
    """Whether each query sees a slot, in the shape of the offsets with a last axis of 1."""
    is_seen = b.cast(b.op("Greater", offsets, -math.inf), bool, _FLOAT)
    return b.op("Greater", b.reduce_last("ReduceMax", is_seen), 0.0)


def _softmax(b: Builder, scores: Tensor, sinks: Tensor | None) -> Tensor:
    if sinks is None:
        return b.op("Softmax", scores, axis=3)
    rows = b.op("Concat", b.slice(b.op("Shape", scores), 0, 0, 3), [1], axis=0)
    column = b.op("Expand", b.op("Reshape", sinks, [-1, 1, 1]), rows)
    return b.slice(b.op("Softmax", b.op("Concat", scores, column, axis=3), axis=3), 3, 0, -1)


def _by_head(b: Builder, x: Tensor, heads: int, form: AttentionForm) -> Tensor:
    split = b.op("Reshape", x, [0, 0, heads, form.head_size])
    return b.op("Transpose", split, perm=_SWAP_HEADS_AND_TOKENS)


def new_tokens(
    b: Builder, inputs: Inputs, form: AttentionForm, dtype: np.dtype, slots: Slots
) -> list[Tensor]:
    """The query, key and value as float32 [batch, tokens, heads × size], normed and rotated."""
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
    return [query, key, value]


def _angles(
    b: Builder, inputs: Inputs, form: AttentionForm, dtype: np.dtype, slots: Slots
) -> list[Tensor]:
    """Rows, cos and sin for RotaryEmbedding. Each new token has a row of the tables."""
    tables = [inputs["cos"], inputs["sin"]]
    if not form.per_token:
        own = b.op("Add", b.op("Reshape", slots.start, [-1, 1]), _count(b, slots.tokens))
        tables = [b.op("Gather", table, inputs["positions"] or own) for table in tables]
    first_rows = b.op("Mul", _count(b, size_of(b, tables[0], 0)), slots.tokens)
    rows = b.op("Add", b.op("Reshape", first_rows, [-1, 1]), _count(b, slots.tokens))
    rows = b.op("Expand", rows, _shape(b, slots.batch, slots.tokens))
    tables = [b.op("Reshape", table, [-1, form.rotary_size // 2]) for table in tables]
    # The op refuses tables with fewer rows than tokens, which those of an empty batch have.
    spare = b.op("ConstantOfShape", _shape(b, slots.tokens, [form.rotary_size // 2]))
    return [rows, *(b.op("Concat", b.cast(t, dtype, _FLOAT), spare, axis=0) for t in tables)]


def _shape(b: Builder, *parts: list[int] | Tensor) -> Tensor:
    """From lists of fixed lengths and scalars that the graph computes.

    Give a Reshape two such scalars: ONNX Runtime's optimizer would replace a lone one with -1.
    """
    lists = (part if isinstance(part, list) else b.op("Reshape", part, [1]) for part in parts)
    return b.op("Concat", *lists, axis=0)


def _append(
    b: Builder,
    pasts: tuple[Tensor, Tensor],
    news: list[Tensor],
    form: AttentionForm,
    dtype: np.dtype,
    slots: Slots,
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


def _in_use(b: Builder, present: Tensor, slots: Slots) -> Tensor:
    if slots.last is None:
        return present
    return b.op("Slice", present, [0], b.op("Reshape", slots.total, [1]), [2])


def hidden_slots(b: Builder, form: AttentionForm, slots: Slots) -> list[Tensor]:
    """Conditions under which a query does not see a slot, whatever the mask is."""
    slot = _count(b, slots.total)
    hidden = []
    if form.causal:
        hidden.append(b.op("Greater", slot, slots.own))
    if form.window:
        hidden.append(b.op("Less", slot, b.op("Sub", slots.own, form.window - 1)))
    if slots.last:
        hidden.append(b.op("Greater", slot, slots.last))
    return hidden


def score_offsets(
    b: Builder, inputs: Inputs, dtype: np.dtype, hidden: list[Tensor]
) -> Tensor | None:
    """What is added to the scores: the bias, and -inf where a query does not see a slot."""
    if inputs["mask"]:
        columns = b.op("Reshape", inputs["mask"], [0, 0, 1, 1])
        mask = b.op("Transpose", columns, perm=[0, 2, 3, 1])
        hidden = [*hidden, b.op("Not", b.op("Cast", mask, to=TensorProto.BOOL))]
    bias = inputs["bias"] and b.cast(inputs["bias"], dtype, _FLOAT)
    if not hidden:
        return bias
    return b.op("Where", reduce(partial(b.op, "Or"), hidden), -math.inf, bias or 0.0)

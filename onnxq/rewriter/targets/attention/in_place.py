"""A decoder's attention body that appends to the KV cache in place, if the caller leaves room.

onnxruntime-genai can bind a past and its present to one buffer, which saves a copy of the whole
cache at each step. Only GroupQueryAttention can write there. For a past without room it is slower
than standard ops, and some providers lack it in float32, so the body chooses on each run.
"""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from onnxq.analysis.attention.form import PASTS, AttentionForm
from onnxq.graph import Tensor
from onnxq.graph.edit import Builder
from onnxq.rewriter.targets.attention import body
from onnxq.rewriter.targets.attention.grouped import HEAD_STEP, grouped_attention
from onnxq.rewriter.targets.attention.multi_head import HIDDEN
from onnxq.rewriter.targets.functions import either

_FLOAT = np.dtype(np.float32)


def can_append_in_place(given: Collection[str], form: AttentionForm, dtype: np.dtype) -> bool:
    """`given` names the inputs. Only a mask tells how much of a roomy past is in use."""
    has_inputs = {"past_key", "mask"}.issubset(given)
    has_others = not {"bias", "last", "sinks"}.isdisjoint(given)
    is_plain = form.causal and form.scale != 0 and not (form.softcap or form.cache)
    fits = dtype == _FLOAT and form.head_size % HEAD_STEP == 0
    return has_inputs and not has_others and is_plain and fits


def in_place_or_copied(b: Builder, inputs: body.Inputs, form: AttentionForm) -> list[Tensor]:
    slots = body.Slots(b, inputs, form)
    new = body.new_tokens(b, inputs, form, _FLOAT, slots)
    offsets = body.score_offsets(b, inputs, _FLOAT, body.hidden_slots(b, form, slots))
    assert offsets is not None
    pasts = {name: inputs[name] for name in PASTS}

    def in_place() -> list[Tensor]:
        # Every row counts as full, and the bias hides its padding, wherever that lies.
        last = b.op("Expand", b.op("Sub", slots.total, 1), b.op("Reshape", slots.batch, [1]))
        operands = dict(zip(("query", "key", "value"), new, strict=True)) | pasts
        operands["last"] = b.cast(last, np.int64, np.int32)
        operands["total"] = b.cast(slots.total, np.int64, np.int32)
        operands["bias"] = b.op("Max", offsets, HIDDEN)
        bare = replace(form, epsilon=None, rotary_size=0, interleaved=False, window=0)
        mixed, *presents = grouped_attention(b, operands, bare, _FLOAT)
        is_real = b.op("Transpose", body.sees_any(b, offsets), perm=[0, 2, 1, 3])
        is_real = b.cast(b.op("Reshape", is_real, [0, 0, 1]), bool, _FLOAT)
        return [b.op("Mul", mixed, is_real), *presents]

    def copied() -> list[Tensor]:
        return body.append_and_attend(b, inputs, form, _FLOAT, slots, new, offsets)

    has_room = b.op("Greater", slots.past, slots.start)
    return either(b, has_room, in_place, copied, [*new, *pasts.values()])

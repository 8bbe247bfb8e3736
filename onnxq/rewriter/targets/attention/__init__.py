"""The nodes that stand for a planned attention: ours with its body, or GroupQueryAttention."""

from functools import partial
from typing import Any

import numpy as np

from onnxq.analysis.attention.form import CROSS_INPUTS, INPUTS, AttentionForm
from onnxq.graph import Tensor
from onnxq.graph.edit import Builder
from onnxq.rewriter.targets.attention.body import cross_spelled_out, spelled_out
from onnxq.rewriter.targets.attention.grouped import grouped_attention, slots_in_use
from onnxq.rewriter.targets.attention.in_place import can_append_in_place, in_place_or_copied
from onnxq.rewriter.targets.attention.multi_head import multi_head_body, suits_multi_head
from onnxq.rewriter.targets.functions import Inputs, call

__all__ = ["AttentionForm", "attention", "cross_attention", "grouped_attention", "slots_in_use"]


def attention(b: Builder, given: Inputs, form: AttentionForm, dtype: np.dtype) -> list[Tensor]:
    """Add an ai.onnxq Attention. Returns its output, and the two presents if it has a past."""

    def body(inner: Builder, formal: dict[str, Any]) -> list[Tensor]:
        present = {name for name, tensor in formal.items() if tensor}
        if suits_multi_head(present, form, dtype):
            return multi_head_body(inner, formal, form)
        if can_append_in_place(present, form, dtype):
            return in_place_or_copied(inner, formal, form)
        # What came from GroupQueryAttention goes back to it, which appends to a cache in place.
        spell = grouped_attention if formal["last"] and not form.cache else spelled_out
        return spell(inner, formal, form, dtype)

    inputs = {name: given.get(name) for name in INPUTS}
    types = [dtype, *[form.cache_type(dtype)] * (2 if inputs["past_key"] else 0)]
    return call(b, "Attention", inputs, form.attributes(), types, body, variant=form)


def cross_attention(
    b: Builder, given: Inputs, form: AttentionForm, dtype: np.dtype
) -> list[Tensor]:
    """Add an ai.onnxq CrossAttention. Returns its one output."""
    inputs = {name: given.get(name) for name in CROSS_INPUTS}
    body = partial(cross_spelled_out, form=form, dtype=dtype)
    return call(b, "CrossAttention", inputs, form.attributes(), [dtype], body)

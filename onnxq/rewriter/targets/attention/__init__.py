"""The nodes that stand for a planned attention: ours with its body, or GroupQueryAttention."""

from typing import Any

import numpy as np

from onnxq.analysis.attention.form import INPUTS, AttentionForm
from onnxq.graph import Tensor
from onnxq.graph.edit import Builder
from onnxq.rewriter.targets.attention.body import spelled_out
from onnxq.rewriter.targets.attention.grouped import grouped_attention, slots_in_use
from onnxq.rewriter.targets.functions import Inputs, call

__all__ = ["AttentionForm", "attention", "grouped_attention", "slots_in_use"]


def attention(b: Builder, given: Inputs, form: AttentionForm, dtype: np.dtype) -> list[Tensor]:
    """Add an ai.onnxq Attention. Returns its output, and the two presents if it has a past."""

    def body(inner: Builder, formal: dict[str, Any]) -> list[Tensor]:
        # What came from GroupQueryAttention goes back to it, which appends to a cache in place.
        spell = grouped_attention if formal["last"] and not form.cache else spelled_out
        return spell(inner, formal, form, dtype)

    inputs = {name: given.get(name) for name in INPUTS}
    types = [dtype, *[form.cache_type(dtype)] * (2 if inputs["past_key"] else 0)]
    return call(b, "Attention", inputs, form.attributes(), types, body, variant=form)

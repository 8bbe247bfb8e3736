"""What both bodies do to the new tokens, each of which is [batch, tokens, heads × size]."""

from typing import Any

import numpy as np

from onnxq.analysis.attention.form import AttentionForm
from onnxq.graph import Tensor
from onnxq.graph.edit import Builder
from onnxq.rewriter.targets.prologue import Prologue, apply_prologue


def size_of(b: Builder, x: Tensor, axis: int) -> Tensor:
    return b.op("Gather", b.op("Shape", x), axis)


def unpacked(b: Builder, inputs: dict[str, Any], form: AttentionForm) -> list[Tensor]:
    """The query, key and value."""
    if inputs.get("key"):
        return [inputs["query"], inputs["key"], inputs["value"]]
    ends = np.cumsum([0, form.heads, form.kv_heads, form.kv_heads]) * form.head_size
    return [b.slice(inputs["query"], -1, int(ends[i]), int(ends[i + 1])) for i in range(3)]


def normed(
    b: Builder, x: Tensor, gain: Tensor | None, heads: int, form: AttentionForm, dtype: np.dtype
) -> Tensor:
    """With the RMS norm of each head, if there is a gain."""
    if gain is None:
        return x
    assert form.epsilon is not None
    x = b.op("Reshape", x, [0, 0, heads, form.head_size])
    x = apply_prologue(b, x, dtype, Prologue("rms", form.epsilon, gain))
    return b.op("Reshape", x, [0, 0, heads * form.head_size])

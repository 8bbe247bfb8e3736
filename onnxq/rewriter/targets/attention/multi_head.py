"""An encoder's attention as ONNX Runtime's MultiHeadAttention."""

from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from onnx import TensorProto

from onnxq.analysis.attention.form import AttentionForm
from onnxq.graph import Tensor
from onnxq.graph.edit import Builder
from onnxq.graph.ops import MICROSOFT
from onnxq.rewriter.targets.attention.new_tokens import unpacked

_INPUTS = {"query", "key", "value", "mask"}
HIDDEN = -1e30  # a score's offset; finite, so that a row of padding alone gives no NaN


def suits_multi_head(given: Collection[str], form: AttentionForm, dtype: np.dtype) -> bool:
    """Whether every token sees every other, but for padding. `given` names the inputs."""
    is_plain = not (form.causal or form.softcap) and form.heads == form.kv_heads
    has_scale = form.scale != 0  # the op reads 0 as the usual one
    return is_plain and has_scale and dtype == np.float32 and _INPUTS.issuperset(given)


def multi_head_attention(b: Builder, inputs: dict[str, Any], form: AttentionForm) -> Tensor:
    """In float32. A row of padding alone gets the average of its values."""
    mask = inputs.get("mask")
    return b.op(
        "MultiHeadAttention",
        *unpacked(b, inputs, form),
        None,
        mask and _is_real(b, mask, np.int32),
        domain=MICROSOFT,
        num_heads=form.heads,
        scale=form.scale,
        mask_filter_value=HIDDEN,
    )


def multi_head_body(b: Builder, inputs: dict[str, Any], form: AttentionForm) -> list[Tensor]:
    """The same for our own op, which gives zeros for a row of padding alone."""
    mixed = multi_head_attention(b, inputs, form)
    if not inputs["mask"]:
        return [mixed]
    sees_any = b.reduce_last("ReduceMax", _is_real(b, inputs["mask"], np.float32))
    return [b.op("Mul", mixed, b.op("Reshape", sees_any, [-1, 1, 1]))]


def _is_real(b: Builder, mask: Tensor, dtype: DTypeLike) -> Tensor:
    return b.cast(b.op("Cast", mask, to=TensorProto.BOOL), bool, dtype)

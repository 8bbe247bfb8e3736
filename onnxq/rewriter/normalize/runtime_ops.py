"""Open the nodes that ONNX Runtime's BERT optimizer writes, before anything is planned.

- `Attention` becomes a linear, its bias and `MultiHeadAttention`.
- `EmbedLayerNormalization` becomes lookups and a norm.
- A skip norm gives its bias back to the linear before it.

Their weights then reach our kernels like any others. A node that does more than this, such as an
`Attention` with a past, stays as it is.
"""

from collections.abc import Sequence

import numpy as np

from onnxq.graph import Model, Node, Tensor, infer_types, to_proto
from onnxq.graph.edit import Builder, take_over
from onnxq.graph.ir import producer
from onnxq.graph.ops import MICROSOFT
from onnxq.rewriter.settings import Settings
from onnxq.rewriter.targets.prologue import Prologue, apply_prologue

_OPSET = 11  # for Range
_EMBEDDING, _SKIP_NORM = "EmbedLayerNormalization", "SkipLayerNormalization"
_SKIP_BIAS = 4
_PASSED_ON = {"num_heads", "scale", "mask_filter_value", "unidirectional"}


def open_runtime_ops(source: Model, settings: Settings) -> Model:
    """A new model that computes the same, or this one if there is nothing to open."""
    takes_weights = "weights" in settings.sites
    if not (settings.fuses_linears and takes_weights and source.opset >= _OPSET):
        return source
    if not any(map(_may_open, source.graph.nodes)):
        return source
    model = Model(source.proto, source.path, source.files)
    infer_types(model)
    paddings: dict[Tensor, Tensor] = {}
    opened = False
    for node in list(filter(_may_open, model.graph.nodes)):
        b = Builder(model, model.graph, node.name or node.outputs[0].name)
        if node.op == _EMBEDDING:
            opened |= _open_embedding(b, node)
        elif node.op == _SKIP_NORM:
            opened |= _move_bias(b, node)
        elif settings.attention != "keep":
            opened |= _open_attention(b, node, paddings)
    return Model(to_proto(model), source.path, source.files) if opened else source


def _may_open(node: Node) -> bool:
    if node.is_op(_SKIP_NORM, domain=MICROSOFT):
        return node.input(_SKIP_BIAS) is not None
    return node.is_op("Attention", _EMBEDDING, domain=MICROSOFT)


def _is_read(tensor: Tensor) -> bool:
    return bool(tensor.outputs or tensor.is_output)


def _replace(node: Node, results: Sequence[Tensor | None]) -> None:
    outputs = list(node.outputs)
    node.detach()
    for result, output in zip(results, outputs, strict=False):
        if result and output.name:
            take_over(result, output)


def _move_bias(b: Builder, node: Node) -> bool:
    slots = [i for i in (0, 1) if (maker := producer(node.inputs[i])) and maker.is_op("MatMul")]
    if not slots:
        return False
    node.inputs[slots[0]] = b.op("Add", node.inputs[slots[0]], node.inputs[_SKIP_BIAS])
    node.inputs = node.inputs[: _SKIP_BIAS - (node.input(_SKIP_BIAS - 1) is None)]
    return True


def _token_numbers(b: Builder, rows: Tensor) -> Tensor:
    return b.op("Range", 0, b.op("Gather", b.op("Shape", rows), 1), 1)


def _row_sums(b: Builder, mask: Tensor) -> Tensor:
    if b.opset < 13:
        return b.op("ReduceSum", mask, axes=[1], keepdims=0)
    return b.op("ReduceSum", mask, [1], keepdims=0)


def _open_embedding(b: Builder, node: Node) -> bool:
    ids, segments, words, places, kinds, gain, shift, mask, positions = map(node.input, range(9))
    gives_lengths, gives_sum = (any(map(_is_read, node.outputs[i : i + 1])) for i in (1, 2))
    if (
        not (ids and words and gain and shift)
        or words.dtype is None
        or (gives_lengths and not mask)
    ):
        return False
    dtype, epsilon = words.dtype, node.attrs.get("epsilon", 1e-12)
    placed = b.op("Gather", places, positions or _token_numbers(b, ids))
    total = b.op("Add", b.op("Gather", words, ids), placed)
    if segments:
        total = b.op("Add", total, b.op("Gather", kinds, segments))
    gain, shift = (b.cast(vector, dtype, np.float32) for vector in (gain, shift))
    normed = apply_prologue(b, total, dtype, Prologue("layer", epsilon, gain, shift))
    lengths = _row_sums(b, mask) if mask and gives_lengths else None
    _replace(node, [normed, lengths, b.op("Identity", total) if gives_sum else None])
    return True


def _open_attention(b: Builder, node: Node, paddings: dict[Tensor, Tensor]) -> bool:
    x, weight, bias, mask, past, scores_bias = map(node.input, range(6))
    sizes = set(node.attrs.get("qkv_hidden_sizes", ()))
    others = {name for name, value in node.attrs.items() if value and name not in _PASSED_ON}
    if (
        past
        or others - {"qkv_hidden_sizes"}
        or len(sizes) > 1
        or any(map(_is_read, node.outputs[1:]))
    ):
        return False
    if mask and mask not in paddings:
        if (padding := _padding(b, mask)) is None:
            return False
        paddings[mask] = padding
    linear = b.node("MatMul", [x, weight])
    packed = b.op("Add", linear.outputs[0], bias) if bias else linear.outputs[0]
    parts = b.outputs("Split", 3, packed, axis=-1, **({"num_outputs": 3} if b.opset >= 18 else {}))
    attrs = {name: value for name, value in node.attrs.items() if name in _PASSED_ON}
    operands = (*parts, None, mask and paddings[mask], scores_bias)
    context = b.op("MultiHeadAttention", *operands, domain=MICROSOFT, **attrs)
    linear.name, linear.metadata = node.name or linear.name, node.metadata  # for selectors
    _replace(node, [context])
    return True


def _padding(b: Builder, mask: Tensor) -> Tensor | None:
    """As [batch, tokens], 0 at padding. None if it is neither that nor the sums of such rows."""
    if len(mask.shape or ()) == 2:
        return mask if mask.shape[1] != 1 else None
    summing = producer(mask)
    if not (summing and summing.is_op("ReduceSum") and len(summing.inputs[0].shape or ()) == 2):
        return None
    lengths = b.cast(b.op("Reshape", mask, [-1, 1]), np.int32, np.int64)
    return b.cast(b.op("Less", _token_numbers(b, summing.inputs[0]), lengths), bool, np.int32)

"""Put one node in the place of each planned attention. What only it read is left unread."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
import onnx
from onnx import helper

from onnxq.analysis.attention.form import PASTS
from onnxq.analysis.attention.layout_ops import is_copy
from onnxq.analysis.attention.records import (
    MULTI_HEAD,
    OURS,
    Conversion,
    Feed,
    FusedAttention,
    NodeInput,
    ScoreTerm,
)
from onnxq.graph import Graph, Model, Tensor, Variable
from onnxq.graph.edit import Builder, take_over
from onnxq.rewriter.plan import Plan
from onnxq.rewriter.targets.attention import (
    AttentionForm,
    attention,
    cross_attention,
    grouped_attention,
    slots_in_use,
)
from onnxq.rewriter.targets.attention.multi_head import multi_head_attention
from onnxq.rewriter.targets.functions import Inputs

Caches = dict[str, AttentionForm]  # the pasts and presents whose type changes, by name


class _Shared:
    """Makes each of the op's inputs once, however many layers read it."""

    def __init__(self) -> None:
        self._made: dict[tuple[Graph, object], Any] = {}

    def once(self, b: Builder, key: object, make: Callable[[], Any]) -> Any:
        if (b.graph, key) not in self._made:
            self._made[b.graph, key] = make()
        return self._made[b.graph, key]

    def fed(self, b: Builder, feed: Feed) -> Tensor:
        x = feed.source.tensor
        for conversion in feed.conversions:
            x = self.once(b, (x, conversion), partial(_apply, b, x, conversion))
        return x

    def bias(self, b: Builder, terms: list[ScoreTerm], dtype: np.dtype) -> Tensor:
        operands = [self.fed(b, term.feed) for term in terms]
        key = (*operands, *((term.use, term.fill, term.factor) for term in terms))
        return self.once(b, key, partial(_bias, b, terms, operands, dtype))


def fuse_attention(model: Model, plan: Plan) -> Caches:
    shared = _Shared()
    caches: Caches = {}
    for fused in plan.attention.fused:
        b = Builder(model, fused.node.graph, fused.node.name or "attention")
        inputs: Inputs = {name: shared.fed(b, feed) for name, feed in fused.feeds.items()}
        inputs |= {name: b.constant(gain) for name, gain in fused.gains.items()}
        if fused.sinks is not None:
            inputs["sinks"] = b.constant(fused.sinks)
        if fused.bias:
            inputs["bias"] = shared.bias(b, fused.bias, fused.dtype)
        if fused.op == OURS:
            results = attention(b, inputs, fused.form, fused.dtype)
        elif fused.is_cross:
            results = cross_attention(b, inputs, fused.form, fused.dtype)
        elif fused.op == MULTI_HEAD:
            results = [multi_head_attention(b, inputs, fused.form)]
        else:
            key = ("slots", inputs.get("mask") or inputs["query"], fused.form.window > 0)
            inputs |= shared.once(b, key, partial(slots_in_use, b, inputs, fused.form))
            results = grouped_attention(b, inputs, fused.form, fused.dtype)
        presents = _hand_over(b, fused, results)[1:]
        pasts = [_without_copy(fused.feeds[name].source) for name in PASTS if presents]
        for tensor in (*pasts, *presents) if fused.form.cache else ():
            caches[tensor.name] = fused.form
            _keep_shape_readers_right(b, tensor, fused.form)
    return caches


def _apply(b: Builder, x: Tensor, conversion: Conversion) -> Tensor:
    kind, argument = conversion
    if kind == "transpose":
        return b.op("Transpose", x, perm=list(argument))
    if kind == "reshape":
        return b.op("Reshape", x, list(argument))
    if kind == "take":
        return b.slice(x, -1, 0, *argument)
    if kind == "rows":
        return b.op("Gather", x, argument)
    if kind == "cast":
        return b.op("Cast", x, to=helper.np_dtype_to_tensor_dtype(argument))
    if kind == "repeat":
        return b.op(argument.op, x, *argument.inputs[1:])
    if kind == "compare":
        return b.op(argument[0], x, np.array(argument[1]))
    if kind == "zero_or_one":
        return _zero_or_one(b, x, argument)
    op = kind.capitalize()
    return b.op(op, x, axes=[argument]) if b.opset < 13 else b.op(op, x, [argument])


def _zero_or_one(b: Builder, mask: Tensor, name: str) -> Tensor:
    """As bool. 0 and 1 become the indices -2 and 1; any other value's index is out of range."""
    indices = b.op("Sub", b.op("Mul", mask, 3), 2)
    lookup = b.node("Gather", [np.array([False, True]), indices])
    lookup.name = b.model.fresh_name(f"the mask '{name}' may hold only 0 and 1")
    return lookup.outputs[0]


def _bias(b: Builder, terms: list[ScoreTerm], operands: list[Tensor], dtype: np.dtype) -> Tensor:
    """What the terms, one after another, make of scores that are all 0."""
    # ONNX Runtime has no Where in bfloat16.
    working = dtype if all(term.use == "add" for term in terms) else np.dtype(np.float32)
    bias: Tensor | None = None
    for term, x in zip(terms, operands, strict=True):
        with np.errstate(over="ignore"):
            fill = np.array(term.fill * term.factor).astype(working)
        if term.use == "keep":
            bias = b.op("Where", x, bias or 0.0, fill)
        elif term.use == "hide":
            bias = b.op("Where", x, fill, bias or 0.0)
        elif term.use == "floor":
            bias = bias and b.op("Max", bias, fill)
        else:
            added = (
                b.op("Where", x, 0.0, fill) if term.use == "padding" else b.cast(x, dtype, working)
            )
            if term.use == "add" and term.factor != 1:
                added = b.op("Mul", added, np.array(term.factor, working))
            bias = b.op("Add", bias, added) if bias else added
    assert bias is not None
    return b.cast(bias, working, dtype)


def _hand_over(b: Builder, fused: FusedAttention, results: list[Tensor]) -> list[Tensor]:
    """Give the old outputs, with their names and readers, to the new node."""
    node = results[0].inputs[0]
    results[0] = reduce(partial(_apply, b), fused.result_conversions, results[0])
    outputs = []
    for result, (old_node, index) in zip(results, fused.results, strict=False):
        output = old_node.outputs[index]
        old_node.outputs[index] = Variable(b.fresh_name("replaced"))
        if result.declare:
            output.dtype, output.declare = result.dtype, True
        take_over(result, output)
        outputs.append(output)
    node.name = fused.node.name or node.name
    return outputs


def _without_copy(past: NodeInput) -> Tensor:
    """If the graph copies a past, have what reads the copy's shape read the past's."""
    if is_copy(past.node):
        copy = past.node.outputs[0]
        for reader in list(copy.outputs):
            reader.inputs[reader.inputs.index(copy)] = past.tensor
    return past.tensor


def _keep_shape_readers_right(b: Builder, cache: Tensor, form: AttentionForm) -> None:
    """A row of an 8-bit cache is wider than a head, which is what the graph expects to read."""
    extra = form.cache_width - form.head_size
    for reader in [node for node in cache.outputs if node.is_op("Shape")]:
        widths = [0, 0, 0, extra][reader.attrs.get("start") : reader.attrs.get("end")]
        if any(widths):
            shape, stored = reader.outputs[0], Variable(b.fresh_name("stored_shape"))
            reader.outputs[0] = stored
            take_over(Builder(b.model, reader.graph, b.prefix).op("Sub", stored, widths), shape)


def declare_caches(graph: onnx.GraphProto, caches: Caches) -> None:
    """Give the exported graph's pasts and presents their new types."""
    for info in (*graph.input, *graph.output, *graph.value_info):
        if form := caches.get(info.name):
            declared = info.type.tensor_type
            declared.elem_type = helper.np_dtype_to_tensor_dtype(np.dtype(form.cache))
            if len(declared.shape.dim) == 4:
                declared.shape.dim[3].dim_value = form.cache_width

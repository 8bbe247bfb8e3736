"""Raise a model's opset.

ONNX's version converter drops local functions and metadata, and rejects ops that it does not know.
So it is given one node at a time, and only those that opset_changes.py says must be converted.
"""

from collections.abc import Iterable
from functools import cache
from typing import Any

import numpy as np
import onnx
import onnx.version_converter
from onnx import helper, numpy_helper

from onnxq.errors import InputError
from onnxq.graph import storage
from onnxq.graph.build import domain_name
from onnxq.graph.constants import stored_proto
from onnxq.graph.edit import Builder, Operand, take_over
from onnxq.graph.functions import inline
from onnxq.graph.ir import Node, Tensor
from onnxq.graph.model import Model
from onnxq.graph.opset_changes import needs_converting
from onnxq.graph.serialize import to_proto, value_info
from onnxq.graph.shapes import infer_types

_CAST_LIKE_OPSET = 15
_CONVERTER_ERRORS = (
    RuntimeError,
    onnx.version_converter.ConvertError,
    onnx.shape_inference.InferenceError,
)


def raise_opset(source: Model, opset: int) -> Model:
    """A new model that computes the same at a higher opset."""
    proto = source.proto
    # A function must use its model's opset, and its nodes cannot be converted without their types.
    outdated = {key for key, f in source.functions.items() if not _same_meaning(f, opset)}
    model = Model(inline(proto, outdated) if outdated else proto, source.path, source.files)
    infer_types(model)
    old, model.opsets[""] = model.opset, opset
    for node in list(model.nodes()):
        if node.source and not node.domain:
            _raise_node(model, node, old, opset)
    needed_ir = helper.find_min_ir_version_for([helper.make_opsetid("", opset)])
    model.ir_version = max(model.ir_version, needed_ir)
    raised = to_proto(model)
    for function in raised.functions:
        for entry in function.opset_import:
            if not domain_name(entry.domain):
                entry.version = opset
    return Model(raised, source.path, source.files)


def _same_meaning(function: onnx.FunctionProto, opset: int) -> bool:
    old = next((e.version for e in function.opset_import if not domain_name(e.domain)), opset)
    nodes = (node for node in storage.all_nodes(function.node) if not domain_name(node.domain))
    try:
        return not any(needs_converting(node, old, opset) for node in nodes)
    except InputError:
        return False  # once it is inlined, the refusal names the node


def _raise_node(model: Model, node: Node, old: int, new: int) -> None:
    assert node.source is not None
    label = f"{node.op} node '{node.name}'"
    try:
        if needs_converting(node.source, old, new):
            _BY_HAND.get(node.op, _convert)(model, node, old, new)
    except (InputError, *_CONVERTER_ERRORS) as error:
        cause = str(error).strip().splitlines()[0].rpartition("failed: ")[2]
        raise InputError(f"cannot raise the opset from {old} to {new}: {label}: {cause}") from error


def _convert(model: Model, node: Node, old: int, new: int) -> None:
    alone, tensors = _as_model(node, old)
    graph = _converted(alone.SerializeToString(), new)
    if list(graph.node) == list(alone.graph.node):
        return
    builder = Builder(model, node.graph, node.name or node.op)
    outputs = {f"out{index}": tensor for index, tensor in enumerate(node.outputs) if tensor.name}
    name, metadata, doc_string = node.name, node.metadata, node.doc_string
    node.detach()
    for initializer in graph.initializer:
        if initializer.name not in tensors:
            tensors[initializer.name] = builder.constant(numpy_helper.to_array(initializer))
    for proto in graph.node:
        attrs = {a.name: helper.get_attribute_value(a) for a in proto.attribute}
        if proto.op_type == "Resize" and old == 10 and attrs.get("mode", b"nearest") == b"nearest":
            attrs["nearest_mode"] = _old_nearest_mode(model, tensors["in1"])
        inputs = [tensors.get(name) for name in proto.input]
        added = builder.node(proto.op_type, inputs, len(proto.output), **attrs)
        for index, key in enumerate(proto.output):
            if key in outputs:
                take_over(added.outputs[index], outputs[key])
            if key:
                tensors[key] = added.outputs[index]
            else:
                added.outputs[index].name = ""  # an absent output stays absent
    added.name, added.metadata, added.doc_string = name, metadata, doc_string


def _old_nearest_mode(model: Model, scales: Tensor) -> str:
    """At opset 10 Resize rounds a position down when it enlarges, and up when it shrinks."""
    factors = model.constants.value(scales) if model.constants.is_constant(scales) else None
    if factors is None or factors.min() >= 1:
        return "floor"
    if factors.max() <= 1:
        return "ceil"
    raise InputError("it both enlarges and shrinks")


def _as_model(node: Node, opset: int) -> tuple[onnx.ModelProto, dict[str, Tensor]]:
    """The node alone, under names that let nodes of the same form share one conversion."""
    assert node.source is not None
    input_names = [f"in{index}" if t.name else "" for index, t in enumerate(node.inputs)]
    output_names = [f"out{index}" if t.name else "" for index, t in enumerate(node.outputs)]
    while input_names and not input_names[-1]:  # the converter would count these as present
        input_names.pop()
    proto = helper.make_node(node.op, input_names, output_names)
    proto.attribute.extend(sorted(node.source.attribute, key=lambda attribute: attribute.name))
    graph = helper.make_graph(
        [proto],
        "node",
        _declarations(input_names, node.inputs),
        _declarations(output_names, node.outputs),
    )
    tensors = {name: tensor for name, tensor in zip(input_names, node.inputs, strict=False) if name}
    for name, tensor in tensors.items():
        stored = stored_proto(tensor)
        if stored is not None and len(stored.dims) <= 1 and stored.data_type == stored.INT64:
            graph.initializer.append(numpy_helper.from_array(storage.read(stored), name))
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)]), tensors


def _declarations(names: list[str], tensors: Iterable[Tensor]) -> list[onnx.ValueInfoProto]:
    declarations = []
    for name, tensor in zip(names, tensors, strict=False):
        if name:
            info = onnx.ValueInfoProto() if tensor.dtype is None else value_info(tensor)
            info.name = name
            declarations.append(info)
    return declarations


@cache
def _converted(model: bytes, opset: int) -> onnx.GraphProto:
    return onnx.version_converter.convert_version(onnx.ModelProto.FromString(model), opset).graph


def _replace(node: Node, builder: Builder, inputs: list[Operand], **attrs: Any) -> None:
    """Put a node of the same op, name and output in this one's place."""
    (output,), op = node.outputs, node.op
    node.detach()
    added = builder.node(op, inputs, **attrs)
    take_over(added.outputs[0], output)
    added.name, added.metadata, added.doc_string = node.name, node.metadata, node.doc_string


def _in_type_of(b: Builder, x: Tensor, value: float | None) -> Operand:
    if value is None:
        return None
    if x.dtype is not None:
        with np.errstate(over="ignore"):  # a limit beyond the type's range is no limit
            return np.array(value).astype(x.dtype)
    if b.opset < _CAST_LIKE_OPSET:
        raise InputError("the type of its input is unknown")
    return b.op("CastLike", value, x)


def _clip(model: Model, node: Node, old: int, new: int) -> None:
    b, x = Builder(model, node.graph, node.name or node.op), node.inputs[0]
    limits = [_in_type_of(b, x, node.attrs.get(name)) for name in ("min", "max")]
    _replace(node, b, [x, *limits])


def _pad(model: Model, node: Node, old: int, new: int) -> None:
    b, x = Builder(model, node.graph, node.name or node.op), node.inputs[0]
    value = _in_type_of(b, x, node.attrs.get("value"))
    _replace(node, b, [x, node.attrs["pads"], value], mode=node.attrs.get("mode", "constant"))


def _group_normalization(model: Model, node: Node, old: int, new: int) -> None:
    """The gain and bias were for each group, and are now for each channel."""
    b, (x, *vectors) = Builder(model, node.graph, node.name or node.op), node.inputs
    repeats = b.op("Div", b.op("Shape", x, start=1, end=2), [node.attrs["num_groups"]])
    tables = (b.op("Expand", b.op("Unsqueeze", vector, [1]), repeats) for vector in vectors)
    _replace(node, b, [x, *(b.op("Reshape", table, [-1]) for table in tables)], **node.attrs)


# ONNX's converter gets these wrong: the first two for any type but float32.
_BY_HAND = {"Clip": _clip, "Pad": _pad, "GroupNormalization": _group_normalization}

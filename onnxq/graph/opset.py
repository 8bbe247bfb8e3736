"""Raise a model's opset.

ONNX's version converter drops local functions and metadata, and rejects ops that it does not know.
So it is given one node at a time, and only those whose operator changed between the two opsets.
"""

from collections.abc import Iterable
from functools import cache

import onnx
import onnx.version_converter
from onnx import helper, numpy_helper

from onnxq.errors import InputError
from onnxq.graph import storage
from onnxq.graph.build import domain_name
from onnxq.graph.constants import stored_proto
from onnxq.graph.edit import Builder, take_over
from onnxq.graph.export import to_proto, value_info
from onnxq.graph.functions import inline
from onnxq.graph.ir import Node, Tensor
from onnxq.graph.model import Model
from onnxq.graph.schemas import schema_of
from onnxq.graph.shapes import infer_types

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
        if not node.domain and _needs_converter(node, old, opset):
            _convert(model, node, old, opset)
    needed_ir = helper.find_min_ir_version_for([helper.make_opsetid("", opset)])
    model.ir_version = max(model.ir_version, needed_ir)
    raised = to_proto(model)
    for function in raised.functions:
        for entry in function.opset_import:
            if not domain_name(entry.domain):
                entry.version = opset
    return Model(raised, source.path, source.files)


@cache
def _changed(op: str, old: int, new: int) -> bool:
    before, after = schema_of(op, old), schema_of(op, new)
    return bool(before and after and before.since_version != after.since_version)


def _needs_converter(node: Node, old: int, new: int) -> bool:
    if node.op == "Scan" and old < 9:
        raise InputError(f"cannot raise the opset to {new}: Scan has no form like opset 8's")
    # These have only ever gained element types.
    return node.op not in ("Constant", "If", "Loop", "Scan") and _changed(node.op, old, new)


def _same_meaning(function: onnx.FunctionProto, opset: int) -> bool:
    old = next((e.version for e in function.opset_import if not domain_name(e.domain)), opset)
    ops = {node.op_type for node in storage.all_nodes(function.node) if not node.domain}
    if function.domain == "ai.onnxq" and old >= 10:
        # Of the ops in our own bodies, only these have changed their form since.
        return old >= 18 or not ops & {"ReduceMax", "ReduceMin", "Split"}
    return not any(_changed(op, old, opset) for op in ops)


def _convert(model: Model, node: Node, old: int, new: int) -> None:
    alone, tensors = _as_model(node, old)
    try:
        graph = _converted(alone.SerializeToString(), new)
    except _CONVERTER_ERRORS as error:
        cause = str(error).strip().splitlines()[0].rpartition("failed: ")[2]
        raise InputError(
            f"cannot raise the opset from {old} to {new}: {node.op} node '{node.name}': {cause}"
        ) from error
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
            attrs["nearest_mode"] = _old_nearest_mode(model, tensors["in1"], name)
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


def _old_nearest_mode(model: Model, scales: Tensor, name: str) -> str:
    """At opset 10 Resize rounds a position down when it enlarges, and up when it shrinks."""
    factors = model.constants.value(scales) if model.constants.is_constant(scales) else None
    if factors is None or factors.min() >= 1:
        return "floor"
    if factors.max() <= 1:
        return "ceil"
    raise InputError(f"cannot raise the opset: Resize node '{name}' both enlarges and shrinks")


def _as_model(node: Node, opset: int) -> tuple[onnx.ModelProto, dict[str, Tensor]]:
    """The node alone, under names that let nodes of the same form share one conversion."""
    assert node.source is not None
    input_names = [f"in{index}" if t.name else "" for index, t in enumerate(node.inputs)]
    output_names = [f"out{index}" if t.name else "" for index, t in enumerate(node.outputs)]
    proto = helper.make_node(node.op, input_names, output_names)
    proto.attribute.extend(sorted(node.source.attribute, key=lambda attribute: attribute.name))
    graph = helper.make_graph(
        [proto],
        "node",
        _declarations(input_names, node.inputs),
        _declarations(output_names, node.outputs),
    )
    tensors = {name: tensor for name, tensor in zip(input_names, node.inputs, strict=True) if name}
    for name, tensor in tensors.items():
        stored = stored_proto(tensor)
        if stored is not None and len(stored.dims) <= 1 and stored.data_type == stored.INT64:
            graph.initializer.append(numpy_helper.from_array(storage.read(stored), name))
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)]), tensors


def _declarations(names: list[str], tensors: Iterable[Tensor]) -> list[onnx.ValueInfoProto]:
    declarations = []
    for name, tensor in zip(names, tensors, strict=True):
        if name:
            info = onnx.ValueInfoProto() if tensor.dtype is None else value_info(tensor)
            info.name = name
            declarations.append(info)
    return declarations


@cache
def _converted(model: bytes, opset: int) -> onnx.GraphProto:
    return onnx.version_converter.convert_version(onnx.ModelProto.FromString(model), opset).graph

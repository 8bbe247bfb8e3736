"""Turn the edited graph back into a proto, copying what no pass touched from the source."""

from collections.abc import Collection

import onnx
from google.protobuf.message import Message
from onnx import helper

from onnxq.graph.build import domain_name
from onnxq.graph.ir import Constant, Graph, Node, Tensor
from onnxq.graph.model import Model


def to_proto(model: Model) -> onnx.ModelProto:
    """The model as it stands. External tensors still point at the files they were loaded from."""
    proto = onnx.ModelProto()
    _copy_fields(model.proto, proto, ("graph", "functions", "metadata_props"))
    proto.ir_version = model.ir_version
    model.graph.toposort()
    # From IR version 4 on, an initializer that stayed among the inputs would become overridable.
    _export_graph(model.graph, proto.graph, model.proto.ir_version < 4 <= model.ir_version)
    proto.functions.extend(model.functions.values())

    opsets = dict(model.opsets)
    for entry in proto.opset_import:
        entry.version = opsets.pop(domain_name(entry.domain), entry.version)
    proto.opset_import.extend(helper.make_opsetid(*item) for item in opsets.items())
    proto.metadata_props.extend(
        e for e in model.proto.metadata_props if e.key not in model.metadata
    )
    for key, value in model.metadata.items():
        proto.metadata_props.add(key=key, value=value)
    return proto


def node_to_proto(node: Node) -> onnx.NodeProto:
    proto = onnx.NodeProto()
    _export_node(node, proto, False)
    return proto


def value_info(tensor: Tensor) -> onnx.ValueInfoProto:
    """A declaration of a tensor whose element type is known."""
    data_type = helper.np_dtype_to_tensor_dtype(tensor.dtype)
    # Shape inference invents names for unknown dimensions, which a runtime's own may clash with.
    shape = tensor.shape and [None if str(dim).startswith("unk__") else dim for dim in tensor.shape]
    return helper.make_tensor_value_info(tensor.name, data_type, shape)


def _copy_fields(source: Message, target: Message, skipped: Collection[str]) -> None:
    kept = {field.name: value for field, value in source.ListFields() if field.name not in skipped}
    for name, value in kept.items():
        if isinstance(value, bytes):  # text that is not UTF-8 can only get in by being parsed
            target.MergeFromString(
                _encoded_text(source.DESCRIPTOR.fields_by_name[name].number, value)
            )
        elif isinstance(value, str | int):
            setattr(target, name, value)
        else:
            getattr(target, name).MergeFrom(value)


def _text(text: str | bytes) -> str:
    """Protobuf hands over text that is not UTF-8 as bytes, and will not take those back."""
    return text if isinstance(text, str) else text.decode(errors="replace")


def _encoded_text(number: int, text: bytes) -> bytes:
    # raw_data is encoded as text is; only the one-byte key differs.
    return bytes([number << 3 | 2]) + onnx.TensorProto(raw_data=text).SerializeToString()[1:]


def _export_graph(graph: Graph, proto: onnx.GraphProto, drop_constant_inputs: bool) -> None:
    source = graph.source
    _copy_fields(source, proto, ("node", "initializer", "input", "value_info"))
    proto.initializer.extend(constant.proto for constant in graph.initializers)
    for tensor, info in zip(graph.inputs, source.input, strict=True):
        if not isinstance(tensor, Constant) or (
            tensor in graph.initializers and not drop_constant_inputs
        ):
            proto.input.append(info)
    for node in graph.nodes:
        _export_node(node, proto.node.add(), drop_constant_inputs)

    produced = [tensor for node in graph.nodes for tensor in node.outputs]
    gone = {name for node in source.node for name in node.output}
    gone.update(initializer.name for initializer in source.initializer)
    gone.difference_update(tensor.name for tensor in (*produced, *graph.initializers))
    proto.value_info.extend(info for info in source.value_info if info.name not in gone)
    declared = {info.name for info in (*proto.value_info, *proto.output)}
    proto.value_info.extend(value_info(t) for t in produced if t.declare and t.name not in declared)
    if graph.parent is not None:
        # Scan needs its body's output shapes, and a runtime cannot infer them through a custom op.
        for tensor, info in zip(graph.outputs, proto.output, strict=True):
            is_new = not isinstance(tensor, Constant) and tensor.declare
            if is_new and not info.type.tensor_type.HasField("shape"):
                info.type.CopyFrom(value_info(tensor).type)


def _export_node(node: Node, proto: onnx.NodeProto, drop_constant_inputs: bool) -> None:
    if node.source is None:
        proto.op_type, proto.name = node.op, _text(node.name)
        if node.domain:
            proto.domain = node.domain
        if node.overload:
            proto.overload = node.overload
        if node.doc_string:
            proto.doc_string = _text(node.doc_string)
        for name, value in node.attrs.items():
            if isinstance(value, Graph):
                graph, value = value, onnx.GraphProto()
                _export_graph(graph, value, drop_constant_inputs)
            proto.attribute.append(helper.make_attribute(name, value))
        for key, value in node.metadata.items():
            proto.metadata_props.add(key=_text(key), value=_text(value))
    else:
        proto.CopyFrom(node.source)
        if node.name != proto.name:
            proto.name = node.name
        for attribute in proto.attribute:
            if attribute.HasField("g"):
                pairs = [(node.attrs[attribute.name], attribute.g)]
            elif attribute.graphs:
                pairs = list(zip(node.attrs[attribute.name], attribute.graphs, strict=True))
            else:
                continue
            for body, body_proto in pairs:
                body_proto.Clear()
                _export_graph(body, body_proto, drop_constant_inputs)
    for tensors, names in ((node.inputs, proto.input), (node.outputs, proto.output)):
        wanted = [tensor.name for tensor in tensors]
        if names != wanted:
            names[:] = wanted

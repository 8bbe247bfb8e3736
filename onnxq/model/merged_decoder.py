"""Take a merged decoder apart into its two graphs, and put two such graphs together again.

Whatever works on a plain graph, such as calibration and fusion, then works inside the If.
"""

import onnx
from onnx import helper

from onnxq.errors import InputError
from onnxq.graph import Model
from onnxq.model.ports import keep_outputs, proto_with_ports

SWITCH = "use_cache_branch"
_BRANCHES = ("else_branch", "then_branch")  # the first step, and each later one


def is_merged(model: Model) -> bool:
    return sum(map(_is_switch, model.proto.graph.node)) == 1


def split_merged(model: Model) -> tuple[Model, Model]:
    """The decoder without a past and the one with, each with only the inputs that it reads."""
    if not is_merged(model):
        raise InputError(f"{model.path} is no merged decoder: it should have one If on {SWITCH}")
    first, later = (Model(_taken(model.proto, name), model.path, model.files) for name in _BRANCHES)
    return first, later


def _is_switch(node: onnx.NodeProto) -> bool:
    return node.op_type == "If" and node.input[0] == SWITCH


def _taken(merged: onnx.ModelProto, name: str) -> onnx.ModelProto:
    """The model with its If replaced by one branch."""
    switch = next(filter(_is_switch, merged.graph.node))
    branch = helper.get_node_attr_value(switch, name)
    names = zip((value.name for value in branch.output), switch.output, strict=True)
    renamings = [helper.make_node("Identity", [old], [new]) for old, new in names if old != new]
    inlined = [*branch.node, *renamings]
    nodes = [n for node in merged.graph.node for n in (inlined if _is_switch(node) else [node])]

    proto = onnx.ModelProto()
    proto.CopyFrom(merged)
    graph = proto.graph
    del graph.node[:]
    graph.node.extend(nodes)
    graph.initializer.extend(branch.initializer)
    graph.value_info.extend(branch.value_info)
    # The merged graph's own shapes fit one branch at most.
    declared = dict(zip(switch.output, branch.output, strict=True))
    for output in graph.output:
        if output.name in declared and declared[output.name].HasField("type"):
            output.type.CopyFrom(declared[output.name].type)
    taken = Model(proto)
    keep_outputs(taken, [output.name for output in graph.output])
    return proto_with_ports(taken)


def join_merged(
    source: onnx.ModelProto, first: onnx.ModelProto, later: onnx.ModelProto
) -> onnx.ModelProto:
    """A merged decoder with the inputs and outputs of `source`.

    Each branch has its own initializers, which cost nothing if they point at the same data.
    """
    opsets: dict[str, int] = {}
    for entry in (*first.opset_import, *later.opset_import):
        if opsets.setdefault(entry.domain, entry.version) != entry.version:
            raise InputError("the merged decoder's branches would need different opsets")
    proto = onnx.ModelProto()
    proto.CopyFrom(first)
    proto.ir_version = max(first.ir_version, later.ir_version)
    del proto.opset_import[:], proto.functions[:]
    proto.opset_import.extend(helper.make_opsetid(*item) for item in opsets.items())
    functions = {(f.domain, f.name, f.overload): f for f in (*first.functions, *later.functions)}
    proto.functions.extend(functions.values())

    outputs = [output.name for output in source.graph.output]
    switch = helper.make_node("If", [SWITCH], outputs, "use_cache")
    for name, model in zip(_BRANCHES, (first, later), strict=True):
        switch.attribute.append(helper.make_attribute(name, model.graph))
        switch.attribute[-1].g.ClearField("input")
    graph = helper.make_graph([switch], source.graph.name, source.graph.input, source.graph.output)
    # A rewrite may have given the KV cache another type.
    declared = {value.name: value.type for value in (*later.graph.input, *later.graph.output)}
    for value in (*graph.input, *graph.output):
        new = declared.get(value.name, value.type)
        if new.tensor_type.elem_type != value.type.tensor_type.elem_type:
            value.type.CopyFrom(new)
    proto.graph.CopyFrom(graph)
    return proto

"""The graph that the loop runs: the model's own, edited in memory for one unpadded sequence.

- Attention is told the last slot in use. The mask, and the arithmetic on it, then have no reader
  and go. What is left has the same shapes at every step.
- Our Attention's cache may get another type.
- Only the last token is scored, and the greedy token may be picked in the graph.
"""

import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import onnx
from onnx import TensorProto, helper

from onnxq.decoding.last_token import replace_all
from onnxq.graph import storage
from onnxq.model.interface import Interface
from onnxq.model.token_inputs import LAST, TOTAL, TokenInputs

GREEDY_TOKEN = "onnxq.greedy_token"
_DOMAIN = "ai.onnxq"

_OURS, _GROUPED = (_DOMAIN, "Attention"), ("com.microsoft", "GroupQueryAttention")
_PASTS, ANGLES, _PRESENTS = slice(3, 5), slice(7, 9), slice(1, 3)  # the same in both ops
_OUR_MASK, _OUR_POSITIONS, _OUR_LAST, _OUR_TOTAL = 5, 9, 12, 13
_GROUPED_LAST, _GROUPED_TOTAL = 5, 6
_SCALE_BYTES = 4  # after the codes in each row of an 8-bit cache


def attention_nodes(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """Those with a cache, of the two ops that can append to it in place."""
    return [
        node
        for node in graph.node
        if (node.domain, node.op_type) in (_OURS, _GROUPED) and any(node.input[_PASTS])
    ]


def is_ours(graph: onnx.GraphProto) -> bool:
    return all(node.domain == _DOMAIN for node in attention_nodes(graph))


def appends_in_place(graph: onnx.GraphProto, interface: Interface) -> bool:
    """Whether one roomy buffer can be both past and present, for all of the model's state.

    Nothing else may read a past or a present: it would take the room for the length of the text.
    """
    nodes = (node for node in storage.all_nodes(graph.node) if not _reads_batch_size(node))
    readers = Counter(name for node in nodes for name in node.input)
    appended = {
        (past, present)
        for node in attention_nodes(graph)
        if not _attribute(node, "sliding_window_cache")  # that one drops old tokens
        for past, present in zip(node.input[_PASTS], node.output[_PRESENTS], strict=False)
        if readers[past] == 1 and readers[present] == 0
    }
    state = {(carried.past.name, carried.present) for carried in interface.state}
    return bool(state) and state == appended


def _reads_batch_size(node: onnx.NodeProto) -> bool:
    return node.op_type == "Shape" and _attribute(node, "end") == 1


def rope_rows(graph: onnx.GraphProto) -> int | None:
    """The length of the shortest table of angles."""
    tables = {name for node in attention_nodes(graph) for name in node.input[ANGLES]}
    rows = (t.dims[0] for t in graph.initializer if t.name in tables and len(t.dims) == 2)
    return min(rows, default=None)


def feed_last_slot(graph: onnx.GraphProto, inputs: TokenInputs) -> None:
    graph.input.append(helper.make_tensor_value_info(LAST, TensorProto.INT32, [1]))
    graph.input.append(helper.make_tensor_value_info(TOTAL, TensorProto.INT32, []))
    # With no padding the mask hides nothing, and a token's position is its slot.
    implied = {_OUR_MASK: inputs.mask, _OUR_POSITIONS: inputs.positions}
    for node in attention_nodes(graph):
        if node.domain != _DOMAIN:
            node.input[_GROUPED_LAST], node.input[_GROUPED_TOTAL] = LAST, TOTAL
            _remove_attribute(node, "sliding_window_cache")  # the window still holds
            continue
        names = [*node.input, *[""] * _OUR_TOTAL][:_OUR_LAST]
        for slot, port in implied.items():
            if port and names[slot] == port.name:
                names[slot] = ""
        node.input[:] = [*names, LAST]


def set_cache_type(graph: onnx.GraphProto, cache: str) -> None:
    """`cache` is "float16" or "int8", and the graph `is_ours`."""
    declared = {value.name: value.type.tensor_type for value in (*graph.input, *graph.output)}
    retyped = set()
    for node in attention_nodes(graph):
        _remove_attribute(node, "cache")
        node.attribute.append(helper.make_attribute("cache", cache))
        width = _attribute(node, "head_size") + (_SCALE_BYTES if cache == "int8" else 0)
        for name in (*node.input[_PASTS], *node.output[_PRESENTS]):
            retyped.add(name)
            declared[name].elem_type = getattr(TensorProto, cache.upper())
            for axis in declared[name].shape.dim[3:]:
                axis.dim_value = width
    replace_all(graph.value_info, [v for v in graph.value_info if v.name not in retyped])


def pick_greedy_token(model: onnx.ModelProto, logits: str) -> None:
    model.graph.node.append(helper.make_node("Greedy", [logits], [GREEDY_TOKEN], domain=_DOMAIN))
    token = helper.make_tensor_value_info(GREEDY_TOKEN, TensorProto.INT64, [None, None])
    model.graph.output.append(token)
    if all(entry.domain != _DOMAIN for entry in model.opset_import):
        model.opset_import.append(helper.make_opsetid(_DOMAIN, 1))


def keep_only(graph: onnx.GraphProto, outputs: set[str]) -> None:
    """Remove the other outputs, and each node, weight and input that only they need."""
    # ONNX Runtime takes nodes in any order, so some files are not sorted.
    producers = {name: node for node in graph.node for name in node.output if name}
    needed, waiting = set(), list(outputs)
    while waiting:
        if (name := waiting.pop()) and name not in needed:
            needed.add(name)
            waiting += _reads(producers[name]) if name in producers else []
    replace_all(graph.node, [node for node in graph.node if needed.intersection(node.output)])
    replace_all(graph.output, [value for value in graph.output if value.name in outputs])
    for field in (graph.input, graph.initializer, graph.value_info):
        for index in reversed(range(len(field))):
            if field[index].name not in needed:
                del field[index]


def _reads(node: onnx.NodeProto) -> Iterator[str]:
    for inner in storage.all_nodes([node]):
        yield from inner.input
        for branch in storage.subgraphs(inner):  # which may return an outer value as it is
            yield from (value.name for value in branch.output)


def locate_weights(model: onnx.ModelProto) -> Path | None:
    """Turn a loaded model's absolute data locations into ones relative to the folder returned.

    ONNX Runtime refuses a link that leads out of that folder, as those of a hub's cache do.
    """
    files: dict[str, list[TensorProto]] = {}
    for tensor, may_be_external in storage.stored_tensors(model):
        if storage.is_external(tensor) and not may_be_external:
            storage.hold_inline(tensor)
        elif storage.is_external(tensor):
            files.setdefault(storage.extent(tensor).location, []).append(tensor)
    paths = {
        location: Path(os.fsdecode(location.encode("latin-1"))).resolve() for location in files
    }
    if not paths:
        return None
    folder = Path(os.path.commonpath([path.parent for path in paths.values()]))
    for location, tensors in files.items():
        relative = paths[location].relative_to(folder).as_posix()
        for tensor in tensors:
            storage.point_at(tensor, storage.extent(tensor)._replace(location=relative))
    return folder


def _attribute(node: onnx.NodeProto, name: str) -> int:
    return next((attribute.i for attribute in node.attribute if attribute.name == name), 0)


def _remove_attribute(node: onnx.NodeProto, name: str) -> None:
    replace_all(node.attribute, [a for a in node.attribute if a.name != name])

"""Inline the local functions that hide a weight from the passes. The others stay as they are."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import onnx
import onnx.inliner

from onnxq.errors import InputError
from onnxq.graph import storage
from onnxq.graph.limits import MAX_INLINED_NODES, MAX_NESTING
from onnxq.graph.matrices import MIN_ELEMENTS, WEIGHT_OPS
from onnxq.graph.model import FunctionKey
from onnxq.graph.ops import CONVOLUTIONS, DOMAIN, RECURRENT

_WEIGHTED_OPS = (*WEIGHT_OPS, *CONVOLUTIONS, *RECURRENT)


@dataclass
class _Contents:
    """What a function holds once every call in it is expanded."""

    nodes: int = 0
    depth: int = 0
    has_linear: bool = False
    has_weight: bool = False


def inline_weight_holders(proto: onnx.ModelProto) -> onnx.ModelProto:
    # Each round brings nested calls to the surface, where their arguments can be seen.
    while proto.functions:
        contents = _survey(proto)
        wanted = set(_calls_with_weights(proto.graph, contents, {}))
        if not wanted:
            break
        proto = inline(proto, wanted)
    return proto


def inline(proto: onnx.ModelProto, wanted: set[FunctionKey]) -> onnx.ModelProto:
    """A copy of the model in which the wanted functions are expanded and then dropped."""
    work = onnx.ModelProto()
    work.CopyFrom(proto)
    # ONNX's inliner cannot select by overload, so it is shown only the wanted functions.
    del work.functions[:]
    work.functions.extend(f for f in proto.functions if _key(f) in wanted)
    kept = [f for f in proto.functions if _key(f) not in wanted]
    imported = {entry.domain for entry in work.opset_import}
    for function in work.functions:
        work.opset_import.extend(e for e in function.opset_import if e.domain not in imported)
        imported.update(entry.domain for entry in function.opset_import)
    _pass_default_attributes(work)
    try:
        result = onnx.inliner.inline_local_functions(work, convert_version=True)
    except (RuntimeError, ValueError, onnx.checker.ValidationError) as error:
        raise InputError(f"a local function cannot be inlined: {error}") from error
    if any(_callee(node) in wanted for node in storage.all_nodes(result.graph.node)):
        raise InputError("a local function cannot be inlined: its opsets differ from the model's")
    del result.functions[:]
    result.functions.extend(_with_callees(kept, proto))
    return result


def _pass_default_attributes(proto: onnx.ModelProto) -> None:
    defaults = {_key(function): function.attribute_proto for function in proto.functions}
    for holder in (proto.graph, *proto.functions):
        for node in storage.all_nodes(holder.node):
            given = {attribute.name for attribute in node.attribute}
            node.attribute.extend(a for a in defaults.get(_callee(node), ()) if a.name not in given)


def _with_callees(
    kept: list[onnx.FunctionProto], proto: onnx.ModelProto
) -> list[onnx.FunctionProto]:
    remaining = {_key(function): function for function in proto.functions}
    needed = [remaining.pop(_key(function), function) for function in kept]
    for function in needed:  # grows as it goes
        called = map(_callee, storage.all_nodes(function.node))
        needed.extend(remaining.pop(key) for key in called if key in remaining)
    return needed


def _key(function: onnx.FunctionProto) -> FunctionKey:
    return function.domain, function.name, function.overload


def _callee(node: onnx.NodeProto) -> FunctionKey:
    return node.domain, node.op_type, node.overload


def _is_large(tensor: onnx.TensorProto) -> bool:
    return math.prod(tensor.dims) >= MIN_ELEMENTS


def _survey(proto: onnx.ModelProto) -> dict[FunctionKey, _Contents]:
    functions = {_key(f): f for f in proto.functions if f.domain != DOMAIN}
    contents: dict[FunctionKey, _Contents] = {}

    def measure(nodes: Iterable[onnx.NodeProto], callers: tuple[FunctionKey, ...]) -> _Contents:
        total = _Contents()
        for node in storage.all_nodes(nodes):
            key = _callee(node)
            inner = _Contents(1, 0, node.op_type in _WEIGHTED_OPS)
            if key in callers:
                raise InputError(f"local function '{node.op_type}' is part of a cycle of calls")
            if key in functions:
                if key not in contents and len(callers) < MAX_NESTING:
                    found = contents[key] = measure(functions[key].node, (*callers, key))
                    found.depth += 1
                    stored = storage.stored_tensors(functions[key])
                    found.has_weight |= any(_is_large(tensor) for tensor, _ in stored)
                if key not in contents or len(callers) + contents[key].depth > MAX_NESTING:
                    raise InputError(f"functions are nested deeper than the limit of {MAX_NESTING}")
                inner = contents[key]
            total.nodes += inner.nodes
            total.depth = max(total.depth, inner.depth)
            total.has_linear |= inner.has_linear
            total.has_weight |= inner.has_weight
        return total

    if measure(proto.graph.node, ()).nodes > MAX_INLINED_NODES:
        raise InputError(f"the functions expand to over {MAX_INLINED_NODES:,} nodes, the limit")
    return contents


def _calls_with_weights(
    graph: onnx.GraphProto, contents: dict[FunctionKey, _Contents], constants: dict[str, bool]
) -> Iterator[FunctionKey]:
    """`constants` gathers the constant tensors' names, each with whether it stems from a weight."""
    constants.update((tensor.name, _is_large(tensor)) for tensor in graph.initializer)
    for node in graph.node:
        inputs = list(filter(None, node.input))
        called = contents.get(_callee(node))
        is_constant = all(name in constants for name in inputs)
        has_weight = (
            any(constants.get(name) for name in inputs)
            or any(_is_large(attribute.t) for attribute in node.attribute)
            or bool(called and called.has_weight)
        )
        if called and has_weight and (called.has_linear or is_constant):
            yield _callee(node)
        if is_constant:
            constants.update(dict.fromkeys(node.output, has_weight))
        for body in storage.subgraphs(node):
            yield from _calls_with_weights(body, contents, constants)

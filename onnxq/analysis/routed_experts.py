"""Find the MatMuls of experts that are spelled as graph/routing.py spells them.

The functions that write that spelling also make the pattern, so the two cannot drift apart.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxq.graph.constants import Constants, stored_proto
from onnxq.graph.ir import Node, Tensor, only_reader, producer
from onnxq.graph.matrices import Linear, RoutedLinear, Weight
from onnxq.graph.routing import Stack, routed_linear, weighted_sum, with_bias


@dataclass(eq=False)
class _Made:
    """In a pattern, an output of a node. A string stands for any tensor, and names it."""

    op: str
    inputs: tuple[Any, ...]
    attrs: dict[str, Any]
    index: int = 0


class _PatternSpeller:
    def op(self, op: str, *inputs: Any, **attrs: Any) -> _Made:
        return _Made(op, inputs, attrs)

    def outputs(self, op: str, count: int, *inputs: Any, **attrs: Any) -> list[_Made]:
        return [_Made(op, inputs, attrs, index) for index in range(count)]


_PATTERN = _PatternSpeller()


def _match(pattern: _Made, end: Tensor, constants: Constants) -> dict[Any, Tensor] | None:
    """The tensor that each part of a pattern stands for."""
    found: dict[Any, Tensor] = {}

    def fits(part: Any, tensor: Tensor) -> bool:
        if isinstance(part, Tensor):
            return part is tensor
        if isinstance(part, list | np.ndarray):
            value = constants.fixed_value(tensor)
            return value is not None and np.array_equal(value, part)
        if part in found:
            return found[part] is tensor
        found[part] = tensor
        if isinstance(part, str):
            return True
        node = producer(tensor)
        return (
            node is not None
            and node.is_op(part.op)
            and node.attrs == part.attrs
            and node.outputs[part.index : part.index + 1] == [tensor]
            and len(node.inputs) == len(part.inputs)
            and all(map(fits, part.inputs, node.inputs))
        )

    return found if fits(pattern, end) else None


def mark_routed(weights: Iterable[Weight], constants: Constants) -> list[RoutedLinear]:
    """Set `routed` on the uses that are experts."""
    uses = {use.node: use for w in weights if not w.reason for use in w.uses if use.slot == 1}
    sources = dict.fromkeys(producer(use.input) for use in uses.values())
    found = []
    for split in (node for node in sources if node and node.is_op("Split")):
        members: list[Any] = [uses.get(only_reader(share)) for share in split.outputs]  # type: ignore[arg-type]
        if all(members) and (routed := _routed(split, members, constants)):
            found.append(routed)
            for use in members:
                use.routed = routed
    return found


def _maker(tensor: Tensor) -> Node:
    """The producer of a tensor that a pattern has shown to have one."""
    return tensor.inputs[0]


def _following(tensor: Tensor, count: int) -> list[Node]:
    """The next nodes, each the only reader of the one before; none if there are not that many."""
    nodes = []
    for _ in range(count):
        node = only_reader(tensor)
        if node is None or not node.outputs:
            return []
        nodes.append(node)
        tensor = node.outputs[0]
    return nodes


def _routed(split: Node, uses: list[Linear], constants: Constants) -> RoutedLinear | None:
    stack, tail = Stack(len(uses), uses[0].n, uses[0].k), _following(uses[0].output, 3)
    if not tail or any(use.shape != (stack.k, stack.n) or use.crosswise for use in uses):
        return None

    def multiply(expert: int, share: _Made) -> _Made:
        return _PATTERN.op("MatMul", share, uses[expert].node.inputs[1])

    for per_choice in (True, False):
        pattern = routed_linear(_PATTERN, "a", "chosen", stack, multiply, per_choice=per_choice)
        if found := _match(pattern, tail[-1].outputs[0], constants):
            gather = _maker(split.inputs[0])
            nodes = [_maker(gather.inputs[0]), gather, split, *(u.node for u in uses), *tail]
            if not all(only_reader(node.outputs[0]) for node in nodes[:-1]):
                return None
            routed = RoutedLinear(uses, stack, per_choice, found["chosen"], nodes)
            _take_bias(routed, constants)
            _take_sum(routed, constants)
            return routed
    return None


def _take_bias(routed: RoutedLinear, constants: Constants) -> None:
    nodes = _following(routed.output, 1)
    pattern = with_bias(_PATTERN, routed.output, routed.chosen, "bias")
    found = _match(pattern, nodes[0].outputs[0], constants) if nodes else None
    stored = stored_proto(found["bias"]) if found else None
    if found and stored and constants.is_fixed(found["bias"]):
        lookup = nodes[0].inputs[1]
        if tuple(stored.dims) == routed.stack[:2] and only_reader(lookup):
            routed.nodes += [_maker(lookup), *nodes]
            routed.bias = found["bias"]


def _take_sum(routed: RoutedLinear, constants: Constants) -> None:
    nodes = _following(routed.output, 2)
    pattern = weighted_sum(_PATTERN, routed.output, "weights")
    if nodes and _match(pattern, nodes[-1].outputs[0], constants):
        routed.nodes += nodes
        routed.weighing = _maker(nodes[0].inputs[1])

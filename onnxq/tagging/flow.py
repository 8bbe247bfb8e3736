"""The graph as the tagger sees it: only the values that carry data, and where each comes from.

Constants and shape arithmetic are left out, so a bias is an Add with one input. Two summaries are
kept for every value, each in constant time:

- Its `root` is the nearest value of which it is a plain function: a linear's result, an input, or
  a place where two flows meet. Between the two, `parent` links each value to the nearest one that
  all its paths pass through. A norm or a GELU that is spelled out is one such step.
- Its `sources` are the nearest linears upstream, whatever lies between: RoPE, masks or a cache.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from onnxq.graph import Node, Tensor, Use

# Kinds of Op that are not ONNX op types.
LINEAR = "linear"  # a MatMul by a weight
LOOKUP = "lookup"
BILINEAR = "bilinear"  # a MatMul of two activations
ATTENTION = "attention"  # query, key and value, at slots 0, 1 and 2
NORM = "norm"
ACTIVATION = "activation"
PART = "part"  # a Split, Slice or Gather of an activation
OPAQUE = "opaque"

_SOURCES = (LINEAR, BILINEAR, ATTENTION, "Softmax")
_ROOTS = (*_SOURCES, LOOKUP, PART, OPAQUE)
_MAX_SOURCES = 8  # a residual stream gathers them without end
_MAX_DEPTH = 96  # bounds every walk from a value to its root


@dataclass(eq=False, repr=False, slots=True)
class Value:
    tensor: Tensor | None  # None inside a fused node
    op: Op | None = None
    readers: list[Reader] = field(default_factory=list)
    parent: Value | None = None
    root: Value = field(init=False)
    depth: int = 0
    sources: frozenset[Value] | None = frozenset()  # None if there are too many
    # Only on a root: the values that have it as theirs, and the ops that join it to other flows.
    members: list[Value] = field(default_factory=list)
    joins: list[Reader] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.root = self

    def made_by(self, *kinds: str) -> Op | None:
        return self.op if self.op and self.op.kind in kinds else None


@dataclass(eq=False, repr=False, slots=True)
class Reader:
    """One input of an op."""

    op: Op
    value: Value
    slot: int  # the node's input index, unless `inside`
    inside: bool  # the read happens within a fused node, where nothing can be put before it


@dataclass(eq=False, repr=False, slots=True)
class Op:
    kind: str
    node: Node
    use: Use | None
    position: int
    inputs: list[Reader] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)

    def operand(self, slot: int) -> Value | None:
        return next((reader.value for reader in self.inputs if reader.slot == slot), None)


class Flow:
    """Ops in a topological order that depends on neither names nor the order in the file."""

    def __init__(self) -> None:
        self.ops: list[Op] = []

    def of_kind(self, *kinds: str) -> list[Op]:
        return [op for op in self.ops if op.kind in kinds]

    def add(
        self,
        kind: str,
        node: Node,
        inputs: Sequence[tuple[int, Value]],
        outputs: Sequence[Tensor | None],
        use: Use | None = None,
    ) -> list[Value]:
        op = Op(kind, node, use, len(self.ops))
        self.ops.append(op)
        for slot, value in inputs:
            inside = value.tensor is None or (value.op is not None and value.op.node is node)
            reader = Reader(op, value, slot, inside)
            op.inputs.append(reader)
            value.readers.append(reader)
        op.outputs = [Value(tensor, op) for tensor in outputs]

        operands = [value for _, value in inputs]
        is_join = len({value.root for value in operands}) > 1
        if is_join:
            for reader in op.inputs:
                reader.value.root.joins.append(reader)
        parent = None if is_join or kind in _ROOTS else common_ancestor(operands)
        # A cut of a linear's result is its own source, which tells fused projections apart.
        is_cut = kind == PART and operands[0].root.made_by(LINEAR)
        is_source = is_cut or (kind in _SOURCES and operands)
        inherited = _union(operands)
        for value in op.outputs:
            value.sources = frozenset((value,)) if is_source else inherited
            if parent and parent.depth < _MAX_DEPTH:
                value.parent, value.root, value.depth = parent, parent.root, parent.depth + 1
                value.root.members.append(value)
        return op.outputs


def _union(values: Sequence[Value]) -> frozenset[Value] | None:
    union: frozenset[Value] = frozenset()
    for value in values:
        if value.sources is None:
            return None
        union = union | value.sources if union else value.sources
    return union if len(union) <= _MAX_SOURCES else None


def common_ancestor(values: Sequence[Value]) -> Value | None:
    """The last value that all of these are functions of, if they share a root."""
    ancestor = values[0] if values else None
    for value in values[1:]:
        other: Value | None = value
        while ancestor and other and ancestor is not other:
            if ancestor.depth >= other.depth:
                ancestor = ancestor.parent
            else:
                other = other.parent
        if other is None:
            return None
    return ancestor


def linear_behind(source: Value) -> Op | None:
    """The linear that a value is the result of, or a cut of the result of."""
    part = source.made_by(PART)
    return (part.inputs[0].value.root if part else source).made_by(LINEAR)

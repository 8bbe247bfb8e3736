"""The two ends of a model: its embedding tables and its projection to the vocabulary."""

from collections.abc import Iterable

from onnxq.graph import Lookup
from onnxq.tagging.flow import LINEAR, LOOKUP, Flow, Op, Value
from onnxq.tagging.layers import Layers
from onnxq.tagging.steps import path

_SMALLEST_VOCABULARY = 17  # a table of token types has 2 to 16 rows


def find_embeddings(flow: Flow, attention: set[Op]) -> list[Op]:
    """Every lookup but those that only steer attention: RoPE's tables, masks, position biases."""
    steering = _upstream(flow, attention, through=set(flow.ops) - set(flow.of_kind(LINEAR)))
    embedded = _upstream(flow, set(flow.of_kind(LINEAR)), through=set(flow.ops) - attention)
    return [
        op
        for op in flow.of_kind(LOOKUP)
        if op.outputs[0] in embedded or op.outputs[0] not in steering
    ]


def find_heads(flow: Flow, linears: Iterable[Op], tables: list[Op], layers: Layers) -> set[Op]:
    """Among linears of no other role, those that give a score for each token."""
    # Token ids come straight from an input, where positions are mostly computed.
    sizes = {
        op.use.n
        for op in tables
        if op.use and op.use.n >= _SMALLEST_VOCABULARY and op.inputs
        if not op.inputs[0].value.root.op
    }
    has_tables = bool(tables) and all(op.use and op.use.n for op in tables)  # of known sizes
    inner = _upstream(flow, set(flow.of_kind(LINEAR)), through=set(flow.ops))

    def is_head(op: Op) -> bool:
        assert op.use
        n, k = op.use.n, op.use.k
        if any(isinstance(use, Lookup) and use.n == n for use in op.use.weight.uses):
            return True
        if op.outputs[0] in inner or op in layers.bypassed:
            return False
        if has_tables:
            # A pooler is square, and a table of positions may happen to be as long as it is wide.
            return n in sizes and (n != k or (n == max(sizes) and _reads_stream(op)))
        # A decoder that is fed embeddings, or whose table is packed.
        return n >= 2 * k and op.outputs[0] in layers.before and _reads_stream(op)

    return set(filter(is_head, linears))


def _reads_stream(linear: Op) -> bool:
    """Every token's state goes in, where a classifier or a pooler takes one, or their mean."""
    root = linear.inputs[0].value.root if linear.inputs else None
    if not root or not root.made_by("Add"):
        return False
    return not any(
        op.kind in ("ReduceMean", "GlobalAveragePool", "AveragePool")
        for value in path(linear.inputs[0].value)
        if (op := value.op)
    )


def _upstream(flow: Flow, targets: set[Op], through: set[Op]) -> set[Value]:
    """The values that reach one of the targets by way of the allowed ops."""
    found: set[Value] = set()
    for op in reversed(flow.ops):
        if op in targets or (op in through and not found.isdisjoint(op.outputs)):
            found.update(reader.value for reader in op.inputs)
    return found

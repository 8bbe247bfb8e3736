"""Recognize RoPE by what it computes, and find the cheapest source of its cos and sin."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import product

import numpy as np

from onnxq.graph import Node, Tensor
from onnxq.graph.ir import producer
from onnxq.graph.products import MICROSOFT
from onnxq.rewriter.plan.attention.data import Feed, Slot, Step, Unproved
from onnxq.rewriter.plan.attention.moves import is_move, is_view, number
from onnxq.rewriter.plan.attention.probes import Bench, Probe, agree, read_by

_ARITHMETIC = ("Mul", "Add", "Sub", "Neg", "Concat")
_MOST_NODES = 40

# The heads [batch, heads, tokens, size] that the core sees if a tensor has the given values.
Heads = Callable[[Probe, Tensor, np.ndarray], np.ndarray]
Angles = dict[Probe, tuple[np.ndarray, np.ndarray]]  # cos and sin, as [batch, tokens, pairs]


@dataclass(frozen=True, eq=False)
class Rope:
    input: Slot
    nodes: list[Node]
    interleaved: bool
    angles: Angles
    feeds: dict[str, Feed]  # cos, sin, and the positions if those are tables

    @property
    def size(self) -> int:
        return 2 * next(iter(self.angles.values()))[0].shape[-1]

    def is_like(self, other: "Rope") -> bool:
        pairs = (zip(self.angles[probe], other.angles[probe], strict=True) for probe in self.angles)
        is_same = all(agree(ours, theirs) for pair in pairs for ours, theirs in pair)
        return is_same and self.interleaved == other.interleaved


def rotated(heads: np.ndarray, cos: np.ndarray, sin: np.ndarray, interleaved: bool) -> np.ndarray:
    first, second = _halves(cos.shape[-1], interleaved)
    cos, sin, result = cos[:, None], sin[:, None], heads.copy()
    result[..., first] = heads[..., first] * cos - heads[..., second] * sin
    result[..., second] = heads[..., second] * cos + heads[..., first] * sin
    return result


def _halves(pairs: int, interleaved: bool) -> tuple[slice, slice]:
    if interleaved:
        return slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    return slice(0, pairs), slice(pairs, 2 * pairs)


def find_rope(bench: Bench, output: Tensor, heads: Heads, dtype: np.dtype) -> Rope | None:
    """The RoPE that makes `output`."""
    node = producer(output)
    try:
        if node and node.op == "RotaryEmbedding" and node.domain in ("", MICROSOFT):
            return _one_node(bench, node, heads, dtype)
        return _spelled_out(bench, output, heads, dtype)
    except Unproved:
        return None


def _one_node(bench: Bench, node: Node, heads: Heads, dtype: np.dtype) -> Rope | None:
    cos, sin, positions = (Slot(node, i) for i in ((2, 3, 1) if node.domain else (1, 2, 3)))
    has_tables = node.input(positions.position) is not None
    angles: Angles = {}
    for probe in bench.pair:
        batch, _, tokens, _ = heads(probe, node.outputs[0], probe.noise(node.outputs[0])).shape
        given = [probe.value(slot.tensor) for slot in (cos, sin)]
        if has_tables:
            given = [_rows(table, probe.value(positions.tensor)) for table in given]
        if given[0].shape[:-1] not in ((batch, tokens), (1, tokens)):
            return None
        angles[probe] = (*(np.broadcast_to(x, (batch, *x.shape[1:])) for x in given),)
    if has_tables:
        feeds = _table_feeds(bench, cos, sin, positions, (), dtype)
    else:
        feeds = _feeds(bench, [cos, sin], angles, dtype)
    interleaved = bool(node.attrs.get("interleaved"))
    return Rope(Slot(node, 0), [node], interleaved, angles, feeds)


def _rows(table: np.ndarray, positions: np.ndarray) -> np.ndarray:
    if positions.dtype != np.int64 or not 0 <= positions.min() <= positions.max() < len(table):
        raise Unproved("the positions are not rows of the table")
    return table[positions].astype(np.float64)


def _spelled_out(bench: Bench, output: Tensor, heads: Heads, dtype: np.dtype) -> Rope | None:
    source, nodes = _region(bench, output)
    factors = [
        Slot(node, position)
        for node in nodes
        for position, tensor in enumerate(node.inputs)
        if node.op == "Mul" and tensor not in bench.data and number(bench, tensor) is None
    ]
    width = bench.pair[0].shape(factors[0].tensor)[-1] if factors else 0
    for pairs, interleaved in product((width // 2, width), (False, True)):
        angles = _measured(bench, source, output, heads, pairs, interleaved)
        if angles:
            reader = next(node for node in nodes if source in node.inputs)
            feeds = _feeds(bench, factors, angles, dtype)
            return Rope(
                Slot(reader, reader.inputs.index(source)), nodes, interleaved, angles, feeds
            )
    return None


def _region(bench: Bench, output: Tensor) -> tuple[Tensor, list[Node]]:
    """The nearest tensor that all the data in `output` passes through, and the nodes between."""
    frontier, nodes = {output}, []
    while len(nodes) < _MOST_NODES:
        if len(frontier) == 1 and len(nodes) > 2:
            return frontier.pop(), nodes
        latest = max(frontier, key=bench.data.__getitem__)
        node = producer(latest)
        if node is None or not (node.is_op(*_ARITHMETIC) or is_move(bench, node)):
            break
        if node.op in ("Add", "Sub", "Concat") and set(node.inputs) - bench.data.keys():
            break
        nodes.append(node)
        frontier -= set(node.outputs)
        frontier |= bench.data.keys() & read_by(node)
    raise Unproved("it is no rotation")


def _measured(
    bench: Bench, source: Tensor, output: Tensor, heads: Heads, pairs: int, interleaved: bool
) -> Angles | None:
    """The angles, if these pairs are rotated. A pair that is (1, 0) becomes (cos, sin)."""
    first, second = _halves(pairs, interleaved)
    angles = {}
    for probe in bench.pair:
        shape = probe.shape(source)
        if shape != probe.shape(output) or not 0 < 2 * pairs <= shape[-1]:
            return None
        units = np.zeros(shape)
        units[..., first] = 1
        turned = heads(probe, source, units)[:, 0]
        if turned.shape[-1] != shape[-1]:
            return None
        cos, sin = angles[probe] = turned[..., first], turned[..., second]
        noise = probe.noise(source)
        expected = rotated(heads(probe, output, noise), cos, sin, interleaved)
        if not agree(heads(probe, source, noise), expected):
            return None
    return angles


def _feeds(bench: Bench, factors: list[Slot], angles: Angles, dtype: np.dtype) -> dict[str, Feed]:
    origins = [origin for factor in factors for origin in _origins(bench, factor)]
    lookups = [
        lookup for slot, repeats in origins if not repeats and (lookup := _lookup(bench, slot))
    ]
    pairs = next(iter(angles.values()))[0].shape[-1]
    takes = [(), (Step("take", (pairs, 1)),), (Step("take", (2 * pairs, 2)),)]

    def gives(index: int, values: Callable[[Probe], np.ndarray]) -> bool:
        try:
            return all(_is_broadcast(values(probe), angles[probe][index]) for probe in bench.pair)
        except (Unproved, ValueError, IndexError):  # a step that does not fit the shape
            return False

    for (cos, positions), (sin, _), take in product(lookups, lookups, takes):
        if all(
            gives(index, _table_reader(Feed(table, take), positions))
            for index, table in enumerate((cos, sin))
        ):
            return _table_feeds(bench, cos, sin, positions, take, dtype)
    # The op takes [batch, tokens, pairs].
    ranks = [(), (Step("unsqueeze", 0),), (Step("squeeze", 1),), (Step("squeeze", 2),)]
    options = [
        Feed(slot, (*rank, *take, *repeats))
        for (slot, repeats), rank, take in product(origins, ranks, takes)
    ]
    feeds = {}
    for index, name in enumerate(("cos", "sin")):
        feed = next((f for f in options if gives(index, partial(Probe.fed, feed=f))), None)
        if feed is None:
            raise Unproved(f"no tensor holds its {name} for each token")
        feeds[name] = bench.as_type(feed, dtype)
    return feeds


def _is_broadcast(given: np.ndarray, whole: np.ndarray) -> bool:
    fits = given.shape in (whole.shape, (1, *whole.shape[1:]))
    return fits and agree(np.broadcast_to(given, whole.shape), whole)


def _table_reader(table: Feed, positions: Slot) -> Callable[[Probe], np.ndarray]:
    return lambda probe: _rows(probe.fed(table), probe.value(positions.tensor))


def _origins(bench: Bench, slot: Slot) -> list[tuple[Slot, tuple[Step, ...]]]:
    """The tensors that a factor is made from, earliest first, each with the arithmetic after it.

    Most graphs double the angles to a head's width before they take the cosine. Starting from
    before that leaves nothing to cut in half again.
    """
    found = [(slot, ())]
    repeats: tuple[Step, ...] = ()
    while (node := producer(slot.tensor)) and slot.tensor not in bench.changed:
        factor = number(bench, node.inputs[1]) if node.is_op("Mul") else None
        if node.is_op("Cos", "Sin") or factor not in (None, 1):
            repeats = (Step("repeat", node), *repeats)
        elif node.is_op("Cast") and repeats:
            break  # the arithmetic must stay in its type
        elif factor is None and not is_move(bench, node):
            break
        slot = Slot(node, 0)
        found.append((slot, repeats))
    return found[::-1]


def _lookup(bench: Bench, slot: Slot) -> tuple[Slot, Slot] | None:
    """The constant table and the positions of a Gather, which may read the table's first rows."""
    gather = producer(slot.tensor)
    if not gather or not gather.is_op("Gather") or gather.attrs.get("axis", 0) != 0:
        return None
    table, is_fixed = Slot(gather, 0), bench.model.constants.is_fixed
    while not is_fixed(table.tensor):
        node = producer(table.tensor)
        if node is None or not (node.is_op("Slice") or is_view(bench, node)):
            return None
        if node.is_op("Slice") and not is_fixed(node.inputs[1]):
            return None
        table = Slot(node, 0)
    is_matrix = len(bench.pair[0].shape(table.tensor)) == 2
    return (table, Slot(gather, 1)) if is_matrix else None


def _table_feeds(
    bench: Bench, cos: Slot, sin: Slot, positions: Slot, take: tuple[Step, ...], dtype: np.dtype
) -> dict[str, Feed]:
    return {
        "cos": bench.as_type(Feed(cos, take), dtype),
        "sin": bench.as_type(Feed(sin, take), dtype),
        "positions": Feed(positions),
    }

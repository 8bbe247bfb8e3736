"""Recognize RoPE by what it computes, and find the cheapest source of its cos and sin."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain, product
from typing import NamedTuple

import numpy as np

from onnxq.analysis.attention.layout_ops import is_move, is_view, number
from onnxq.analysis.attention.records import Conversion, Feed, NodeInput
from onnxq.analysis.probes import Probe, Prober, agree, read_by
from onnxq.analysis.unproved import Unproved
from onnxq.graph import Node, Tensor
from onnxq.graph.ir import producer
from onnxq.graph.ops import MICROSOFT

_ARITHMETIC = ("Mul", "Add", "Sub", "Neg", "Concat")
_MOST_NODES = 40

# The heads [batch, heads, tokens, size] that the attention sees if a tensor has the given values.
Heads = Callable[[Probe, Tensor, np.ndarray], np.ndarray]
Angles = dict[Probe, tuple[np.ndarray, np.ndarray]]  # cos and sin, as [batch, tokens, pairs]


@dataclass(frozen=True, eq=False)
class Rope:
    input: NodeInput
    nodes: list[Node]
    interleaved: bool
    angles: Angles
    feeds: dict[str, Feed]  # cos, sin, and the positions if those are tables

    @property
    def size(self) -> int:
        return 2 * next(iter(self.angles.values()))[0].shape[-1]

    def is_like(self, other: "Rope") -> bool:
        """Equal angles on the probes would not do: two sources may part at a later position."""
        ours, theirs = (
            {name: (feed.source.tensor, feed.conversions) for name, feed in rope.feeds.items()}
            for rope in (self, other)
        )
        return ours == theirs and self.interleaved == other.interleaved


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


def find_rope(prober: Prober, output: Tensor, heads: Heads, dtype: np.dtype) -> Rope | None:
    """The RoPE that makes `output`."""
    node = producer(output)
    try:
        if node and node.op == "RotaryEmbedding" and node.domain in ("", MICROSOFT):
            return _one_node(prober, node, heads, dtype)
        return _spelled_out(prober, output, heads, dtype)
    except Unproved:
        return None


def _one_node(prober: Prober, node: Node, heads: Heads, dtype: np.dtype) -> Rope | None:
    cos, sin, positions = (NodeInput(node, i) for i in ((2, 3, 1) if node.domain else (1, 2, 3)))
    has_tables = node.input(positions.position) is not None
    rows = (Conversion("rows", positions.tensor),) if has_tables else ()
    angles: Angles = {}
    for probe in prober.pair:
        batch, _, tokens, _ = heads(probe, node.outputs[0], probe.noise(node.outputs[0])).shape
        cosines, sines = (probe.fed(Feed(slot, rows)) for slot in (cos, sin))
        if cosines.shape[:-1] not in ((batch, tokens), (1, tokens)):
            return None
        whole = (batch, *cosines.shape[1:])
        angles[probe] = np.broadcast_to(cosines, whole), np.broadcast_to(sines, whole)
    if has_tables:
        feeds = {"cos": Feed(cos), "sin": Feed(sin), "positions": Feed(positions)}
        types = {"cos": dtype, "sin": dtype, "positions": np.dtype(np.int64)}
        feeds = {name: prober.as_type(feed, types[name]) for name, feed in feeds.items()}
    else:
        feeds = _feeds(prober, [cos, sin], angles, dtype)
    interleaved = bool(node.attrs.get("interleaved"))
    return Rope(NodeInput(node, 0), [node], interleaved, angles, feeds)


def _spelled_out(prober: Prober, output: Tensor, heads: Heads, dtype: np.dtype) -> Rope | None:
    source, nodes = _region(prober, output)
    factors = [
        NodeInput(node, position)
        for node in nodes
        for position, tensor in enumerate(node.inputs)
        if node.op == "Mul" and tensor not in prober.activations and number(prober, tensor) is None
    ]
    width = prober.pair[0].shape(factors[0].tensor)[-1] if factors else 0
    for pairs, interleaved in product((width // 2, width), (False, True)):
        angles = _measured(prober, source, output, heads, pairs, interleaved)
        if angles:
            reader = next(node for node in nodes if source in node.inputs)
            feeds = _feeds(prober, factors, angles, dtype)
            return Rope(
                NodeInput(reader, reader.inputs.index(source)), nodes, interleaved, angles, feeds
            )
    return None


def _region(prober: Prober, output: Tensor) -> tuple[Tensor, list[Node]]:
    """The nearest tensor that all the data in `output` passes through, and the nodes between."""
    frontier = {output}
    nodes: list[Node] = []
    while len(nodes) < _MOST_NODES:
        if len(frontier) == 1 and len(nodes) > 2:
            return frontier.pop(), nodes
        latest = max(frontier, key=prober.activations.__getitem__)
        node = producer(latest)
        if node is None or not (node.is_op(*_ARITHMETIC) or is_move(prober, node)):
            break
        if node.op in ("Add", "Sub", "Concat") and set(node.inputs) - prober.activations.keys():
            break
        nodes.append(node)
        frontier -= set(node.outputs)
        frontier |= prober.activations.keys() & read_by(node)
    raise Unproved("it is no rotation")


def _measured(
    prober: Prober, source: Tensor, output: Tensor, heads: Heads, pairs: int, interleaved: bool
) -> Angles | None:
    """The angles, if these pairs are rotated. A pair that is (1, 0) becomes (cos, sin)."""
    first, second = _halves(pairs, interleaved)
    angles = {}
    for probe in prober.pair:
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


class _Origin(NamedTuple):
    """A tensor that a factor is made from."""

    slot: NodeInput
    lookup: tuple[Conversion, ...] = ()  # if it is a table, the step that reads its rows
    arithmetic: tuple[Conversion, ...] = ()  # what is then done to each value, such as the cosine


def _feeds(
    prober: Prober, factors: list[NodeInput], angles: Angles, dtype: np.dtype
) -> dict[str, Feed]:
    """cos and sin as [batch or 1, tokens, pairs]."""
    ways = [_origins(prober, factor) for factor in factors]
    pairs = next(iter(angles.values()))[0].shape[-1]
    ranks = [
        (),
        (Conversion("unsqueeze", 0),),
        (Conversion("squeeze", 1),),
        (Conversion("squeeze", 2),),
    ]
    takes = [(), (Conversion("take", (pairs, 1)),), (Conversion("take", (2 * pairs, 2)),)]

    def holding(index: int) -> tuple[_Origin, Feed]:
        for origin, rank, take in product(chain(*ways), ranks, takes):
            feed = Feed(origin.slot, (*origin.lookup, *rank, *take, *origin.arithmetic))
            if all(_holds(probe, feed, angles[probe][index]) for probe in prober.pair):
                return origin, prober.as_type(feed, dtype)
        raise Unproved("no tensor holds its angles for each token")

    (cos_origin, cos), (sin_origin, sin) = holding(0), holding(1)
    # A further factor, such as a temperature, may be 1 on every probe and grow at long positions.
    sources = {cos_origin.slot.tensor, sin_origin.slot.tensor}
    for factor, way in zip(factors, ways, strict=True):
        is_angle = any(origin.slot.tensor in sources for origin in way)
        if not is_angle and not prober.model.constants.is_fixed(factor.tensor):
            raise Unproved("it has a factor besides cos and sin")
    return {"cos": cos, "sin": sin}


def _holds(probe: Probe, feed: Feed, expected: np.ndarray) -> bool:
    try:
        given = probe.fed(feed)
    except Unproved:
        return False
    fits = given.shape in (expected.shape, (1, *expected.shape[1:]))
    return fits and agree(np.broadcast_to(given, expected.shape), expected)


def _origins(prober: Prober, slot: NodeInput) -> list[_Origin]:
    """Earliest first.

    Most graphs double the angles to a head's width before they take the cosine. Starting from
    before that leaves nothing to cut in half again.
    """
    found = [_Origin(slot)]
    arithmetic: tuple[Conversion, ...] = ()
    while (node := producer(slot.tensor)) and slot.tensor not in prober.changed:
        factor = number(prober, node.inputs[1]) if node.is_op("Mul") else None
        if node.is_op("Cos", "Sin") or factor not in (None, 1):
            arithmetic = (Conversion("repeat", node), *arithmetic)
        elif table := _table(prober, node):
            found.append(_Origin(table, (Conversion("rows", node.inputs[1]),), arithmetic))
            break
        elif node.is_op("Cast", "CastLike") and arithmetic:
            break  # the arithmetic must stay in its type
        elif factor is None and not is_move(prober, node):
            break
        slot = NodeInput(node, 0)
        found.append(_Origin(slot, (), arithmetic))
    return found[::-1]


def _table(prober: Prober, gather: Node) -> NodeInput | None:
    """The constant whose rows a node looks up. Older graphs cut it to length in every layer."""
    if not gather.is_op("Gather") or gather.attrs.get("axis", 0) != 0:
        return None
    table, is_fixed = NodeInput(gather, 0), prober.model.constants.is_fixed
    while not is_fixed(table.tensor):
        node = producer(table.tensor)
        is_cut = node and node.is_op("Slice") and is_fixed(node.inputs[1])
        if node is None or not (is_cut or is_view(prober, node)):
            return None
        table = NodeInput(node, 0)
    return table

"""Recognize RoPE by what it computes, and find the cheapest source of its cos and sin.

The probes give random values both to the heads and to all that the factors are computed from. Only
analytic ops lie between, so what holds for those values holds for all: at any position, and
whatever the graph does to its frequencies at long lengths.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import chain, product
from typing import NamedTuple

import numpy as np

from onnxq.analysis.attention.layout_ops import is_move, is_view, keeps_free_axes, number
from onnxq.analysis.attention.records import Conversion, Feed, NodeInput
from onnxq.analysis.probes import Probe, Prober, agree, read_by
from onnxq.analysis.symbolic.polynomials import Size
from onnxq.analysis.unproved import Unproved
from onnxq.graph import Node, Tensor, ops
from onnxq.graph.ir import producer

_ROTATION_OPS = ("Mul", "Add", "Sub", "Neg", "Concat")
_ANALYTIC_OPS = ("Mul", "Add", "Sub", "Neg", "Cos", "Sin")
_MOST_NODES = 40
_ANGLE_SPREAD = 100  # large, so that a factor which grows slowly with the position shows

Values = Mapping[Tensor, np.ndarray]
Angles = dict[Probe, tuple[np.ndarray, np.ndarray]]  # cos and sin, as [batch, tokens, pairs]


class Heads(NamedTuple):
    """The queries or keys that RoPE's output becomes."""

    batch: Size
    tokens: Size
    dtype: np.dtype
    # As [batch, heads, tokens, size], if some tensors have the given values.
    compute: Callable[[Probe, Values], np.ndarray]


@dataclass(frozen=True, eq=False)
class Rope:
    input: NodeInput
    nodes: list[Node]
    interleaved: bool
    size: int  # how many of a head's values it turns
    feeds: dict[str, Feed]  # cos, sin, and the positions if those are tables

    def is_like(self, other: "Rope") -> bool:
        """Equal angles on the probes would not do: two sources may part at a later position."""
        ours, theirs = (
            {name: (feed.source.tensor, feed.conversions) for name, feed in rope.feeds.items()}
            for rope in (self, other)
        )
        return ours == theirs and self.interleaved == other.interleaved

    def rotate(self, heads: np.ndarray, probe: Probe) -> np.ndarray:
        """As the op would, with the probe's own angles."""
        cos, sin = probe.fed(self.feeds["cos"]), probe.fed(self.feeds["sin"])
        if "positions" in self.feeds:
            positions = probe.fed(self.feeds["positions"])
            cos, sin = cos[positions], sin[positions]
        return _rotated(heads, cos, sin, self.interleaved)


def _rotated(heads: np.ndarray, cos: np.ndarray, sin: np.ndarray, interleaved: bool) -> np.ndarray:
    first, second = _halves(cos.shape[-1], interleaved)
    cos, sin, result = cos[:, None], sin[:, None], heads.copy()
    result[..., first] = heads[..., first] * cos - heads[..., second] * sin
    result[..., second] = heads[..., second] * cos + heads[..., first] * sin
    return result


def _halves(pairs: int, interleaved: bool) -> tuple[slice, slice]:
    if interleaved:
        return slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    return slice(0, pairs), slice(pairs, 2 * pairs)


class _Origin(NamedTuple):
    """A tensor that a factor is made from."""

    source: NodeInput
    arithmetic: tuple[Conversion, ...] = ()  # what is done to each value, such as the cosine
    lookup: Feed | None = None  # gives the same tensor from a whole table


def _looks_up_rows(prober: Prober, node: Node) -> bool:
    is_gather = node.is_op("Gather") and node.attrs.get("axis", 0) == 0
    return is_gather and prober.model.constants.is_fixed(node.inputs[0])


class Ropes:
    """Keeps its random angles, since the layers of a model share their cos and sin."""

    def __init__(self, prober: Prober) -> None:
        self._prober, self._symbolic = prober, prober.symbolic
        self._random = np.random.default_rng(0)
        self._made_up: dict[Probe, dict[Tensor, np.ndarray]] = {probe: {} for probe in prober.pair}
        self._equal_columns: dict[Tensor, list[int]] = {}

    def find(self, output: Tensor, heads: Heads) -> Rope | None:
        """The RoPE that makes `output`."""
        node = producer(output)
        try:
            if node and node.op == "RotaryEmbedding" and node.domain in ("", ops.MICROSOFT):
                return self._one_node(node, heads)
            return self._spelled_out(output, heads)
        except Unproved:
            return None

    def _one_node(self, node: Node, heads: Heads) -> Rope | None:
        cos, sin, positions = (
            NodeInput(node, i) for i in ((2, 3, 1) if node.domain else (1, 2, 3))
        )
        size = 2 * self._prober.pair[0].shape(cos.tensor)[-1]
        if node.attrs.get("rotary_embedding_dim", 0) not in (0, size):
            return None
        if node.input(positions.position):
            if not self._is_by_token(self._symbolic.shape(positions.tensor), heads):
                return None
            feeds = {
                "cos": self._prober.as_type(Feed(cos), heads.dtype),
                "sin": self._prober.as_type(Feed(sin), heads.dtype),
                "positions": self._prober.as_type(Feed(positions), np.dtype(np.int64)),
            }
        else:
            angles = {
                probe: (self._make_up(cos.tensor, probe), self._make_up(sin.tensor, probe))
                for probe in self._prober.pair
            }
            feeds = self._feeds([cos, sin], angles, heads)
        return Rope(NodeInput(node, 0), [node], bool(node.attrs.get("interleaved")), size, feeds)

    def _spelled_out(self, output: Tensor, heads: Heads) -> Rope | None:
        prober = self._prober
        source, nodes = self._region(output)
        factors = [
            NodeInput(node, position)
            for node in nodes
            for position, tensor in enumerate(node.inputs)
            if node.op == "Mul"
            and tensor not in prober.activations
            and number(prober, tensor) is None
        ]
        if not factors or self._symbolic.shape(source) != self._symbolic.shape(output):
            return None
        for factor, probe in product(factors, prober.pair):
            self._make_up(factor.tensor, probe)
        width = max((1, *prober.pair[0].shape(factor.tensor))[-1] for factor in factors)
        for pairs, interleaved in product((width // 2, width), (False, True)):
            if angles := self._measured(source, output, heads, pairs, interleaved):
                reader = next(node for node in nodes if source in node.inputs)
                entry = NodeInput(reader, reader.inputs.index(source))
                return Rope(
                    entry, nodes, interleaved, 2 * pairs, self._feeds(factors, angles, heads)
                )
        return None

    def _region(self, output: Tensor) -> tuple[Tensor, list[Node]]:
        """The nearest activation that all of `output` is computed from, and the nodes between."""
        activations = self._prober.activations
        frontier = {output}
        nodes: list[Node] = []
        while len(nodes) < _MOST_NODES and output in activations:
            if len(frontier) == 1 and len(nodes) > 2:
                return frontier.pop(), nodes
            node = producer(max(frontier, key=activations.__getitem__))
            if node is None or not (node.is_op(*_ROTATION_OPS) or is_move(self._prober, node)):
                break
            if node.op in ("Add", "Sub", "Concat") and set(node.inputs) - activations.keys():
                break
            nodes.append(node)
            frontier -= set(node.outputs)
            frontier |= (
                activations.keys() & read_by(node)[: None if node.op in _ROTATION_OPS else 1]
            )
        raise Unproved("it is no rotation")

    def _measured(
        self, source: Tensor, output: Tensor, heads: Heads, pairs: int, interleaved: bool
    ) -> Angles | None:
        """The angles, if these pairs are rotated. A pair that is (1, 0) becomes (cos, sin)."""
        first, second = _halves(pairs, interleaved)
        angles = {}
        for probe, made_up in self._made_up.items():
            shape = probe.shape(source)
            if not 0 < 2 * pairs <= shape[-1]:
                return None
            units = np.zeros(shape)
            units[..., first] = 1
            turned = heads.compute(probe, made_up | {source: units})[:, 0]
            if turned.shape[-1] != shape[-1]:
                return None
            cos, sin = angles[probe] = turned[..., first], turned[..., second]
            noise = probe.noise(source)
            expected = _rotated(heads.compute(probe, {output: noise}), cos, sin, interleaved)
            if not agree(heads.compute(probe, made_up | {source: noise}), expected):
                return None
        return angles

    def _make_up(self, tensor: Tensor, probe: Probe) -> np.ndarray:
        """A factor's value, with random values where the analytic ops behind it begin."""
        made_up = self._made_up[probe]
        pending = [tensor]
        while pending:
            current = pending[-1]
            is_constant = self._symbolic.constant(current) is not None
            operands = [] if is_constant else self._analytic_operands(current)
            if missing := [operand for operand in operands if operand not in made_up]:
                pending += missing
                continue
            pending.pop()
            if current in made_up:
                continue
            if operands:
                made_up[current] = probe.recomputed(current, {t: made_up[t] for t in operands})
            elif is_constant:
                made_up[current] = probe.value(current)
            else:
                made_up[current] = self._noise(current, probe)
        return made_up[tensor]

    def _analytic_operands(self, tensor: Tensor) -> list[Tensor]:
        node = producer(tensor)
        if node is None or tensor in self._prober.changed or tensor in self._prober.activations:
            return []
        if node.is_op(*_ANALYTIC_OPS) or (
            node.is_op("Concat") and keeps_free_axes(self._prober, node)
        ):
            return list(node.inputs)
        return node.inputs[:1] if node.is_op("Expand") or is_move(self._prober, node) else []

    def _noise(self, tensor: Tensor, probe: Probe) -> np.ndarray:
        """Random values. If they stand for rows of a table, its equal columns stay equal."""
        noise = self._random.standard_normal(probe.noise(tensor).shape) * _ANGLE_SPREAD
        table = self._table_behind(tensor)
        if table is None:
            return noise
        if table not in self._equal_columns:
            values = self._prober.model.constants.value(table)
            first: dict[bytes, int] = {}
            columns = enumerate(np.moveaxis(values, -1, 0))
            self._equal_columns[table] = [first.setdefault(c.tobytes(), i) for i, c in columns]
        return noise[..., self._equal_columns[table]]

    def _table_behind(self, tensor: Tensor) -> Tensor | None:
        """The constant of which each row of this tensor is a whole row."""
        shape = self._symbolic.shape
        width = shape(tensor)[-1:]
        while not self._prober.model.constants.is_fixed(tensor):
            node = producer(tensor)
            if node is None or not width or shape(node.inputs[0])[-1:] != width:
                return None
            last = len(shape(node.inputs[0])) - 1
            if node.is_op("Gather"):
                keeps_rows = node.attrs.get("axis", 0) not in (-1, last)
            elif node.is_op("Slice"):
                keeps_rows = last not in self._symbolic.elements.spans(node)
            else:
                keeps_rows = is_view(self._prober, node)
            if not keeps_rows:
                return None
            tensor = node.inputs[0]
        return tensor

    def _is_by_token(self, leading: tuple[Size, ...], heads: Heads) -> bool:
        asked = tuple(map(self._symbolic.asked_length, leading))
        return asked in ((heads.batch, heads.tokens), (1, heads.tokens))

    def _feeds(self, factors: list[NodeInput], angles: Angles, heads: Heads) -> dict[str, Feed]:
        """cos and sin as [batch or 1, tokens, pairs]."""
        origins = list(chain.from_iterable(map(self._origins, factors)))
        pairs = next(iter(angles.values()))[0].shape[-1]
        takes = [(), (Conversion("take", (pairs, 1)),), (Conversion("take", (2 * pairs, 2)),)]

        def holds(origin: _Origin, conversions: tuple[Conversion, ...], which: int) -> bool:
            for probe, expected in angles.items():
                given = probe.converted(self._make_up(origin.source.tensor, probe), conversions)
                if given.shape[-1] != pairs or not agree(
                    *np.broadcast_arrays(given, expected[which])
                ):
                    return False
            return True

        def feed_of(which: int) -> Feed:
            for origin in origins:
                for rank, take in product(self._to_three_axes(origin.source.tensor, heads), takes):
                    conversions = (*rank, *take, *origin.arithmetic)
                    if holds(origin, conversions, which):
                        feed = (origin.lookup or Feed(origin.source)).then(*conversions)
                        return self._prober.as_type(feed, heads.dtype)
            raise Unproved("no tensor holds its angles for each token")

        return {"cos": feed_of(0), "sin": feed_of(1)}

    def _to_three_axes(self, tensor: Tensor, heads: Heads) -> list[tuple[Conversion, ...]]:
        """The ways to bring a tensor to [batch or 1, tokens, some width]."""
        leading = self._symbolic.shape(tensor)[:-1]
        ways = {(): leading, (Conversion("unsqueeze", 0),): (1, *leading)}
        for axis in (1, 2):
            if leading[axis : axis + 1] == (1,):
                ways[Conversion("squeeze", axis),] = leading[:axis] + leading[axis + 1 :]
        return [way for way, shape in ways.items() if self._is_by_token(shape, heads)]

    def _origins(self, factor: NodeInput) -> list[_Origin]:
        """Earliest first.

        Most graphs double the angles to a head's width before they take the cosine. Starting from
        before that leaves nothing to cut in half again.
        """
        prober, source = self._prober, factor
        found = [_Origin(source)]
        arithmetic: tuple[Conversion, ...] = ()
        while (node := producer(source.tensor)) and source.tensor not in prober.changed:
            scale = number(prober, node.inputs[1]) if node.is_op("Mul") else None
            if node.is_op("Cos", "Sin") or scale not in (None, 1):
                arithmetic = (Conversion("repeat", node), *arithmetic)
            elif _looks_up_rows(prober, node):
                lookup = Feed(NodeInput(node, 0), (Conversion("rows", node.inputs[1]),))
                found.append(_Origin(source, arithmetic, lookup))
                break
            elif node.is_op(*ops.CASTS) and arithmetic:
                break  # the arithmetic must stay in its type
            elif scale is None and not is_move(prober, node):
                break
            source = NodeInput(node, 0)
            found.append(_Origin(source, arithmetic))
        return found[::-1]

"""Trace the query, key and value back from the dot product to where the op will read them.

A path passes layout ops and constant factors, the KV cache, RoPE and a norm of each head. The op
starts at the earliest tensor from which it computes the same heads as the graph. Whatever lies
before that tensor stays in the graph.

In cross-attention the keys and values have a length of their own, and the op takes them by head.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from onnxq.analysis.attention.layout_ops import (
    is_copy,
    is_move,
    moves_after,
    scaling,
    value_readers,
)
from onnxq.analysis.attention.records import Conversion, Feed, NodeInput
from onnxq.analysis.attention.rope import Heads, Rope, Ropes, Values
from onnxq.analysis.attention.scores import HeadView, Sdpa
from onnxq.analysis.norms import Norm, find_norm
from onnxq.analysis.probes import Probe, Prober, agree
from onnxq.analysis.symbolic.polynomials import Size
from onnxq.analysis.unproved import MISFITS, Unproved
from onnxq.graph import Node, Tensor
from onnxq.graph.ir import producer

QUERY, KEY, VALUE = range(3)
_MERGED: tuple[int, ...] = (0, 1, 2, 3)  # [batch, tokens, heads, size]
_BY_HEAD: tuple[int, ...] = (0, 2, 1, 3)  # from [batch, heads, tokens, size] to that, and back


class Context(NamedTuple):
    """The attention's result, and the sizes that it shows."""

    tensor: Tensor
    conversions: tuple[Conversion, ...]  # from the op's output to the tensor
    nodes: list[Node]  # from the dot product to the tensor
    dtype: np.dtype  # the op's
    batch: Size
    tokens: Size
    heads: int
    size: int
    order: tuple[int, ...]

    def rows(self, probe: Probe) -> tuple[int, int]:
        """The batch and the tokens on a probe."""
        shape = probe.shape(self.tensor)
        return shape[0], shape[self.order[1]]


@dataclass(frozen=True)
class QkvPath:
    """A tensor where the op might start, and what the graph does to it on the way to `end`."""

    source: NodeInput
    end: Tensor
    view: HeadView  # for `end`
    nodes: tuple[Node, ...] = ()
    scale: float = 1.0
    rope: Rope | None = None
    norm: Norm | None = None
    # Known once it is proved.
    heads: int = 0
    packed: bool = False  # the source holds the query, key and value
    conversions: tuple[Conversion, ...] = ()

    @property
    def feed(self) -> Feed:
        return Feed(self.source, self.conversions)


def find_context(prober: Prober, sdpa: Sdpa) -> Context:
    """The last tensor after the attention that is [batch, tokens, width], split by head or not."""
    moved, first = list(moves_after(prober, sdpa.context)), prober.pair[0]
    size = sdpa.views[3](first.noise(sdpa.context), first).shape[-1]
    dtype = _working_type(prober, sdpa)
    for count, tensor in reversed(list(enumerate(moved))):
        result_type, shape = first.type(tensor)
        for order in _orders(len(shape)):
            rows = _rows(prober, tensor, order)
            if rows and (heads := _merged_heads(prober, sdpa, tensor, order, size)):
                back = tuple(order.index(axis) for axis in _MERGED)
                split = (Conversion("reshape", (0, 0, heads, size)), *_transposed(back))
                conversions = split if len(shape) == 4 else ()
                conversions += (Conversion("cast", result_type),) if result_type != dtype else ()
                nodes = [t.inputs[0] for t in moved[1 : count + 1]]
                return Context(tensor, conversions, nodes, dtype, *rows, heads, size, order)
    raise Unproved("its result never takes the shape [batch, tokens, heads × size]")


def _rows(prober: Prober, tensor: Tensor, order: tuple[int, ...]) -> tuple[Size, Size] | None:
    """The batch and the tokens, if the other axes are fixed and the probes can tell all apart."""
    shape = prober.symbolic.shape(tensor)
    free = {axis for axis, length in enumerate(shape) if not isinstance(length, int)}
    # An axis of length 1 can be moved anywhere without a trace.
    is_shown = any(all(probe.shape(tensor)[axis] > 1 for axis in free) for probe in prober.pair)
    return (shape[0], shape[order[1]]) if is_shown and free <= set(order[:2]) else None


def _working_type(prober: Prober, sdpa: Sdpa) -> np.dtype:
    """That of the values, before any Cast that a graph puts in to mix them more exactly."""
    values = sdpa.operands[-1].tensor
    while (node := producer(values)) and values not in prober.changed and is_move(prober, node):
        values = node.inputs[0]
    return prober.pair[0].type(values).dtype


def _orders(rank: int) -> list[tuple[int, ...]]:
    """The permutations that might bring a tensor's axes into the merged order."""
    return {3: [_MERGED], 4: [_MERGED, _BY_HEAD, (0, 3, 1, 2)]}.get(rank, [])


def _transposed(order: tuple[int, ...]) -> tuple[Conversion, ...]:
    return () if order == _MERGED else (Conversion("transpose", order),)


def _to_merged(rank: int, order: tuple[int, ...], heads: int, size: int) -> tuple[Conversion, ...]:
    """The steps to [batch, tokens, heads × size]."""
    return (*_transposed(order), Conversion("reshape", (0, 0, heads * size))) if rank == 4 else ()


def _to_heads(rank: int, order: tuple[int, ...], heads: int, size: int) -> tuple[Conversion, ...]:
    """The steps to [batch, heads, tokens, size]."""
    split = (Conversion("reshape", (0, 0, heads, size)),) if rank == 3 else ()
    return *split, *_transposed(tuple(order[axis] for axis in _BY_HEAD))


def _merged_heads(
    prober: Prober, sdpa: Sdpa, tensor: Tensor, order: tuple[int, ...], size: int
) -> int | None:
    counts = set()
    for probe in prober.pair:
        noise = probe.noise(sdpa.context)
        result = probe.value(tensor, {sdpa.context: noise})
        heads = _as_heads(result, order, size)
        stack = sdpa.views[3](noise, probe)
        if heads is None or not agree(heads.reshape(-1, *heads.shape[2:]), stack):
            return None
        counts.add(heads.shape[1])
    return counts.pop() if len(counts) == 1 else None


def _as_heads(array: np.ndarray, order: tuple[int, ...], size: int) -> np.ndarray | None:
    """[batch, heads, tokens, size], where `order` would bring four axes into the merged order."""
    array = array.transpose(order) if array.ndim == 4 else array
    if array[0, 0].size % size or (array.ndim == 4 and array.shape[3] != size):
        return None
    return array.reshape(*array.shape[:2], -1, size).swapaxes(1, 2)


class QkvPaths:
    def __init__(
        self, prober: Prober, ropes: Ropes, sdpa: Sdpa, context: Context, *, cross: bool = False
    ) -> None:
        self.prober, self._ropes, self.sdpa, self.context = prober, ropes, sdpa, context
        self._cross = cross

    def start(self, role: int) -> QkvPath:
        operand = self.sdpa.operands[role]
        return QkvPath(operand, operand.tensor, self.sdpa.views[role])

    def through_cache(self, role: int) -> tuple[QkvPath, Node] | None:
        """If the attention reads Concat(past, new): the path from there, and the Concat."""
        *_, path = self.trace_back(self.start(role), role, may_scale=role == KEY)
        join = producer(path.source.tensor)
        if not join or not join.is_op("Concat") or len(join.inputs) != 2:
            return None
        past = self.past_of(join).tensor
        if past not in self.prober.inputs.pasts or join.attrs["axis"] not in (2, -2):
            return None
        for probe in self.prober.pair:
            noise = probe.noise(join.outputs[0])
            if not self._reaches_end(path, probe, noise, noise):
                return None
        return path, join

    def past_of(self, join: Node) -> NodeInput:
        """What a Concat appends to. torch may first join it to an empty cache, which copies it."""
        tensor = join.inputs[0]
        copy = producer(tensor)
        is_private = not tensor.is_output and tensor not in self.prober.changed
        if copy and is_copy(copy) and is_private and value_readers(tensor) == [join]:
            return NodeInput(copy, 0)
        return NodeInput(join, 0)

    def trace_back(
        self, path: QkvPath, role: int, *, may_scale: bool, rope: bool = False, norm: bool = False
    ) -> list[QkvPath]:
        found = [path]
        while path.source.tensor not in self.prober.changed:
            tensor = path.source.tensor
            if (node := producer(tensor)) is None:
                break
            scaled = scaling(self.prober, node) if may_scale and not path.norm else None
            may_turn = role != VALUE and not path.norm
            if is_move(self.prober, node):
                path = replace(path, source=NodeInput(node, 0), nodes=(*path.nodes, node))
            elif scaled:
                nodes = (*path.nodes, node)
                path = replace(path, source=scaled[0], nodes=nodes, scale=path.scale * scaled[1])
            elif rope and may_turn and not path.rope and (turn := self._rope(path)):
                path = replace(path, source=turn.input, nodes=(*path.nodes, *turn.nodes), rope=turn)
            elif norm and may_turn and (normed := self._head_norm(tensor)):
                nodes = (*path.nodes, *normed.nodes)
                path = replace(path, source=NodeInput(*normed.entry), nodes=nodes, norm=normed)
            else:
                break
            found.append(path)
        return found

    def earliest(self, paths: list[QkvPath], role: int, packed: bool) -> QkvPath | None:
        """The longest of these paths for which the op would compute what the graph does."""
        proved = (self._proved(path, role, packed) for path in reversed(paths))
        return next(filter(None, proved), None)

    def earliest_by_head(self, paths: list[QkvPath], role: int) -> QkvPath | None:
        """For cross-attention: one whose source the op reads as it is, or else the longest."""
        slots, shape = self.sdpa.slots(self.prober), self.prober.symbolic.shape
        # A probe gives made-up values only to activations.
        paths = [path for path in paths if path.source.tensor in self.prober.activations]
        by_head = [
            path for path in paths if shape(path.source.tensor)[2:] == (slots, self.context.size)
        ]
        return self.earliest(by_head, role, False) or self.earliest(paths, role, False)

    def _rope(self, path: QkvPath) -> Rope | None:
        context = self.context

        def compute(probe: Probe, given: Values) -> np.ndarray:
            stack = path.view(probe.value(path.end, given), probe) / path.scale
            batch, tokens = context.rows(probe)
            if len(stack) % batch or stack.shape[1] != tokens:
                raise Unproved("these are not the queries' tokens")
            return stack.reshape(batch, -1, *stack.shape[1:])

        heads = Heads(context.batch, context.tokens, context.dtype, compute)
        return self._ropes.find(path.source.tensor, heads)

    def _head_norm(self, tensor: Tensor) -> Norm | None:
        norm = find_norm(self.prober.model, tensor, self.context.dtype)
        if not norm or norm.kind != "rms" or norm.skip or norm.shift.any():
            return None
        return norm if self.prober.pair[0].shape(tensor)[-1] == self.context.size else None

    def _proved(self, path: QkvPath, role: int, packed: bool) -> QkvPath | None:
        prober, source = self.prober, path.source.tensor
        dtype, shape = prober.pair[0].type(source)
        if dtype != self.context.dtype or (packed and len(shape) != 3):
            return None
        if not prober.is_read_alike(source, {*path.nodes, path.source.node}):
            return None
        context, is_crossed = self.context, self._cross and role != QUERY
        tokens = self.sdpa.slots(prober) if is_crossed else context.tokens
        convert = _to_heads if is_crossed else _to_merged
        for order in _orders(len(shape)):
            if _rows(prober, source, order) != (context.batch, tokens):
                continue
            counts = (self._count(path, probe, order, role, packed) for probe in prober.pair)
            if (heads := next(counts)) and heads == next(counts):
                conversions = convert(len(shape), order, heads, context.size)
                return replace(path, heads=heads, packed=packed, conversions=conversions)
        return None

    def _count(
        self, path: QkvPath, probe: Probe, order: tuple[int, ...], role: int, packed: bool
    ) -> int:
        """How many heads the source has in this layout, or 0 if it does not have the layout."""
        context, noise = self.context, probe.noise(path.source.tensor)
        heads = _as_heads(noise, order, context.size)
        if heads is not None and packed:
            kv_heads, odd = divmod(heads.shape[1] - context.heads, 2)
            parts = np.split(heads, [context.heads, context.heads + kv_heads], axis=1)
            heads = parts[role] if kv_heads > 0 and not odd else None
        if heads is None or (role == QUERY and heads.shape[1] != context.heads):
            return 0
        if path.norm:
            mean_square = np.mean(heads * heads, axis=-1, keepdims=True)
            heads = heads / np.sqrt(mean_square + path.norm.epsilon) * path.norm.gain
        if path.rope:
            if path.rope.size > context.size:
                return 0
            try:
                heads = path.rope.rotate(heads, probe)
            except (Unproved, *MISFITS):
                return 0
        return heads.shape[1] if self._reaches_end(path, probe, noise, heads) else 0

    def _reaches_end(
        self, path: QkvPath, probe: Probe, values: np.ndarray, heads: np.ndarray
    ) -> bool:
        """Whether the graph turns the source's values into these heads, repeated for GQA."""
        try:
            stack = path.view(probe.value(path.end, {path.source.tensor: values}), probe)
        except Unproved:
            return False
        batch, count = heads.shape[:2]
        is_grouped = (
            batch * self.context.heads % len(stack) == 0 and len(stack) % (batch * count) == 0
        )
        if batch != self.context.rows(probe)[0] or not is_grouped:
            return False
        repeated = np.repeat(heads, len(stack) // (batch * count), axis=1)
        return agree(stack, repeated.reshape(-1, *heads.shape[2:]) * path.scale)

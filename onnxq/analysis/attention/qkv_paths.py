"""Follow the query, key and value back from the core to where the op will read them.

The way back passes moves and scales, then the cache, RoPE and a norm of each head. The earliest
tensor on it is taken for which the probes show that the op computes what the core saw. Whatever
lies before that tensor stays in the graph.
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
from onnxq.analysis.attention.records import Feed, Slot, Step, Unproved
from onnxq.analysis.attention.rope import Rope, find_rope, rotated
from onnxq.analysis.attention.scores import Core, Stack
from onnxq.analysis.norms import Norm, find_norm
from onnxq.analysis.probes import Probe, Prober, agree
from onnxq.graph import Node, Tensor
from onnxq.graph.ir import producer

QUERY, KEY, VALUE = range(3)
_MERGED: tuple[int, ...] = (0, 1, 2, 3)  # [batch, tokens, heads, size]


class Context(NamedTuple):
    """The attention's result, and the sizes that it shows."""

    tensor: Tensor
    steps: tuple[Step, ...]  # from the op's output to the tensor
    nodes: list[Node]  # from the core to the tensor
    dtype: np.dtype  # the op's
    heads: int
    size: int
    order: tuple[int, ...]

    def rows(self, probe: Probe) -> tuple[int, int]:
        """The batch and the tokens."""
        shape = probe.shape(self.tensor)
        return shape[0], shape[self.order[1]]


@dataclass(frozen=True)
class Arm:
    """A tensor on the way back, and what is done to it before it reaches `end`."""

    source: Slot
    end: Tensor
    stack: Stack  # for `end`
    nodes: tuple[Node, ...] = ()
    scale: float = 1.0
    rope: Rope | None = None
    norm: Norm | None = None
    # Known once it is proved.
    heads: int = 0
    packed: bool = False  # the source holds the query, key and value
    steps: tuple[Step, ...] = ()

    @property
    def feed(self) -> Feed:
        return Feed(self.source, self.steps)


def find_context(bench: Prober, core: Core) -> Context:
    """The last tensor after the core that is [batch, tokens, width], or has those heads apart."""
    moved, first = list(moves_after(bench, core.context)), bench.pair[0]
    size = core.stacks[3](first.noise(core.context), first).shape[-1]
    dtype = _working_type(bench, core)
    for count, tensor in reversed(list(enumerate(moved))):
        result_type, shape = first.type(tensor)
        for order in _orders(len(shape)):
            if heads := _merged_heads(bench, core, tensor, order, size):
                back = tuple(order.index(axis) for axis in _MERGED)
                split = (Step("reshape", (0, 0, heads, size)), *_transposed(back))
                steps = split if len(shape) == 4 else ()
                steps += (Step("cast", result_type),) if result_type != dtype else ()
                nodes = [t.inputs[0] for t in moved[1 : count + 1]]
                return Context(tensor, steps, nodes, dtype, heads, size, order)
    raise Unproved("its result never takes the shape [batch, tokens, heads × size]")


def _working_type(bench: Prober, core: Core) -> np.dtype:
    """That of the values, before any Cast that a graph puts in to mix them more exactly."""
    values = core.operands[-1].tensor
    while (node := producer(values)) and values not in bench.changed and is_move(bench, node):
        values = node.inputs[0]
    return bench.pair[0].type(values).dtype


def _orders(rank: int) -> list[tuple[int, ...]]:
    """The permutations that might bring a tensor's axes into the merged order."""
    return {3: [_MERGED], 4: [_MERGED, (0, 2, 1, 3), (0, 3, 1, 2)]}.get(rank, [])


def _transposed(order: tuple[int, ...]) -> tuple[Step, ...]:
    return () if order == _MERGED else (Step("transpose", order),)


def _merged_heads(
    bench: Prober, core: Core, tensor: Tensor, order: tuple[int, ...], size: int
) -> int | None:
    counts = set()
    for probe in bench.pair:
        noise = probe.noise(core.context)
        result = probe.value(tensor, {core.context: noise})
        heads = _as_heads(result, order, size)
        stack = core.stacks[3](noise, probe)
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


class Arms:
    def __init__(self, bench: Prober, core: Core, context: Context) -> None:
        self.bench, self.core, self.context = bench, core, context

    def start(self, role: int) -> Arm:
        operand = self.core.operands[role]
        return Arm(operand, operand.tensor, self.core.stacks[role])

    def through_cache(self, role: int) -> tuple[Arm, Node] | None:
        """If the core reads Concat(past, new): the way to that, and the Concat."""
        *_, arm = self.way_back(self.start(role), role, may_scale=role == KEY)
        join = producer(arm.source.tensor)
        if not join or not join.is_op("Concat") or len(join.inputs) != 2:
            return None
        past = self.past_of(join).tensor
        if past not in self.bench.inputs.pasts or join.attrs["axis"] not in (2, -2):
            return None
        for probe in self.bench.pair:
            noise = probe.noise(join.outputs[0])
            if not self._sees(arm, probe, noise, noise):
                return None
        return arm, join

    def past_of(self, join: Node) -> Slot:
        """What a Concat appends to. torch may first join it to an empty cache, which copies it."""
        tensor = join.inputs[0]
        copy = producer(tensor)
        is_private = not tensor.is_output and tensor not in self.bench.changed
        if copy and is_copy(copy) and is_private and value_readers(tensor) == [join]:
            return Slot(copy, 0)
        return Slot(join, 0)

    def way_back(
        self, arm: Arm, role: int, *, may_scale: bool, rope: bool = False, norm: bool = False
    ) -> list[Arm]:
        found = [arm]
        while (node := producer(tensor := arm.source.tensor)) and tensor not in self.bench.changed:
            scaled = scaling(self.bench, node) if may_scale and not arm.norm else None
            may_turn = role != VALUE and not arm.norm
            if is_move(self.bench, node):
                arm = replace(arm, source=Slot(node, 0), nodes=(*arm.nodes, node))
            elif scaled:
                nodes = (*arm.nodes, node)
                arm = replace(arm, source=scaled[0], nodes=nodes, scale=arm.scale * scaled[1])
            elif rope and may_turn and not arm.rope and (turn := self._rope(arm)):
                arm = replace(arm, source=turn.input, nodes=(*arm.nodes, *turn.nodes), rope=turn)
            elif norm and may_turn and (normed := self._head_norm(tensor)):
                nodes = (*arm.nodes, *normed.nodes)
                arm = replace(arm, source=Slot(*normed.entry), nodes=nodes, norm=normed)
            else:
                break
            found.append(arm)
        return found

    def earliest(self, way: list[Arm], role: int, packed: bool) -> Arm | None:
        """The first tensor on a way from which the op would compute what the graph does."""
        return next(filter(None, (self._proved(arm, role, packed) for arm in way[::-1])), None)

    def _rope(self, arm: Arm) -> Rope | None:
        def heads(probe: Probe, tensor: Tensor, values: np.ndarray) -> np.ndarray:
            stack = arm.stack(probe.value(arm.end, {tensor: values}), probe) / arm.scale
            batch, tokens = self.context.rows(probe)
            if len(stack) % batch or stack.shape[1] != tokens:
                raise Unproved("these are not the queries' tokens")
            return stack.reshape(batch, -1, *stack.shape[1:])

        return find_rope(self.bench, arm.source.tensor, heads, self.context.dtype)

    def _head_norm(self, tensor: Tensor) -> Norm | None:
        norm = find_norm(self.bench.model, tensor, self.context.dtype)
        if not norm or norm.kind != "rms" or norm.skip or norm.shift.any():
            return None
        return norm if self.bench.pair[0].shape(tensor)[-1] == self.context.size else None

    def _proved(self, arm: Arm, role: int, packed: bool) -> Arm | None:
        bench, source = self.bench, arm.source.tensor
        dtype, shape = bench.pair[0].type(source)
        if dtype != self.context.dtype or (packed and len(shape) != 3):
            return None
        if not bench.is_read_alike(source, {*arm.nodes, arm.source.node}):
            return None
        for order in _orders(len(shape)):
            counts = (self._count(arm, probe, order, role, packed) for probe in bench.pair)
            if (heads := next(counts)) and heads == next(counts):
                merge = (*_transposed(order), Step("reshape", (0, 0, heads * self.context.size)))
                steps = merge if len(shape) == 4 else ()
                return replace(arm, heads=heads, packed=packed, steps=steps)
        return None

    def _count(
        self, arm: Arm, probe: Probe, order: tuple[int, ...], role: int, packed: bool
    ) -> int:
        """How many heads the source has in this layout, or 0 if it does not have the layout."""
        context, shape = self.context, probe.shape(arm.source.tensor)
        if (shape[order[0]], shape[order[1]]) != context.rows(probe):
            return 0
        noise = probe.noise(arm.source.tensor)
        heads = _as_heads(noise, order, context.size)
        if heads is not None and packed:
            kv_heads, odd = divmod(heads.shape[1] - context.heads, 2)
            parts = np.split(heads, [context.heads, context.heads + kv_heads], axis=1)
            heads = parts[role] if kv_heads > 0 and not odd else None
        if heads is None or (role == QUERY and heads.shape[1] != context.heads):
            return 0
        if arm.norm:
            mean_square = np.mean(heads * heads, axis=-1, keepdims=True)
            heads = heads / np.sqrt(mean_square + arm.norm.epsilon) * arm.norm.gain
        if arm.rope:
            if arm.rope.size > context.size:
                return 0
            heads = rotated(heads, *arm.rope.angles[probe], arm.rope.interleaved)
        return heads.shape[1] if self._sees(arm, probe, noise, heads) else 0

    def _sees(self, arm: Arm, probe: Probe, values: np.ndarray, heads: np.ndarray) -> bool:
        """Whether the source's values reach the arm's end as these heads, each for its group."""
        try:
            stack = arm.stack(probe.value(arm.end, {arm.source.tensor: values}), probe)
        except Unproved:
            return False
        batch, count = heads.shape[:2]
        is_grouped = batch * self.context.heads % len(stack) == len(stack) % (batch * count) == 0
        if batch != self.context.rows(probe)[0] or not is_grouped:
            return False
        repeated = np.repeat(heads, len(stack) // (batch * count), axis=1)
        return agree(stack, repeated.reshape(-1, *heads.shape[2:]) * arm.scale)

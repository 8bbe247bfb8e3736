"""Run a graph on made-up inputs, without its weights, to learn what a part of it means.

A probe knows the type of nearly every tensor. It knows the value of those that no product by a
weight lies behind, such as masks and angles, and can follow values of its own through the rest.
"""

import math
from collections.abc import Container, Iterable, Mapping
from functools import cached_property
from typing import NamedTuple, TypeGuard

import numpy as np
from onnx import helper

from onnxq.graph import Model, Node, Tensor
from onnxq.graph.constants import CannotFold, ancestors, stored_proto
from onnxq.graph.ir import producer
from onnxq.rewriter.plan.attention.data import Feed, Step, Unproved
from onnxq.rewriter.plan.attention.evaluation import SHAPING_INPUTS, Evaluator, Type, widened
from onnxq.rewriter.plan.edges import RoundedEdge, is_read_alike

_MOST_ELEMENTS = 1 << 25
_KEPT_ELEMENTS = 1 << 16  # larger values are computed again, and larger constants are not widened
_PLAIN_POSITIONS = 12  # few, since a table may be short
_CACHE_READERS = ("Concat", "Attention", "GroupQueryAttention", "MultiHeadAttention")


class Sizes(NamedTuple):
    """For the axes that a graph leaves free."""

    batch: int
    tokens: int
    past: int


def reads_only_shape(node: Node) -> bool:
    return node.is_op("Shape", "Size")


class Bench:
    """What the probes of one model share."""

    def __init__(
        self,
        model: Model,
        products: Container[Node],
        quantized: Iterable[Tensor],
        edges: Mapping[Tensor, RoundedEdge],
    ) -> None:
        self.model, self.products, self._edges = model, products, edges
        self.changed = {
            *quantized,
            *edges,
        }  # by the rewrite, so that no probe may know their values
        self.evaluator = Evaluator(model.opset)
        self.inputs = [t for t in model.graph.inputs if not model.constants.is_constant(t)]
        self.pasts = [tensor for tensor in self.inputs if _is_past(tensor)]
        # The tensors that projections and caches flow into, each with its place in the graph.
        self.data = dict.fromkeys(self.pasts, -1)
        for place, node in enumerate(model.nodes()):
            reads_data = not reads_only_shape(node) and any(t in self.data for t in read_by(node))
            if reads_data or node in products:
                self.data.update(dict.fromkeys(node.outputs, place))
        self._probes: dict[Sizes, Probe] = {}

    def probe(self, sizes: Sizes) -> "Probe":
        if sizes not in self._probes:
            self._probes[sizes] = Probe(self, sizes)
        return self._probes[sizes]

    @cached_property
    def pair(self) -> tuple["Probe", "Probe"]:
        """Two probes that differ in every free size, so that no coincidence holds in both."""
        return self.probe(Sizes(3, 5, 6)), self.probe(Sizes(2, 7, 3))

    @cached_property
    def has_one_length(self) -> bool:
        """Whether the axes to which a probe gives the number of tokens are declared equal."""
        sequences = [t for t in self.inputs if not is_mask(t) and not _is_own_past(self, t)]
        lengths = [size for t in sequences for size in (t.shape or ())[1:] if not _is_size(size)]
        return len(lengths) <= 1 or (len(set(lengths)) == 1 and None not in lengths)

    def is_read_alike(self, tensor: Tensor, nodes: Container[Node]) -> bool:
        return is_read_alike(self._edges.get(tensor), nodes)

    def as_type(self, feed: Feed, dtype: np.dtype) -> Feed:
        if self.pair[0].type(feed.source.tensor).dtype == dtype:
            return feed
        return feed._replace(steps=(*feed.steps, Step("cast", dtype)))

    def behind(self, tensor: Tensor) -> list[Tensor]:
        """The tensors whose values this one is computed from, back to inputs and constants."""
        found = {tensor: None}
        pending = [tensor]
        while pending:
            node = producer(current := pending.pop())
            if node and not reads_only_shape(node) and not self.model.constants.is_fixed(current):
                new = [t for t in dict.fromkeys(read_by(node)) if t.name and t not in found]
                found.update(dict.fromkeys(new))
                pending += new
        return list(found)


def read_by(node: Node) -> list[Tensor]:
    """The tensors whose values a node reads."""
    return node.inputs[:1] if node.is_op("CastLike") else list(node.reads())


def _is_past(tensor: Tensor) -> bool:
    is_joined = any(reader.op in _CACHE_READERS for reader in tensor.outputs)
    return len(tensor.shape or ()) == 4 and is_joined and not is_mask(tensor)


def _is_own_past(bench: Bench, tensor: Tensor) -> bool:
    return tensor in bench.pasts and "encoder" not in tensor.name


def is_mask(tensor: Tensor) -> bool:
    """A name only decides which values are tried. What an input means is read from the results."""
    return "mask" in tensor.name.lower()


class Probe:
    def __init__(self, bench: Bench, sizes: Sizes) -> None:
        self._bench, self._constants, self._sizes = bench, bench.model.constants, sizes
        self._random = np.random.default_rng(sizes)
        self._values: dict[Tensor, np.ndarray] = {}
        self._types: dict[Tensor, Type | None] = {
            tensor: self._input_type(tensor) for tensor in bench.inputs
        }

    def type(self, tensor: Tensor) -> Type:
        for needed in ancestors(tensor, self._types):
            if needed not in self._types:
                self._infer(needed)
        known = self._types[tensor]
        if known is None:
            raise Unproved(f"the shape of '{tensor.name}' cannot be worked out")
        return known

    def shape(self, tensor: Tensor) -> tuple[int, ...]:
        return self.type(tensor).shape

    def noise(self, tensor: Tensor) -> np.ndarray:
        """Made-up values for a tensor."""
        return self._random.standard_normal(self._affordable(tensor))

    def value(self, tensor: Tensor, given: Mapping[Tensor, np.ndarray] | None = None) -> np.ndarray:
        """A tensor's value, when those in `given`, which must carry data, have these."""
        values = dict(given or {})
        pending = [tensor]
        while pending:
            current = pending[-1]
            if current not in values and current not in self._values:
                if missing := [t for t in self._needs(current) if t not in values]:
                    pending += missing
                    continue
                values.update(self._compute(current, values))
            result = values.setdefault(current, self._values.get(current, np.empty(0)))
            if current not in self._bench.data and result.size <= _KEPT_ELEMENTS:
                self._values[current] = result
            pending.pop()
        return values[tensor]

    def fed(self, feed: Feed) -> np.ndarray:
        return self.stepped(self.value(feed.source.tensor), feed.steps)

    def stepped(self, array: np.ndarray, steps: tuple[Step, ...]) -> np.ndarray:
        for kind, argument in steps:
            if kind == "transpose":
                array = array.transpose(argument)
            elif kind == "reshape":
                array = array.reshape([size or array.shape[i] for i, size in enumerate(argument)])
            elif kind == "squeeze":
                array = array.squeeze(argument)
            elif kind == "unsqueeze":
                array = np.expand_dims(array, argument)
            elif kind == "take":
                array = array[..., : argument[0] : argument[1]]
            elif kind == "repeat":
                others = map(self.value, argument.inputs[1:])
                (array,) = self._bench.evaluator.values(argument, [array, *others])
        return array

    def _input_type(self, tensor: Tensor) -> Type | None:
        if tensor.dtype is None or tensor.shape is None:
            return None
        batch, tokens, past = self._sizes
        rank, is_float = len(tensor.shape), tensor.dtype.kind not in "iub"
        free = [batch, *[tokens] * rank]
        if tensor in self._bench.pasts:
            free = [batch, 1, past if _is_own_past(self._bench, tensor) else tokens, 1]
        elif is_mask(tensor) and rank > 1:
            free[rank - 1] = tokens if "encoder" in tensor.name else self._slots()
            free[1] = 1 if rank == 4 else free[1]
        elif is_float and rank == 4:  # images
            free = [batch, 3, 32 * (tokens + 2), 32 * (tokens + 2)]
        elif is_float and rank == 2:  # sound
            free = [batch, 1000 * tokens]
        shape = (size if _is_size(size) else free[axis] for axis, size in enumerate(tensor.shape))
        return Type(np.dtype(tensor.dtype), tuple(shape))

    def _slots(self) -> int:
        """The past and the new tokens together, either of which the graph may fix."""
        bench = self._bench
        texts = [t for t in bench.inputs if len(t.shape or ()) in (2, 3) and not is_mask(t)]
        pasts = [t for t in bench.pasts if _is_own_past(bench, t)]
        tokens = next((t.shape[1] for t in texts if "encoder" not in t.name), None)
        past = pasts[0].shape[2] if pasts else 0
        fixed_past = past if _is_size(past) else self._sizes.past
        return (tokens if _is_size(tokens) else self._sizes.tokens) + fixed_past

    def _input_value(self, tensor: Tensor) -> np.ndarray:
        dtype, shape = self.type(tensor)
        if is_mask(tensor) and len(shape) == 2:
            return widened(self._padding(*shape).astype(dtype))
        if dtype.kind not in "iub":
            return self.noise(tensor)
        if len(shape) < 2:
            return np.ones(shape, dtype)
        return self._random.integers(0, 2 if dtype.kind == "b" else _PLAIN_POSITIONS, shape, dtype)

    def _padding(self, batch: int, width: int) -> np.ndarray:
        """Rows that are whole, have holes, or are padded on the left or on the right."""
        slot, pad = np.arange(width), max(width // 4, 1)
        rows = [slot >= 0, self._random.random(width) < 0.7, slot >= pad, slot < width - pad]
        return np.stack([rows[(row + self._sizes.tokens + 1) % 4] for row in range(batch)])

    def _infer(self, tensor: Tensor) -> None:
        node, stored = producer(tensor), stored_proto(tensor)
        if stored is not None:
            dtype = helper.tensor_dtype_to_np_dtype(stored.data_type)
            self._types[tensor] = Type(dtype, tuple(stored.dims))
            return
        self._types.update(dict.fromkeys(node.outputs if node else [tensor]))
        try:
            if node:
                self._types.update(zip(node.outputs, self._output_types(node), strict=False))
        except Unproved:
            pass  # it matters only if someone asks for the type

    def _output_types(self, node: Node) -> list[Type | None]:
        if node.is_op("If"):
            return [*map(self.type, self._branch(node))]
        if node.bodies():
            return []
        inputs = [self.type(tensor) if tensor.name else None for tensor in node.inputs]
        first = len(inputs) if node.domain else SHAPING_INPUTS.get(node.op, len(inputs))
        shaping = {i: self.value(node.inputs[i]) for i in range(first, len(inputs)) if inputs[i]}
        return self._bench.evaluator.types(node, inputs, shaping)

    def _branch(self, node: Node) -> list[Tensor]:
        return node.attrs["then_branch" if self.value(node.inputs[0]) else "else_branch"].outputs

    def _needs(self, tensor: Tensor) -> list[Tensor]:
        node = producer(tensor)
        is_made_up = node in self._bench.products or (node is None and tensor in self._bench.data)
        if is_made_up or tensor in self._bench.changed:
            raise Unproved(f"it depends on the values of '{tensor.name}'")
        if node is None or reads_only_shape(node) or self._constants.is_fixed(tensor):
            return []
        if node.is_op("If"):
            return self._branch(node)
        return [t for t in (node.inputs[:1] if node.is_op("CastLike") else node.inputs) if t.name]

    def _compute(
        self, tensor: Tensor, values: Mapping[Tensor, np.ndarray]
    ) -> dict[Tensor, np.ndarray]:
        node = producer(tensor)
        if self._constants.is_fixed(tensor):
            return {tensor: self._constant(tensor)}
        self._affordable(tensor)
        if node is None:
            if tensor not in self._bench.inputs:
                raise Unproved(f"a caller may override '{tensor.name}'")
            self._values[tensor] = self._input_value(tensor)  # whatever its size: it is random
            return {tensor: self._values[tensor]}
        if node.is_op("If"):
            return {tensor: values[self._branch(node)[node.outputs.index(tensor)]]}
        inputs = [values.get(t) for t in node.inputs]
        if reads_only_shape(node):
            inputs = [np.broadcast_to(0, self.shape(node.inputs[0]))]
        elif node.is_op("CastLike"):
            inputs[1] = widened(np.zeros((), self.type(node.inputs[1]).dtype))
        return dict(zip(node.outputs, self._bench.evaluator.values(node, inputs), strict=False))

    def _constant(self, tensor: Tensor) -> np.ndarray:
        try:
            array = self._constants.value(tensor)
        except CannotFold as error:
            raise Unproved(str(error)) from None
        return widened(array) if array.size <= _KEPT_ELEMENTS else array

    def _affordable(self, tensor: Tensor) -> tuple[int, ...]:
        shape = self.shape(tensor)
        if math.prod(shape) > _MOST_ELEMENTS:
            raise Unproved(f"'{tensor.name}' is too large to try out")
        return shape


def _is_size(dim: object) -> TypeGuard[int]:
    return isinstance(dim, int) and dim >= 0


def agree(actual: np.ndarray, expected: np.ndarray) -> bool:
    """Loose enough for a float32 constant, such as a scale that an exporter split in two."""
    return actual.shape == expected.shape and np.allclose(actual, expected, rtol=1e-6, atol=1e-6)

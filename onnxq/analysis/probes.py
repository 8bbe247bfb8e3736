"""Run a graph on made-up inputs, without its weights, to learn what a part of it means.

A probe knows the type of nearly every tensor. It knows the values of those that do not come from a
linear layer, such as RoPE's angles, and can follow made-up values through the rest.
"""

import math
from collections.abc import Container, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, reduce
from typing import Any, Protocol

import numpy as np
from onnx import helper

from onnxq.analysis.attention.records import Conversion, Feed
from onnxq.analysis.node_types import NodeTypes, Type
from onnxq.analysis.probe_inputs import Inputs, Sizes, is_size
from onnxq.analysis.symbolic.shapes import Shapes
from onnxq.analysis.unproved import MISFITS, Unproved
from onnxq.graph import Linear, Model, Node, Tensor, Use, Weight
from onnxq.graph.constants import ancestors, stored_proto
from onnxq.graph.evaluator import CannotEvaluate, widened
from onnxq.graph.ir import producer
from onnxq.graph.ops import SHAPE_READERS, SHAPING_INPUTS

_MOST_ELEMENTS = 1 << 25
_KEPT_ELEMENTS = 1 << 16  # larger values are computed again, and larger constants are not widened


def reads_only_shape(node: Node) -> bool:
    return node.is_op(*SHAPE_READERS)


class RoundedTensor(Protocol):
    @property
    def chains(self) -> Mapping[Any, Sequence[Hashable]]:
        """The roundings that the rewrite puts before each reader, by (node, input index)."""


class Prober:
    """What the probes of one model share."""

    def __init__(
        self,
        model: Model,
        weights: Iterable[Weight],
        quantized: Iterable[Use],
        edges: Mapping[Tensor, RoundedTensor],
    ) -> None:
        self.model, self._edges = model, edges
        uses = (use for weight in weights for use in weight.uses)
        # With k = 1 a MatMul is an outer product, such as of positions by RoPE's frequencies.
        self.linears = {use.node for use in uses if isinstance(use, Linear) and use.k > 1}
        # The rewrite alters these values, so no probe may rely on them.
        self.changed = {*(use.output for use in quantized), *edges}
        self.inputs = Inputs(model)
        self.evaluator = model.constants.evaluator
        self.node_types = NodeTypes(self.evaluator)

    @cached_property
    def activations(self) -> dict[Tensor, int]:
        """The tensors computed from a linear layer or a KV cache, with their place in the graph."""
        found = dict.fromkeys(self.inputs.pasts, -1)
        for place, node in enumerate(self.model.nodes()):
            is_downstream = not reads_only_shape(node) and any(t in found for t in read_by(node))
            if is_downstream or node in self.linears:
                found.update(dict.fromkeys(node.outputs, place))
        return found

    @cached_property
    def pair(self) -> tuple["Probe", "Probe"]:
        """Two probes that differ in every free size, so that no coincidence holds in both."""
        return Probe(self, Sizes(3, 5, 6)), Probe(self, Sizes(2, 7, 3))

    @cached_property
    def symbolic(self) -> Shapes:
        """Shapes and constants that hold at every size, where a probe knows them at one."""
        inputs, unknown = self.inputs.symbolic_shapes(), self.activations.keys() | self.changed
        return Shapes(self.model, inputs, self.pair[0].type, self.node_types, unknown)

    def have_one_shape(self, first: Tensor, second: Tensor) -> bool:
        try:
            return self.symbolic.shape(first) == self.symbolic.shape(second)
        except Unproved:
            return False

    def is_read_alike(self, tensor: Tensor, nodes: Container[Node]) -> bool:
        """Whether these nodes all see one rounding of a tensor, so that one can replace them."""
        chains = self._edges[tensor].chains if tensor in self._edges else {}
        roundings = {
            tuple(chains.get((node, index), ()))
            for node in tensor.outputs
            for index, operand in enumerate(node.inputs)
            if operand is tensor and node in nodes
        }
        return len(roundings) <= 1

    def as_type(self, feed: Feed, dtype: np.dtype) -> Feed:
        if self.pair[0].type(feed.source.tensor).dtype == dtype:
            return feed
        return feed.then(Conversion("cast", dtype))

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


class Probe:
    def __init__(self, prober: Prober, sizes: Sizes) -> None:
        self._prober, self._constants, self._sizes = prober, prober.model.constants, sizes
        self._noise = np.empty(0)
        self._values: dict[Tensor, np.ndarray] = {}
        self._types: dict[Tensor, Type | None] = {
            tensor: prober.inputs.type(tensor, sizes) for tensor in prober.inputs.tensors
        }
        self._named_sizes = {
            dim: size
            for tensor, type in self._types.items()
            for dim, size in zip(tensor.shape or (), type.shape if type else (), strict=False)
            if isinstance(dim, str) and dim != "?"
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
        shape = self._affordable(tensor)
        if self._noise.size < math.prod(shape):
            self._noise = np.random.default_rng(self._sizes).standard_normal(math.prod(shape))
            self._noise.flags.writeable = False
        return self._noise[: math.prod(shape)].reshape(shape)

    def value(self, tensor: Tensor, given: Mapping[Tensor, np.ndarray] | None = None) -> np.ndarray:
        """A tensor's value, when those in `given` have these. Only activations may read those."""
        given = given or {}
        values = dict(given)
        pending = [tensor]
        while pending:
            current = pending[-1]
            if current not in values and current not in self._values:
                if missing := [t for t in self._needs(current) if t not in values]:
                    pending += missing
                    continue
                values.update(self._compute(current, values))
            result = values.setdefault(current, self._values.get(current, np.empty(0)))
            is_reusable = current not in given and current not in self._prober.activations
            if is_reusable and result.size <= _KEPT_ELEMENTS:
                self._values[current] = result
            pending.pop()
        return values[tensor]

    def recomputed(self, tensor: Tensor, given: Mapping[Tensor, np.ndarray]) -> np.ndarray:
        """A node's output, when those of its inputs that are in `given` have these values."""
        inputs = {t: given[t] if t in given else self.value(t) for t in self._needs(tensor)}
        return self._compute(tensor, inputs)[tensor]

    def fed(self, feed: Feed) -> np.ndarray:
        return self.converted(self.value(feed.source.tensor), feed.conversions)

    def converted(self, array: np.ndarray, conversions: tuple[Conversion, ...]) -> np.ndarray:
        try:
            return reduce(self._convert, conversions, array)
        except MISFITS as error:
            raise Unproved("a tensor does not have the shape that it seemed to") from error

    def _convert(self, array: np.ndarray, conversion: Conversion) -> np.ndarray:
        kind, argument = conversion
        if kind == "transpose":
            return array.transpose(argument)
        if kind == "reshape":
            return array.reshape([size or array.shape[i] for i, size in enumerate(argument)])
        if kind == "squeeze":
            return array.squeeze(argument)
        if kind == "unsqueeze":
            return np.expand_dims(array, argument)
        if kind == "take":
            return array[..., : argument[0] : argument[1]]
        if kind == "rows":
            return widened(array[self.value(argument)])
        if kind == "repeat":
            others = map(self.value, argument.inputs[1:])
            return self._prober.evaluator.run_wide(argument, [array, *others])[0]
        return array  # a cast changes nothing, since every float is a float64 here

    def _infer(self, tensor: Tensor) -> None:
        node, stored = producer(tensor), stored_proto(tensor)
        if stored is not None:
            dtype = helper.tensor_dtype_to_np_dtype(stored.data_type)
            self._types[tensor] = Type(dtype, tuple(stored.dims))
            return
        outputs = node.outputs if node else [tensor]
        self._types.update(dict.fromkeys(outputs))
        with suppress(Unproved, *MISFITS):  # which matters only if someone asks for the type
            self._types.update(zip(outputs, self._output_types(node) if node else (), strict=False))
        for output in outputs:
            found = self._types[output]
            if found is None or not all(map(is_size, found.shape)):
                self._types[output] = self._declared_type(output)

    def _declared_type(self, tensor: Tensor) -> Type | None:
        """For what follows a loop, an unknown op or a size that depends on the data."""
        sizes = [dim if is_size(dim) else self._named_sizes.get(dim) for dim in tensor.shape or ()]
        if tensor.dtype is None or tensor.shape is None or None in sizes:
            return None
        return Type(np.dtype(tensor.dtype), tuple(filter(is_size, sizes)))

    def _output_types(self, node: Node) -> list[Type | None]:
        if node.is_op("If"):
            return [*map(self.type, self._branch(node))]
        if node.bodies():
            return []
        inputs = [self.type(tensor) if tensor.name else None for tensor in node.inputs]
        first = len(inputs) if node.domain else SHAPING_INPUTS.get(node.op, len(inputs))
        shaping = {i: self.value(node.inputs[i]) for i in range(first, len(inputs)) if inputs[i]}
        return self._prober.node_types.of(node, inputs, shaping)

    def _branch(self, node: Node) -> list[Tensor]:
        return node.attrs["then_branch" if self.value(node.inputs[0]) else "else_branch"].outputs

    def _needs(self, tensor: Tensor) -> list[Tensor]:
        node = producer(tensor)
        is_made_up = node in self._prober.linears or (
            node is None and tensor in self._prober.activations
        )
        if is_made_up or tensor in self._prober.changed:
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
            if tensor not in self._prober.inputs.tensors:
                raise Unproved(f"a caller may override '{tensor.name}'")
            return {tensor: self._prober.inputs.value(tensor, self.type(tensor), self._sizes)}
        if node.is_op("If"):
            return {tensor: values[self._branch(node)[node.outputs.index(tensor)]]}
        inputs = [values.get(t) for t in node.inputs]
        if reads_only_shape(node):
            inputs = [np.broadcast_to(0, self.shape(node.inputs[0]))]
        elif node.is_op("CastLike"):
            inputs[1] = widened(np.zeros((), self.type(node.inputs[1]).dtype))
        try:
            return dict(
                zip(node.outputs, self._prober.evaluator.run_wide(node, inputs), strict=False)
            )
        except CannotEvaluate as error:
            raise Unproved(f"{node.op} node '{node.name}' cannot be evaluated") from error

    def _constant(self, tensor: Tensor) -> np.ndarray:
        try:
            array = self._constants.value(tensor)
        except CannotEvaluate as error:
            raise Unproved(str(error)) from None
        return widened(array) if array.size <= _KEPT_ELEMENTS else array

    def _affordable(self, tensor: Tensor) -> tuple[int, ...]:
        shape = self.shape(tensor)
        if math.prod(shape) > _MOST_ELEMENTS:
            raise Unproved(f"'{tensor.name}' is too large to try out")
        return shape


def agree(actual: np.ndarray, expected: np.ndarray) -> bool:
    """Close enough to tell RoPE's slowest pair from one that is not turned at all."""
    if actual.shape != expected.shape:
        return False
    return bool(np.abs(actual - expected).max() <= 1e-11 * np.abs(expected).max())

"""Each tensor's shape as polynomials in the sizes of the graph's inputs.

A length that no rule gives, such as min(tokens, 50), becomes a symbol of its own. It is then equal
to no other length, so a proof that needs it to be one fails.
"""

import math
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from contextlib import suppress
from itertools import zip_longest

import numpy as np

from onnxq.analysis.node_types import NodeTypes, Type
from onnxq.analysis.symbolic.elements import ELEMENTWISE, Elements
from onnxq.analysis.symbolic.polynomials import Shape, Size, least, product, quotient, size_symbol
from onnxq.analysis.unproved import MISFITS, Unproved
from onnxq.graph import Model, Node, Tensor, ops
from onnxq.graph.constants import ancestors
from onnxq.graph.ir import producer

_MOST_FOLDED = 1024  # elements of a tensor that is computed from sizes

Lengths = Sequence[Size | None]  # None for one that has no formula
NO_FORMULA = (Unproved, RecursionError, *MISFITS)


class Shapes:
    def __init__(
        self,
        model: Model,
        inputs: Mapping[Tensor, Shape],
        probed_type: Callable[[Tensor], Type],
        node_types: NodeTypes,
        unknown_values: Container[Tensor],
    ) -> None:
        """`probed_type` gives element types and ranks, which do not depend on sizes."""
        self._constants, self.unknown_values = model.constants, unknown_values
        self._probed_type, self._node_types = probed_type, node_types
        self._shapes: dict[Tensor, Shape | None] = dict(inputs)
        self._named: dict[object, Size] = {}
        for tensor, shape in inputs.items():
            for name, size in zip(tensor.shape, shape, strict=True):
                if isinstance(name, str) and name != "?":
                    self._named.setdefault(name, size)
        self._folded: dict[Tensor, np.ndarray | None] = {}
        self._symbols: dict[Hashable, Size] = {}
        self._asked: dict[Size, Size] = {}
        self.elements = Elements(self)
        self._rules: dict[str, Callable[[Node], Lengths]] = {
            **dict.fromkeys(ELEMENTWISE | ops.ELEMENTWISE, self._elementwise),
            "Concat": self._concatenated,
            "ConstantOfShape": lambda node: self._listed(node.inputs[0]),
            "Conv": self._convolved,
            "Expand": self._expanded,
            "Flatten": self._flattened,
            "Range": self._counted,
            "Reshape": self._reshaped,
            "Slice": self._sliced,
            "Tile": self._tiled,
        }

    def shape(self, tensor: Tensor) -> Shape:
        if tensor not in self._shapes:
            for needed in ancestors(tensor, self._shapes):
                if needed not in self._shapes:
                    self._shapes[needed] = self._derive(needed)
        shape = self._shapes[tensor]
        if shape is None:
            raise Unproved(f"the shape of '{tensor.name}' cannot be worked out")
        return shape

    def dtype(self, tensor: Tensor) -> np.dtype:
        return self._probed_type(tensor).dtype

    def constant(self, tensor: Tensor) -> np.ndarray | None:
        """The value, if it is the same for all inputs, as 1 / sqrt(a fixed axis's length) is."""
        if tensor in self.unknown_values:
            return None
        if self._constants.is_fixed(tensor):
            return self._constants.fixed_value(tensor)
        if tensor not in self._folded:
            self._folded[tensor] = None
            with suppress(*NO_FORMULA):
                self._folded[tensor] = self._fold(tensor)
        return self._folded[tensor]

    def asked_length(self, size: Size) -> Size:
        """For a table that is cut to the input's length, that length. Any other size is itself.

        The two differ once the input outgrows the table, and the graph then fails to run.
        """
        return self._asked.get(size, size)

    def _symbol(self, key: Hashable) -> Size:
        if key not in self._symbols:
            self._symbols[key] = size_symbol(f"#{len(self._symbols)}")
        return self._symbols[key]

    def _fold(self, tensor: Tensor) -> np.ndarray | None:
        node, shape, dtype = producer(tensor), self.shape(tensor), self.dtype(tensor)
        fixed = tuple(length for length in shape if isinstance(length, int))
        if node is None or node.domain or node.bodies() or node.op in ops.RANDOM:
            return None
        if fixed != shape or math.prod(fixed) > _MOST_FOLDED:
            return None
        if node.op not in ops.SHAPE_READERS:
            operands = [self.constant(operand) if operand.name else None for operand in node.inputs]
            needed = node.inputs[: 1 if node.op == "CastLike" else None]
            if all(
                value is not None or not t.name for t, value in zip(needed, operands, strict=False)
            ):
                results = self._constants.evaluator.run(node, operands)
                return results[node.outputs.index(tensor)].astype(dtype)
        if dtype.kind not in "iu" or len(fixed) > 1:
            return None
        # Such as the fixed lengths in a shape that also has free ones.
        values = [self.elements.by_rule(tensor, index) for index in np.ndindex(fixed)]
        is_fixed = all(isinstance(value, int) for value in values)
        return np.array(values, dtype).reshape(fixed) if is_fixed else None

    def _derive(self, tensor: Tensor) -> Shape | None:
        try:
            probed = self._probed_type(tensor).shape
        except Unproved:
            return None
        node = producer(tensor)
        if node is None or self._constants.is_constant(tensor):
            return probed
        lengths: Lengths = ()
        with suppress(*NO_FORMULA):
            lengths = self._lengths(node, tensor)
        if len(lengths) != len(probed):
            lengths = [None] * len(probed)
        return tuple(self._settled(node, tensor, *each) for each in enumerate(lengths))

    def _settled(self, node: Node, tensor: Tensor, axis: int, length: Size | None) -> Size:
        """Without a formula, a length is what the file declares, which ONNX Runtime relies on too.

        What it declares of an output often holds only for the inputs that it was exported with.
        """
        is_declared = axis < len(tensor.shape or ()) and not tensor.is_output
        declared = tensor.shape[axis] if is_declared else None
        if not isinstance(declared, str) or declared == "?":
            if length is None and isinstance(declared, int) and declared >= 0:
                return declared
            return self._symbol((tensor, axis)) if length is None else length
        name = declared if declared in self._named else (node.graph, declared)
        if length is None:
            length = self._named.get(name, self._symbol((tensor, axis)))
        if length not in self._asked:
            self._named.setdefault(name, length)
        return length

    def _lengths(self, node: Node, tensor: Tensor) -> Lengths:
        if node.is_op("If"):
            return self._of_branches(node, node.outputs.index(tensor))
        if not node.domain and node.op in self._rules:
            return self._rules[node.op](node)
        return () if node.bodies() else self._inferred(node, node.outputs.index(tensor))

    def _inferred(self, node: Node, output: int) -> Lengths:
        """By ONNX's own rule, which copies the names of free lengths but does no sums with them."""
        names: dict[object, Size] = {}
        types: list[Type | None] = []
        for tensor in node.inputs:
            shape = self.shape(tensor) if tensor.name else ()
            names |= {str(length): length for length in shape}
            named = tuple(n if isinstance(n, int) else str(n) for n in shape)
            types.append(Type(self.dtype(tensor), named) if tensor.name else None)
        shaping = {}
        for place in range(ops.SHAPING_INPUTS.get(node.op, len(types)), len(types)):
            if types[place] and (value := self.constant(node.inputs[place])) is not None:
                shaping[place] = value
        result = self._node_types.of(node, types, shaping)[output]
        return [n if isinstance(n, int) else names.get(n) for n in result.shape] if result else ()

    def _of_branches(self, node: Node, output: int) -> Lengths:
        results = [node.attrs[name].outputs[output] for name in ("then_branch", "else_branch")]
        condition = self.constant(node.inputs[0])
        if condition is not None:
            return self.shape(results[0 if condition else 1])
        pairs = zip(*map(self.shape, results), strict=True)
        return [first if first == second else None for first, second in pairs]

    def _listed(self, tensor: Tensor) -> Lengths:
        """The entries of a shape that the graph computes."""
        lengths: list[Size | None] = [None] * self.elements.count(tensor)
        for place in range(len(lengths)):
            with suppress(*NO_FORMULA):
                lengths[place] = self.elements.integer(tensor, (place,))
        return lengths

    def _broadcast(self, shapes: Sequence[Lengths]) -> Lengths:
        by_axis = zip_longest(*map(reversed, shapes), fillvalue=1)
        return [self._common_length(lengths) for lengths in by_axis][::-1]

    def _common_length(self, lengths: Lengths) -> Size | None:
        """Of two different free lengths, either may be the one that is 1."""
        others = [length for length in lengths if length != 1] or [1]
        for length in others:
            if isinstance(length, int):
                return length
        asked = {length and self.asked_length(length) for length in others}
        if len(asked) > 1:
            return None
        return next((length for length in others if length not in self._asked), others[0])

    def _elementwise(self, node: Node) -> Lengths:
        return self._broadcast([self.shape(tensor) for tensor in node.inputs if tensor.name])

    def _expanded(self, node: Node) -> Lengths:
        return self._broadcast([self.shape(node.inputs[0]), self._listed(node.inputs[1])])

    def _tiled(self, node: Node) -> Lengths:
        pairs = zip(self.shape(node.inputs[0]), self._listed(node.inputs[1]), strict=True)
        return [None if count is None else length * count for length, count in pairs]

    def _flattened(self, node: Node) -> Lengths:
        shape, axis = self.shape(node.inputs[0]), node.attrs.get("axis", 1)
        return product(shape[:axis]), product(shape[axis:])

    def _counted(self, node: Node) -> Lengths:
        start, end, step = map(self.elements.integer, node.inputs)
        length = quotient(end - start, step)
        if isinstance(start, int) and isinstance(end, int) and isinstance(step, int):
            length = len(range(start, end, step))
        return [length if length is not None and least(length) >= 0 else None]

    def _concatenated(self, node: Node) -> Lengths:
        by_axis = list(zip(*map(self.shape, node.inputs), strict=True))
        # The other axes must agree, so any input's length will do. A fixed one says most.
        lengths = [next((n for n in axis if isinstance(n, int)), axis[-1]) for axis in by_axis]
        lengths[node.attrs["axis"]] = sum(by_axis[node.attrs["axis"]])
        return lengths

    def _sliced(self, node: Node) -> Lengths:
        old = self.shape(node.inputs[0])
        lengths: list[Size | None] = list(old)
        for axis, span in self.elements.spans(node).items():
            lengths[axis] = span and span.length
            if span and span.may_overrun:
                lengths[axis] = cut = self._symbol((span, old[axis]))
                self._asked[cut] = span.length
        return lengths

    def _reshaped(self, node: Node) -> Lengths:
        old, lengths = self.shape(node.inputs[0]), list(self._listed(node.inputs[1]))
        takes_zero = node.attrs.get("allowzero", 0)
        for axis, length in enumerate(lengths):
            if length == 0 and not takes_zero:
                lengths[axis] = old[axis]
            elif length is not None and length != -1 and old[axis : axis + 1] != (length,):
                # A length that can come to 0 or -1 would then mean something else.
                lengths[axis] = length if least(length) >= (0 if takes_zero else 1) else None
        if -1 in lengths:
            others = [length for length in lengths if length is not None and length != -1]
            is_known = len(others) == len(lengths) - 1
            lengths[lengths.index(-1)] = (
                quotient(product(old), product(others)) if is_known else None
            )
        return lengths

    def _convolved(self, node: Node) -> Lengths:
        """With a stride of 1, as in the positional Conv of speech encoders, lengths only shift."""
        lengths = list(self._inferred(node, 0))
        old, kernel = self.shape(node.inputs[0])[2:], self.shape(node.inputs[1])[2:]
        strides, dilations = (node.attrs.get(n, [1] * len(old)) for n in ("strides", "dilations"))
        pads = node.attrs.get("pads", [0] * 2 * len(old))
        for axis, length in enumerate(old):
            if strides[axis] == 1 and node.attrs.get("auto_pad", "NOTSET") == "NOTSET":
                reach = (kernel[axis] - 1) * dilations[axis]
                lengths[2 + axis] = length + pads[axis] + pads[len(old) + axis] - reach
        return lengths

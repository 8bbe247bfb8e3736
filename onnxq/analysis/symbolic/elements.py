"""One element of a tensor, as a formula in its index and the sizes of the graph's inputs.

The ops that have a rule here are the closed set: for any other, and for any step that cannot be
shown to hold at every size, the answer is Unproved. A rule for an op that moves values maps the
index back to the input's. A rule for an elementwise op combines its operands' formulas.
"""

import math
from collections.abc import Callable, Container, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from onnx import numpy_helper

from onnxq.analysis.symbolic import piecewise
from onnxq.analysis.symbolic.piecewise import ARITHMETIC, COMPARISONS, LOGIC, Piecewise
from onnxq.analysis.symbolic.polynomials import (
    Polynomial,
    Shape,
    Size,
    divide,
    least,
    most,
    quotient,
    terms_of,
)
from onnxq.analysis.unproved import Unproved
from onnxq.graph import Node, Tensor, ops
from onnxq.graph.ir import producer

Index = tuple[Size, ...]
Value = Size | Piecewise

ELEMENTWISE = frozenset({*ARITHMETIC, *COMPARISONS, *LOGIC})
ENDLESS = 2**31 - 1  # exporters write this, or more, for the end of an axis
_LONGEST = 2**20  # the length up to which arithmetic on indices must not round or wrap
_LARGEST_INTEGER = {"int64": 2**63, "int32": 2**31, "float64": 2**53, "float32": 2**24}
_MOST_UNDECIDED = 6
_HIGHEST_DEGREE = 6
_BOOL = np.dtype(bool)


class Tensors(Protocol):
    """What the rules need to know of other tensors."""

    unknown_values: Container[Tensor]  # activations, and tensors that the rewrite rounds

    def shape(self, tensor: Tensor) -> Shape: ...
    def dtype(self, tensor: Tensor) -> np.dtype: ...
    def constant(self, tensor: Tensor) -> np.ndarray | None: ...
    def asked_length(self, size: Size) -> Size: ...


class Position(NamedTuple):
    """The score that a mask's element belongs to."""

    row: Size  # of the batch
    slot: Size  # the key's
    age: Size  # the query's slot less the key's
    padding_mask: Tensor | None  # the input that may be read at [row, slot]


class Span(NamedTuple):
    """What a Slice takes of one axis."""

    start: Size
    step: int
    length: Size
    may_overrun: bool = False  # the axis has a fixed length, which long inputs exceed


class Elements:
    def __init__(self, tensors: Tensors, position: Position | None = None) -> None:
        self._tensors, self._position = tensors, position
        self._values: dict[tuple[Tensor, Index], Value] = {}
        self._undecided: dict[Size, int] = {}
        self._rules: dict[str, Callable[[Node, Index], Value]] = {
            **dict.fromkeys(ops.VIEWS, self._reshaped),
            **dict.fromkeys(ops.CASTS, self._cast),
            **dict.fromkeys(ELEMENTWISE, self._elementwise),
            **dict.fromkeys(("Expand", "Tile"), self._repeated),
            "Concat": self._concatenated,
            "ConstantOfShape": self._filled,
            "Gather": self._gathered,
            "GatherND": self._gathered_nd,
            "Range": self._counted,
            "ScatterND": self._overwritten,
            "Shape": self._axis_length,
            "Slice": self._sliced,
            "Transpose": self._transposed,
            "Trilu": self._triangle,
        }

    def at(self, tensor: Tensor, index: Index) -> Value:
        if tensor in self._tensors.unknown_values:
            raise Unproved(f"it depends on the values of '{tensor.name}'")
        if (tensor, index) not in self._values:
            known = self._tensors.constant(tensor)
            value = self.by_rule(tensor, index) if known is None else self._entry(known, index)
            self._values[tensor, index] = value
        return self._values[tensor, index]

    def by_rule(self, tensor: Tensor, index: Index) -> Value:
        node, dtype = producer(tensor), self._tensors.dtype(tensor)
        if node is None:
            return self._padding_flag(tensor, index)
        if node.domain or node.op not in self._rules:
            raise Unproved(f"there is no rule for its {node.op} node")
        value = self._rules[node.op](node, index)
        if isinstance(value, Piecewise):
            return value
        if any(len(symbols) > _HIGHEST_DEGREE for symbols, _ in terms_of(value)):
            raise Unproved("it multiplies too many sizes together")
        largest = sum(abs(factor) * (_LONGEST if s else 1) for s, factor in terms_of(value))
        if largest > _LARGEST_INTEGER.get(dtype.name, 1):
            raise Unproved(f"{dtype} cannot hold its integers")
        return value

    def broadcast(self, tensor: Tensor, index: Index, shape: Shape) -> Value:
        """A tensor's element, once it is broadcast to a shape."""
        own = self._tensors.shape(tensor)
        skipped = len(shape) - len(own)
        asked = self._tensors.asked_length
        if any(
            length != 1 and asked(length) != asked(wanted)
            for length, wanted in zip(own, shape[skipped:], strict=True)
        ):
            raise Unproved("it may or may not be broadcast")
        places = zip(own, index[skipped:], strict=True)
        return self.at(tensor, tuple(0 if length == 1 else place for length, place in places))

    def integer(self, tensor: Tensor, index: Index | None = None) -> Size:
        """An element that is an integer; by default, a tensor's only one."""
        only = (0,) * len(self._tensors.shape(tensor))
        return _as_integer(self.at(tensor, only if index is None else index))

    def integers(self, tensor: Tensor) -> list[Size]:
        return [self.integer(tensor, (place,)) for place in range(self.count(tensor))]

    def count(self, tensor: Tensor) -> int:
        """The length of a list, such as a shape."""
        shape = self._tensors.shape(tensor)
        if len(shape) != 1 or not isinstance(shape[0], int):
            raise Unproved(f"'{tensor.name}' is not a list of a fixed length")
        return shape[0]

    def spans(self, node: Node) -> dict[int, Span | None]:
        """For each axis that a Slice cuts. None where its bounds have no formula."""
        shape, count = self._tensors.shape(node.inputs[0]), self.count(node.inputs[1])
        axes, steps = node.input(3), node.input(4)
        spans: dict[int, Span | None] = {}
        for place in range(count):
            axis = _fixed(self.integer(axes, (place,)) if axes else place) % len(shape)
            try:
                start, end = (self.integer(bound, (place,)) for bound in node.inputs[1:3])
                step = _fixed(self.integer(steps, (place,)) if steps else 1)
                spans[axis] = _span(start, end, step, shape[axis])
            except Unproved:
                spans[axis] = None
        return spans

    def _padding_flag(self, tensor: Tensor, index: Index) -> Piecewise:
        position = self._position
        if not position or tensor is not position.padding_mask:
            raise Unproved(f"it depends on the values of '{tensor.name}'")
        if index != (position.row, position.slot):
            raise Unproved("it reads more of a padding mask than the key's own flag")
        return piecewise.padding_flag(self._tensors.dtype(tensor))

    def _entry(self, table: np.ndarray, index: Index) -> Value:
        """A constant's element: one value, a count such as arange gives, or a band matrix."""
        table = table[(*(place if isinstance(place, int) else slice(None) for place in index), ...)]
        free = [place for place in index if not isinstance(place, int)]
        for axis in reversed(range(table.ndim)):
            first = table.take([0], axis)
            if np.all(table == first):
                table = first.squeeze(axis)
                del free[axis]
        if table.ndim == 0:
            return int(table) if table.dtype.kind in "iu" else piecewise.uniform(table)
        if table.ndim == 1 and table.dtype.kind in "iu" and np.all(np.diff(table) == 1):
            return int(table[0]) + free[0]
        if table.ndim == 2 and self._position and np.all(table[1:, 1:] == table[:-1, :-1]):
            shift = _fixed(free[0] - free[1] - self._position.age)
            diagonals = np.concatenate([table[0, :0:-1], table[:, 0]])
            starts = np.flatnonzero(diagonals[1:] != diagonals[:-1]) + 1
            edges = starts - (table.shape[1] - 1) - shift
            return piecewise.by_age(edges.tolist(), diagonals[[0, *starts]])
        raise Unproved("a constant in it is neither uniform, a count nor a band matrix")

    def _at_least_zero(self, value: Size) -> Piecewise:
        """Whether value >= 0, by the key's age as far as that decides it."""
        if least(value) >= 0 or most(value) < 0:
            return piecewise.uniform(np.array(least(value) >= 0))
        if self._position is None or isinstance(self._position.slot, int):
            raise Unproved("it compares sizes")
        # value = slope × age + rest, where the rest does not depend on the key.
        slope = -_fixed(divide(value, self._position.slot)[0])
        rest = value - slope * self._position.age
        low, high = least(rest), most(rest)
        finite = [int(bound) for bound in (low, high) if slope and math.isfinite(bound)]
        edges = sorted(
            {-(bound // slope) if slope > 0 else bound // -slope + 1 for bound in finite}
        )
        by_age = slope * piecewise.sample_ages(edges)
        surely, possibly = by_age + low >= 0, by_age + high >= 0
        if np.all(surely == possibly):
            return piecewise.by_age(edges, surely)
        number = self._undecided.setdefault(value, len(self._undecided))
        if number >= _MOST_UNDECIDED:
            raise Unproved("too many of its comparisons depend on more than the key's age")
        outcomes = np.stack([surely, possibly])
        return piecewise.by_age(edges, outcomes.reshape(2, *[1] * number, -1))

    def _compare(self, op: str, difference: Size) -> Piecewise:
        """Compares a difference of integers with 0."""
        if op == "Equal":
            sides = [self._at_least_zero(difference), self._at_least_zero(-difference)]
            return piecewise.applied("And", sides, _BOOL)
        difference = difference if op.startswith("Greater") else -difference
        return self._at_least_zero(difference if op.endswith("Equal") else difference - 1)

    def _choose(
        self,
        condition: Piecewise,
        if_true: Callable[[], Value],
        if_false: Callable[[], Value],
        node: Node,
    ) -> Value:
        """A side that is never chosen needs no formula."""
        if condition.values.all() or not condition.values.any():
            return if_true() if condition.values.all() else if_false()
        dtype = self._tensors.dtype(node.outputs[0])
        sides = [as_piecewise(side(), dtype) for side in (if_true, if_false)]
        return piecewise.applied("Where", [condition, *sides], dtype)

    def _elementwise(self, node: Node, index: Index) -> Value:
        shape, dtype = self._tensors.shape(node.outputs[0]), self._tensors.dtype(node.outputs[0])

        def operand(place: int) -> Value:
            return self.broadcast(node.inputs[place], index, shape)

        if node.op == "Where":
            condition = as_piecewise(operand(0), _BOOL)
            return self._choose(condition, lambda: operand(1), lambda: operand(2), node)
        operands = [operand(place) for place in range(len(node.inputs))]
        if not any(isinstance(value, Polynomial) for value in operands):
            operand_type = self._tensors.dtype(node.inputs[0])
            tables = [as_piecewise(value, operand_type) for value in operands]
            return piecewise.applied(node.op, tables, dtype)
        integers = [_as_integer(value) for value in operands]
        if node.op in COMPARISONS:
            return self._compare(node.op, integers[0] - integers[1])
        return _integer_arithmetic(node.op, integers)

    def _cast(self, node: Node, index: Index) -> Value:
        source, dtype = node.inputs[0], self._tensors.dtype(node.outputs[0])
        value = self.at(source, index)
        if not isinstance(value, Polynomial):
            return piecewise.applied(
                "Cast", [as_piecewise(value, self._tensors.dtype(source))], dtype
            )
        if dtype == np.bool_:
            return piecewise.applied("Not", [self._compare("Equal", value)], dtype)
        return value

    def _axis_length(self, node: Node, index: Index) -> Value:
        shape = self._tensors.shape(node.inputs[0])
        return shape[node.attrs.get("start") : node.attrs.get("end")][_fixed(index[0])]

    def _counted(self, node: Node, index: Index) -> Value:
        return self.integer(node.inputs[0]) + index[0] * self.integer(node.inputs[2])

    def _filled(self, node: Node, index: Index) -> Value:
        given = node.attrs.get("value")
        value = np.zeros((), np.float32) if given is None else numpy_helper.to_array(given)
        return self._entry(value.reshape(()), ())

    def _reshaped(self, node: Node, index: Index) -> Value:
        old, new = (self._tensors.shape(tensor) for tensor in (node.inputs[0], node.outputs[0]))
        if [length for length in old if length != 1] == [length for length in new if length != 1]:
            places = (place for place, length in zip(index, new, strict=True) if length != 1)
            return self.at(node.inputs[0], tuple(0 if n == 1 else next(places) for n in old))
        flat: Size = 0
        for place, length in zip(index, new, strict=True):
            flat = flat * length + place
        source: list[Size] = []
        for length in reversed(old):
            flat, place = divide(flat, length, indices_only=True)
            if isinstance(length, int) and length == 1:
                flat, place = flat + place, 0
            if least(place) < 0 or least(length - 1 - place) < 0:
                raise Unproved("a Reshape in it mixes up tokens")
            source.insert(0, place)
        if flat != 0:
            raise Unproved("a Reshape in it mixes up tokens")
        return self.at(node.inputs[0], tuple(source))

    def _repeated(self, node: Node, index: Index) -> Value:
        return self.broadcast(node.inputs[0], index, self._tensors.shape(node.outputs[0]))

    def _transposed(self, node: Node, index: Index) -> Value:
        order = list(node.attrs.get("perm") or reversed(range(len(index))))
        return self.at(node.inputs[0], tuple(index[order.index(a)] for a in range(len(index))))

    def _sliced(self, node: Node, index: Index) -> Value:
        source = list(index)
        for axis, span in self.spans(node).items():
            if span is None:
                raise Unproved("the bounds of a Slice in it have no formula")
            source[axis] = span.start + index[axis] * span.step
        return self.at(node.inputs[0], tuple(source))

    def _concatenated(self, node: Node, index: Index) -> Value:
        axis = node.attrs["axis"] % len(index)

        def within(parts: Sequence[Tensor], place: Size) -> Value:
            def first() -> Value:
                return self.at(parts[0], (*index[:axis], place, *index[axis + 1 :]))

            if len(parts) == 1:
                return first()
            length = self._tensors.shape(parts[0])[axis]
            is_first = self._at_least_zero(length - 1 - place)
            return self._choose(is_first, first, lambda: within(parts[1:], place - length), node)

        return within(list(node.inputs), index[axis])

    def _gathered(self, node: Node, index: Index) -> Value:
        data, indices = node.inputs
        shape = self._tensors.shape(data)
        axis = node.attrs.get("axis", 0) % len(shape)
        after = axis + len(self._tensors.shape(indices))
        place = _from_start(self.integer(indices, index[axis:after]), shape[axis])
        return self.at(data, (*index[:axis], place, *index[after:]))

    def _coordinates(self, node: Node, index: Index) -> Index:
        """The element of its data that a GatherND or ScatterND pairs with this index."""
        data, indices = node.inputs[:2]
        *leading, depth = self._tensors.shape(indices)
        lengths = self._tensors.shape(data)[: _fixed(depth)]
        places = (
            _from_start(self.integer(indices, (*index[: len(leading)], axis)), length)
            for axis, length in enumerate(lengths)
        )
        return (*places, *index[len(leading) :])

    def _gathered_nd(self, node: Node, index: Index) -> Value:
        if node.attrs.get("batch_dims"):
            raise Unproved("a GatherND in it has batch axes")
        return self.at(node.inputs[0], self._coordinates(node, index))

    def _overwritten(self, node: Node, index: Index) -> Value:
        """Only as torch writes `x[...] = y`: each update replaces the element at its index."""
        data, _, updates = node.inputs
        is_whole = self._tensors.shape(data) == self._tensors.shape(updates)
        replaces = node.attrs.get("reduction", "none") == "none"
        if not (is_whole and replaces and self._coordinates(node, index) == index):
            raise Unproved("a ScatterND in it does not overwrite the whole of its data")
        return self.at(updates, index)

    def _triangle(self, node: Node, index: Index) -> Value:
        diagonal = node.input(1)
        above = index[-1] - index[-2] - (self.integer(diagonal) if diagonal else 0)
        is_kept = self._at_least_zero(above if node.attrs.get("upper", 1) else -above)
        return self._choose(is_kept, lambda: self.at(node.inputs[0], index), lambda: 0, node)


def as_piecewise(value: Value, dtype: np.dtype) -> Piecewise:
    if isinstance(value, Piecewise):
        return value
    return piecewise.uniform(np.array(_fixed(value)).astype(dtype))


def _as_integer(value: Value) -> Size:
    if not isinstance(value, Piecewise):
        return value
    first = value.values.flat[0]
    if np.any(value.values != first) or not float(first).is_integer():
        raise Unproved("it mixes indices with other values")
    return int(first)


def _fixed(value: Size) -> int:
    if not isinstance(value, int):
        raise Unproved("a number in it depends on a size or an index")
    return value


def _integer_arithmetic(op: str, operands: list[Size]) -> Size:
    if op == "Neg":
        return -operands[0]
    if op in ("Min", "Max"):
        sign = 1 if op == "Max" else -1
        for candidate in operands:
            if all(least(sign * (candidate - other)) >= 0 for other in operands):
                return candidate
        raise Unproved(f"its {op} node takes either operand, depending on a size")
    first, second = operands
    if op == "Div":
        if (exact := quotient(first, second)) is None:
            raise Unproved("it divides with a remainder")
        return exact
    return first * second if op == "Mul" else first + second if op == "Add" else first - second


def _from_start(place: Size, length: Size) -> Size:
    """A negative place counts from the end of the axis."""
    if least(place) >= 0:
        return place
    if most(place) < 0:
        return place + length
    raise Unproved("an index in it may count from either end")


def _span(start: Size, end: Size, step: int, length: Size) -> Span:
    if isinstance(start, int) and isinstance(end, int) and isinstance(length, int) and step > 0:
        taken = range(length)[start:end:step]
        return Span(taken.start, step, len(taken))
    if (start, step) == (-1, -1) and most(end) <= -ENDLESS:
        return Span(length - 1, step, length)
    start = 0 if most(start) <= -ENDLESS else _from_start(start, length)
    end = length if least(end) >= ENDLESS else _from_start(end, length)
    end = length if least(end - length) >= 0 else end
    if step == 1 and least(start) >= 0 and least(end - start) >= 0:
        if least(length - end) >= 0:
            return Span(start, step, end - start)
        if isinstance(length, int) and length > 1:
            return Span(start, step, end - start, may_overrun=True)
    raise Unproved("a Slice in it may be clamped")

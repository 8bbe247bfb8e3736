"""Read elementwise nodes as algebra, so that what they compute is known for every value.

A formula is a polynomial in two kinds of factor: some columns of the source, perhaps clamped, and
tanh or erf of a polynomial in such columns. These are the only ops that are read, and each step is
an identity of real numbers, so equal formulas are one function:

- Add, Sub, Neg, Mul, Sum, Div by a number, and Pow by 2 or 3, where a number is a fixed scalar;
- Tanh, Erf and the ops that are defined by them: Sigmoid, Gelu, FastGelu, QuickGelu and Swish;
- Relu, Clip, Min and Max of bare columns, whose bounds become part of the formula;
- Split and Slice of bare columns, along the last axis;
- Identity, and Cast to float32 or to the model's own type.

Floats are not real numbers: (x + 2^23) - 2^23 rounds x. So no terms may cancel, and every
coefficient must be of moderate size. The nodes then differ from their formula only by rounding.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import add

import numpy as np
from onnx import helper

from onnxq.analysis.column_cuts import CUTS, cut_columns
from onnxq.analysis.unproved import Unproved
from onnxq.graph import Model, Node, Tensor
from onnxq.graph.ir import producer
from onnxq.graph.ops import ELEMENTWISE, MICROSOFT

MOST_NODES = 24
_MOST_TERMS, _MOST_FACTORS = 8, 4
_LARGEST_COEFFICIENT = 256  # and its reciprocal is the smallest


@dataclass(frozen=True)
class Columns:
    indices: range
    low: float = -math.inf
    high: float = math.inf


@dataclass(frozen=True)
class Curve:
    name: str  # "tanh" or "erf"
    argument: Formula


Factors = tuple[Columns | Curve, ...]


@dataclass(frozen=True)
class Formula:
    """A sum of terms, each a coefficient times factors. Both come in one fixed order."""

    terms: tuple[tuple[Factors, float], ...]

    @staticmethod
    def of(value: Formula | Columns | Curve | float) -> Formula:
        if isinstance(value, Formula):
            return value
        return _sum([((value,), 1.0) if isinstance(value, Columns | Curve) else ((), value)])

    def __add__(self, other: Formula | float) -> Formula:
        return _sum([*self.terms, *Formula.of(other).terms])

    def __mul__(self, other: Formula | float) -> Formula:
        others = Formula.of(other).terms
        return _sum((f + g, a * b) for f, a in self.terms for g, b in others)

    def factors(self) -> list[Columns | Curve]:
        return list(dict.fromkeys(factor for factors, _ in self.terms for factor in factors))

    def coefficient(self, *factors: Columns | Curve) -> float:
        return dict(self.terms).get(_ordered(factors), 0.0)

    def number(self) -> float:
        if self.factors():
            raise Unproved("it is not a number")
        return self.coefficient()

    def columns(self) -> Columns:
        for factor in self.factors():
            if isinstance(factor, Columns) and self == Formula.of(factor):
                return factor
        raise Unproved("it is not bare columns")

    def is_close(self, other: Formula, tolerance: float) -> bool:
        """Whether they differ only in their coefficients, and by this share of each at most."""
        if _outline(self) != _outline(other):
            return False
        pairs = zip(_coefficients(self), _coefficients(other), strict=True)
        return all(math.isclose(a, b, rel_tol=tolerance) for a, b in pairs)


def _outline(part: Formula | Columns | Curve) -> str:
    """All but the coefficients."""
    if isinstance(part, Formula):
        return " + ".join(" * ".join(map(_outline, factors)) or "1" for factors, _ in part.terms)
    return f"{part.name}({_outline(part.argument)})" if isinstance(part, Curve) else repr(part)


def _coefficients(formula: Formula) -> list[float]:
    found = []
    for factors, coefficient in formula.terms:
        found.append(coefficient)
        for curve in (factor for factor in factors if isinstance(factor, Curve)):
            found += _coefficients(curve.argument)
    return found


def _ordered(factors: Iterable[Columns | Curve]) -> Factors:
    return tuple(sorted(factors, key=_outline))


def _sum(terms: Iterable[tuple[Factors, float]]) -> Formula:
    total: dict[Factors, float] = {}
    for unordered, coefficient in terms:
        factors = _ordered(unordered)
        if total.get(factors, 0) * coefficient < 0:
            raise Unproved("terms cancel")
        if coefficient:
            total[factors] = total.get(factors, 0) + coefficient
    if len(total) > _MOST_TERMS or any(len(factors) > _MOST_FACTORS for factors in total):
        raise Unproved("it is too long")
    return Formula(tuple(sorted(total.items(), key=lambda term: [*map(_outline, term[0])])))


def _curve(name: str, argument: Formula) -> Formula:
    if any(isinstance(factor, Curve) for factor in argument.factors()):
        raise Unproved("curves are nested")
    return Formula.of(Curve(name, argument))


def sigmoid(x: Formula) -> Formula:
    return (_curve("tanh", x * 0.5) + 1) * 0.5


def gelu(x: Formula) -> Formula:
    return x * (_curve("erf", x * math.sqrt(0.5)) + 1) * 0.5


def gelu_tanh(x: Formula) -> Formula:
    return x * sigmoid((x + x * x * x * 0.044715) * math.sqrt(8 / math.pi))


def clamp(x: Formula, low: float = -math.inf, high: float = math.inf) -> Formula:
    columns = x.columns()
    if not low <= high:
        raise Unproved("its bounds are crossed")
    # Adding 0.0 turns -0.0 into 0.0.
    new_low, new_high = (min(max(end, low), high) + 0.0 for end in (columns.low, columns.high))
    return Formula.of(replace(columns, low=new_low, high=new_high))


def _power(x: Formula, exponent: Formula) -> Formula:
    if exponent.number() not in (2, 3):
        raise Unproved("it is no square or cube")
    return x * x * x if exponent.number() == 3 else x * x


def _bounded(side: str, *operands: Formula) -> Formula:
    x, bound = sorted(operands, key=lambda operand: not operand.factors())
    return clamp(x, **{side: bound.number()})


_RULES: dict[str, Callable[..., Formula]] = {
    "Add": add,
    "Div": lambda x, divisor: x * (1 / divisor.number()),
    "Erf": lambda x: _curve("erf", x),
    "Identity": lambda x: x,
    "Max": lambda *operands: _bounded("low", *operands),
    "Min": lambda *operands: _bounded("high", *operands),
    "Mul": lambda x, y: x * y,
    "Neg": lambda x: x * -1,
    "Pow": _power,
    "Relu": lambda x: clamp(x, low=0),
    "Sigmoid": sigmoid,
    "Sub": lambda x, y: x + y * -1,
    "Sum": lambda *terms: reduce(add, terms),
    "Tanh": lambda x: _curve("tanh", x),
}


class FormulaReader:
    """Reads tensors as formulas of the sources, whose columns are numbered side by side."""

    def __init__(
        self, model: Model, sources: Sequence[Tensor], width: int, dtype: np.dtype, rank: int | None
    ) -> None:
        self._constants, self._dtype, self._rank = model.constants, dtype, rank
        self._formulas = {
            source: Formula.of(Columns(range(index * width, (index + 1) * width)))
            for index, source in enumerate(sources)
        }
        self.types = dict.fromkeys(sources, dtype)
        self.nodes: list[Node] = []  # those that were read, in order

    def read(self, tensor: Tensor, depth: int = 0) -> Formula:
        """Raises Unproved, or one of MISFITS."""
        if tensor in self._formulas:
            return self._formulas[tensor]
        if (value := self._constants.fixed_value(tensor)) is not None:
            if value.size != 1 or value.ndim > (self._rank or 1):
                raise Unproved("a constant is no scalar, or would add axes")
            return Formula.of(float(value.item()))
        node = producer(tensor)
        if (
            node is None
            or node.op not in (*ELEMENTWISE, *CUTS)
            or depth + len(self.nodes) > MOST_NODES
        ):
            raise Unproved("it is not made from the sources alone")
        operands = node.inputs[:1] if node.is_op(*CUTS) else node.inputs
        formulas = [self.read(t, depth + 1) if t.name else None for t in operands]
        dtype, *_ = (self.types[t] for t in operands if t in self.types)  # constants have none
        if node.is_op("Cast"):
            dtype = helper.tensor_dtype_to_np_dtype(node.attrs["to"])
        if dtype not in (self._dtype, np.float32):
            raise Unproved("a Cast rounds it")
        for output, formula in zip(node.outputs, self._apply(node, *formulas), strict=True):
            sizes = np.abs(_coefficients(formula))
            if not np.all((sizes <= _LARGEST_COEFFICIENT) & (sizes >= 1 / _LARGEST_COEFFICIENT)):
                raise Unproved("a coefficient is far from 1")
            self._formulas[output], self.types[output] = formula, dtype
        self.nodes.append(node)
        return self._formulas[tensor]

    def _apply(self, node: Node, x: Formula | None, *others: Formula | None) -> list[Formula]:
        if x is None:
            raise Unproved("an input is absent")
        if node.is_op(*CUTS):
            columns = x.columns()
            parts = cut_columns(self._constants, node, columns.indices, self._rank)
            return [Formula.of(replace(columns, indices=part)) for part in parts]
        if node.is_op("Clip") and not node.attrs:
            bounds = zip(("low", "high"), others, strict=False)
            return [clamp(x, **{side: bound.number() for side, bound in bounds if bound})]
        if node.is_op(*_RULES) and all(others):
            return [_RULES[node.op](x, *others)]
        if any(others) or node.domain not in ("", MICROSOFT):
            raise Unproved(f"{node.op} is not read")
        if node.op == "Cast":
            return [x]
        if node.op == "FastGelu" or (node.op == "Gelu" and node.attrs.get("approximate") == "tanh"):
            return [gelu_tanh(x)]
        if node.op == "Gelu":
            return [gelu(x)]
        if node.op in ("QuickGelu", "Swish"):
            alpha = node.attrs.get("alpha", 1.702 if node.op == "QuickGelu" else 1.0)
            return [x * sigmoid(x * alpha)]
        raise Unproved(f"{node.op} is not read")

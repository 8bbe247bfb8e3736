"""Integers that depend on the sizes of a graph's inputs, such as batch × (past + tokens)."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field


@dataclass(frozen=True, order=True)
class Symbol:
    """A size, which is at least `least`, or an index, which also stays under `end`."""

    name: str
    least: int = field(default=1, compare=False)
    end: "Size | None" = field(default=None, compare=False)


Monomial = tuple[Symbol, ...]  # a product, in sorted order


@dataclass(frozen=True)
class Polynomial:
    """Never a constant: arithmetic gives a plain int for one."""

    terms: frozenset[tuple[Monomial, int]]

    def __add__(self, other: "Size") -> "Size":
        return _sum_of([*self.terms, *terms_of(other)])

    def __mul__(self, other: "Size") -> "Size":
        return _sum_of(
            (tuple(sorted(ours + theirs)), our_factor * their_factor)
            for ours, our_factor in self.terms
            for theirs, their_factor in terms_of(other)
        )

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> "Size":
        return self * -1

    def __sub__(self, other: "Size") -> "Size":
        return self + -other

    def __rsub__(self, other: "Size") -> "Size":
        return -self + other

    def __str__(self) -> str:
        products = ([str(factor), *(s.name for s in symbols)] for symbols, factor in self.terms)
        return " + ".join(sorted(map("*".join, products)))


Size = int | Polynomial
Shape = tuple[Size, ...]


def size_symbol(name: str, least: int = 1) -> Polynomial:
    return _alone(Symbol(name, least))


def index_symbol(name: str, end: Size) -> Size:
    """Any index along an axis of this length."""
    return 0 if end == 1 else _alone(Symbol(name, 0, end))


def _alone(symbol: Symbol) -> Polynomial:
    return Polynomial(frozenset({((symbol,), 1)}))


def terms_of(value: Size) -> Iterable[tuple[Monomial, int]]:
    return value.terms if isinstance(value, Polynomial) else [((), value)]


def _sum_of(terms: Iterable[tuple[Monomial, int]]) -> Size:
    factors: dict[Monomial, int] = {}
    for symbols, factor in terms:
        factors[symbols] = factors.get(symbols, 0) + factor
    kept = frozenset(term for term in factors.items() if term[1])
    return Polynomial(kept) if any(symbols for symbols, _ in kept) else factors.get((), 0)


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def _substituted(value: Size, symbol: Symbol, replacement: Size) -> Size:
    result: Size = 0
    for symbols, factor in terms_of(value):
        result += factor * product(replacement if s == symbol else _alone(s) for s in symbols)
    return result


def least(value: Size) -> float:
    """A lower bound over all sizes and indices, which is -inf if none is found."""
    if isinstance(value, int):
        return value
    symbols = {symbol for monomial, _ in value.terms for symbol in monomial}
    for symbol in sorted(symbols):
        if symbol.end is None:
            continue
        if any(monomial.count(symbol) > 1 for monomial, _ in value.terms):
            return -math.inf
        # It is linear in this index, so it is least at one of the index's ends.
        return min(least(_substituted(value, symbol, end)) for end in (0, symbol.end - 1))
    # Count each size from its least value. It can then only grow, unless a factor is negative.
    shifted: Size = value
    for symbol in symbols:
        shifted = _substituted(shifted, symbol, _alone(symbol) + symbol.least)
    factors = dict(terms_of(shifted))
    constant = factors.pop((), 0)
    return constant if all(factor > 0 for factor in factors.values()) else -math.inf


def most(value: Size) -> float:
    return -least(-value)


def divide(value: Size, divisor: Size, *, indices_only: bool = False) -> tuple[Size, Size]:
    """The quotient and remainder of long division, optionally of just the terms with an index."""
    if isinstance(value, int) and isinstance(divisor, int):
        return divmod(value, divisor)
    leading, leading_factor = max(terms_of(divisor), key=lambda term: (len(term[0]), term[0]))

    def is_divisible(symbols: Monomial, factor: int) -> bool:
        has_index = any(symbol.end is not None for symbol in symbols)
        is_multiple = factor % leading_factor == 0 and Counter(leading) <= Counter(symbols)
        return factor != 0 and is_multiple and (has_index or not indices_only)

    whole: Size = 0
    while term := next((term for term in terms_of(value) if is_divisible(*term)), None):
        rest = tuple(sorted((Counter(term[0]) - Counter(leading)).elements()))
        part = _sum_of([(rest, term[1] // leading_factor)])
        whole, value = whole + part, value - part * divisor
    return whole, value


def quotient(value: Size, divisor: Size) -> Size | None:
    """None unless the division leaves nothing over."""
    if divisor == 0:
        return None
    whole, remainder = divide(value, divisor)
    return whole if remainder == 0 else None

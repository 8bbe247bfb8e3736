"""A mask's value at one query and key, as a small table that covers every query and key.

The value may depend on three things, each of which is an axis of the table:

- The key's age: the query's slot less the key's. Comparisons cut the ages into a few ranges, and
  the value is the same all through each range.
- The padding mask's value at the key. The table holds the result for each of FLAGS. Between the
  two lowest and between the two highest the result is monotonic, so they bound all the others.
- Comparisons that the age does not decide. Each adds a leading axis that holds both outcomes.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from onnxq.analysis.unproved import Unproved

FLAGS = np.array([-(2**24), -1, 0, 1, 2, 2**24])
_LARGEST_HALF_FLAG = 2**15  # a graph that casts its mask to float16 cannot tell larger ones apart

COMPARISONS: dict[str, Callable[..., np.ndarray]] = {
    "Equal": np.equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
}
# Each is monotonic in one operand while the others stay put. For Div, that is the first.
ARITHMETIC: dict[str, Callable[..., np.ndarray]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Neg": np.negative,
    "Min": lambda *operands: reduce(np.minimum, operands),
    "Max": lambda *operands: reduce(np.maximum, operands),
}
LOGIC: dict[str, Callable[..., np.ndarray]] = {
    "And": np.logical_and,
    "Or": np.logical_or,
    "Xor": np.logical_xor,
    "Not": np.logical_not,
    "Where": np.where,
}


class Piecewise(NamedTuple):
    edges: tuple[int, ...]  # the ages at which a new range starts
    values: np.ndarray  # [..., range of ages, flag]

    def at(self, ages: np.ndarray) -> np.ndarray:
        return self.values[..., np.searchsorted(self.edges, ages, side="right"), :]


def by_age(edges: Sequence[int], values: np.ndarray) -> Piecewise:
    """`values` is [..., range of ages]."""
    return Piecewise(tuple(edges), np.repeat(values[..., None], len(FLAGS), axis=-1))


def uniform(value: np.ndarray) -> Piecewise:
    return by_age((), value.reshape(1))


def padding_flag(dtype: np.dtype) -> Piecewise:
    """The padding mask's own value."""
    low, high = (0, 1) if dtype == np.bool_ else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    flags = [min(max(flag, low), high) for flag in FLAGS.tolist()]
    return Piecewise((), np.array([flags], dtype))


def sample_ages(edges: Sequence[int]) -> np.ndarray:
    """One age from each range."""
    return np.array([edges[0] - 1, *edges] if edges else [0], np.float64)


def applied(op: str, operands: Sequence[Piecewise], dtype: np.dtype) -> Piecewise:
    """The result of a Cast, or of an op in one of the three tables, in the graph's own types."""
    edges = sorted({edge for operand in operands for edge in operand.edges})
    arrays = [operand.at(sample_ages(edges)) for operand in operands]
    with np.errstate(all="ignore"):
        if op == "Cast":
            result = _cast(arrays[0], dtype)
        elif op in COMPARISONS:
            result = _compared(op, *arrays)
        elif op in ARITHMETIC:
            result = _computed(op, arrays, dtype)
        else:
            result = LOGIC[op](*arrays)
    if np.isnan(result.astype(np.float64)).any():
        raise Unproved("it can be NaN")
    return Piecewise(tuple(edges), result)


def _follows_flag(array: np.ndarray) -> bool:
    """Whether the values still change beyond the flags -1 and 2."""
    return bool(np.any(array[..., [0, -1]] != array[..., [1, -2]]))


def _compared(op: str, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    order = (first > second).astype(int) - (first < second)
    if _follows_flag(order) or (_follows_flag(first) and _follows_flag(second)):
        raise Unproved("it tells large values of the padding mask apart")
    return COMPARISONS[op](first, second)


def _computed(op: str, arrays: list[np.ndarray], dtype: np.dtype) -> np.ndarray:
    following = [index for index, array in enumerate(arrays) if _follows_flag(array)]
    if len(following) > 1 or (op == "Div" and following == [1]):
        raise Unproved("it is not monotonic in the padding mask")
    return _as_type(ARITHMETIC[op](*(array.astype(np.float64) for array in arrays)), dtype)


def _cast(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if dtype == np.bool_:
        return ~_compared("Equal", array, np.zeros_like(array))
    values = array.astype(np.float64)
    if dtype == np.float16 and array.dtype.kind in "iu":
        values = np.where(_follows_flag(array), _within_half(values), values)
    return _as_type(values, dtype)


def _within_half(values: np.ndarray) -> np.ndarray:
    is_outermost = np.abs(values) == FLAGS[-1]
    return np.where(is_outermost, np.sign(values) * _LARGEST_HALF_FLAG, values)


def _as_type(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    result = values.astype(dtype)
    if dtype.kind in "iu" and (np.any(result != values) or np.any(np.abs(values) > 2**53)):
        raise Unproved("an integer in it is cut off or wraps around")
    return result

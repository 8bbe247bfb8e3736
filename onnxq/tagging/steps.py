"""What happens between a value and its parent: a norm, an activation function, a bias, a view."""

import math
from dataclasses import dataclass
from enum import Enum, auto

from onnxq.graph.ops import RESHAPES
from onnxq.tagging.flow import ACTIVATION, NORM, Op, Reader, Value

# These leave a value as it was, to within rounding.
_COPIES = {
    *("Cast", "Identity", "Dropout", "QuantizeDequantize"),
    *("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear"),
}
_SUMS = {"ReduceMean", "ReduceSum", "ReduceSumSquare", "ReduceL2", "GlobalAveragePool"}
_SQUARE_ROOTS = {"Sqrt", "Pow", "ReduceL2"}
_MAX_STEP_OPS = 100  # far more than any norm or activation function has


class Step(Enum):
    NORMALIZE = auto()
    CENTER = auto()
    ACTIVATE = auto()
    SCALE = auto()
    BIAS = auto()
    VIEW = auto()
    COPY = auto()
    OTHER = auto()


@dataclass(frozen=True)
class Place:
    """A value and the readers that would see it rounded; `whole` adds a graph's output to them."""

    value: Value
    readers: tuple[Reader, ...]
    whole: bool = False


@dataclass(frozen=True)
class NormSpan:
    """Where a norm starts and ends. It is a guess from op types: analysis/norms.py proves one."""

    op: Op
    input: Place
    output: Value


def everywhere(value: Value) -> Place:
    return Place(value, tuple(value.readers), whole=True)


def only(reader: Reader) -> Place:
    return Place(reader.value, (reader,))


def ops_of_step(value: Value, limit: float = math.inf) -> list[Op]:
    """The ops that compute a value from its parent."""
    ops = {value.op: None} if value.op and value.parent else {}
    pending = list(ops)
    while pending and len(ops) < limit:
        for reader in pending.pop().inputs:
            before = reader.value.op
            if reader.value is not value.parent and before and before not in ops:
                ops[before] = None
                pending.append(before)
    return list(ops)


def step_of(value: Value) -> Step:
    ops = ops_of_step(value, _MAX_STEP_OPS)
    if len(ops) >= _MAX_STEP_OPS:
        return Step.OTHER
    kinds = {kind for op in ops for kind in op.kind.split("+")}
    if "Round" in kinds or (ops and kinds <= _COPIES):
        return Step.COPY
    kinds -= _COPIES
    if NORM in kinds or (kinds & _SUMS and kinds & _SQUARE_ROOTS and kinds & {"Mul", "Div"}):
        return Step.NORMALIZE
    if kinds == {"ReduceMean", "Sub"}:
        return Step.CENTER
    if ACTIVATION in kinds:
        return Step.ACTIVATE
    if len(ops) == 1 and len(ops[0].inputs) == 1:
        if kinds <= RESHAPES:
            return Step.VIEW
        if kinds <= {"Mul", "Div"}:
            return Step.SCALE
        if kinds <= {"Add", "Sub"}:
            return Step.BIAS
    return Step.OTHER


def path(value: Value, start: Value | None = None) -> list[Value]:
    """The results of the steps from `start`, or the root, down to a value."""
    values = []
    while value is not start and value.parent:
        values.append(value)
        value = value.parent
    return values[::-1]


def steps(value: Value, start: Value | None = None) -> set[Step]:
    return set(map(step_of, path(value, start)))


def is_view_of(value: Value, start: Value) -> bool:
    """Only copies and reshapes lie between the two, and `start` does come before `value`."""
    while value is not start:
        if not value.parent or step_of(value) not in (Step.VIEW, Step.COPY):
            return False
        value = value.parent
    return True


def entering(value: Value) -> tuple[Reader, ...]:
    """Where the step that ends in a value reads its parent."""
    return tuple(r for op in ops_of_step(value) for r in op.inputs if r.value is value.parent)


def towards(start: Value, *ends: Reader) -> Place:
    """An ancestor of the ends, as read on the way to them and not by anything else."""
    readers: dict[Reader, None] = {}
    for end in ends:
        between = path(end.value, start)
        readers.update(dict.fromkeys(entering(between[0]) if between else (end,)))
    return Place(start, tuple(readers))


def next_step(value: Value) -> Value | None:
    """The result of the one op that reads a value, if it reads nothing else."""
    if len(value.readers) != 1 or (value.tensor is not None and value.tensor.is_output):
        return None
    result = value.readers[0].op.outputs[0]
    return result if result.parent is value else None


def is_only_viewed(start: Value, end: Value) -> bool:
    """`end` is a view of `start`, which nothing else reads."""
    return is_view_of(end, start) and all(
        value.parent and len(value.parent.readers) == len(entering(value))
        for value in path(end, start)
    )


def after_bias(value: Value) -> Value:
    """A projection's result with its bias, which may follow a cast or a rescaling of integers."""
    ahead = next_step(value)
    while ahead and step_of(ahead) in (Step.COPY, Step.SCALE, Step.VIEW):
        ahead = next_step(ahead)
    return ahead if ahead and step_of(ahead) is Step.BIAS else value


def norm_between(start: Value, end: Value) -> NormSpan | None:
    """The last norm on the way from an ancestor to a value."""
    normalized = [value for value in path(end, start) if step_of(value) is Step.NORMALIZE]
    return _whole_norm(normalized[-1], start) if normalized else None


def norm_after(value: Value) -> NormSpan | None:
    """The norm that a root passes through before anything else reads it."""
    normalized = next((v for v in value.members if step_of(v) is Step.NORMALIZE), None)
    if normalized is None:
        return None
    norm = _whole_norm(normalized, value)
    entry = norm.input
    is_only_reader = len(entry.readers) == len(entry.value.readers)
    return norm if is_only_reader and is_only_viewed(value, entry.value) else None


def _whole_norm(normalized: Value, start: Value) -> NormSpan:
    """Widen the dividing step to the centering before it, and the gain and bias after it."""
    first = normalized
    while (
        (before := first.parent)
        and before is not start
        and step_of(before) in (Step.CENTER, Step.COPY)
    ):
        first = before
    last, wanted = normalized, [Step.SCALE, Step.BIAS]
    while (ahead := next_step(last)) and (step := step_of(ahead)) in (*wanted, Step.COPY):
        last = ahead
        if step in wanted:
            wanted = wanted[wanted.index(step) + 1 :]
    assert normalized.op and first.parent
    return NormSpan(normalized.op, Place(first.parent, entering(first)), last)

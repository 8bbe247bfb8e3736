"""Finding the lengths at which a model's behaviour changes, so that both sides can be checked.

A branch on a length is either kept in the graph, as a sliding window's mask is, or frozen: for a
Python `if`, torch traces one side and records the condition as a guard. Many guards are harmless,
so the graph is run against torch just past each, and only a difference counts.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import onnx_ir as ir
import sympy
import torch
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from onnxq.errors import InputError
from onnxq.exporting.subject import Shapes, Subject
from onnxq.exporting.support import OTHER_EXPORTER
from onnxq.exporting.tracing import capture_program

LONGEST_CHECKED = 8193  # attention takes memory for the square of this
_LONGEST_SOUGHT = 2**24
_MOST_CAPTURES = 8
_NEARBY = 16  # this many lengths are tried one by one, for guards such as `length % 8 == 0`
# A branch that the graph keeps is right by construction, so checking it must be cheap.
_CHEAP_TOKENS, _CHEAP_ELEMENTS = 1025, 2**26
_COMPARING_OPS = {"Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Max", "Min"}
_COUNTING_OPS = {"Div", "Mod", "Sub"}  # as in position // chunk, or position - window
_BATCH, _NEW, _PAST, _TOTAL = "batch", "sequence", "past_sequence", "total_sequence"
_MODULE_ADVICE = "To export it for one size, give dynamic_axes without that axis"

Sizes = dict[str, int]  # by the name of a free axis


class Case(NamedTuple):
    axis: str
    size: int
    shapes: Shapes
    last_position: int | None = None  # if the text is to end later than its length says

    @property
    def name(self) -> str:
        return f"{self.axis} = {self.size}"


class _Traced:
    """The free axes of a traced program, and the guards that torch put on them."""

    def __init__(self, subject: Subject, program: Any) -> None:
        names = program.graph_signature.user_inputs
        fakes = [node.meta["val"] for node in program.graph.nodes if node.name in names]
        self.sizes: Sizes = {}
        self._dims: dict[str, list[Any]] = {}
        self._axis_of: dict[Any, str] = {}
        environment = None
        for name, fake in zip(subject.inputs, fakes, strict=True):
            self._dims[name] = [_expression(size) for size in fake.shape]
            for index, symbol in enumerate(self._dims[name]):
                if symbol.is_Symbol:
                    axis = self._axis_of.setdefault(symbol, subject.axes[name][index])
                    self.sizes[axis] = fake.shape[index].node.hint
                    environment = fake.shape[index].node.shape_env
        self.guards = self._read_guards(program, environment) if environment else []

    def _read_guards(self, program: Any, environment: Any) -> list[Any]:
        deferred = environment.deferred_runtime_asserts.values()
        recorded = [*environment.guards, *(each for group in deferred for each in group)]
        guards = [environment.replace(each.expr) for each in recorded]
        for symbol, bounds in program.range_constraints.items():
            guards.append(symbol >= bounds.lower)
            guards += [symbol <= bounds.upper] if bounds.upper <= _LONGEST_SOUGHT else []
        # The others are about tensors' values, or are always true.
        ours = (g for g in guards if g.free_symbols and g.free_symbols <= self._axis_of.keys())
        return list(dict.fromkeys(ours))

    @property
    def axes(self) -> list[str]:
        """Those that can be chosen: the total length follows from the past and the new tokens."""
        filled = (axis for axis, size in self.sizes.items() if size)  # an empty one cannot grow
        return [axis for axis in filled if axis != _TOTAL or _NEW not in self.sizes]

    def _values(self, changes: Sizes) -> dict[Any, int]:
        sizes = self.sizes | changes
        if {_TOTAL, _NEW} <= sizes.keys():
            parts = sizes.keys() & {_PAST, _NEW}
            sizes[_TOTAL] += sum(sizes[part] - self.sizes[part] for part in parts)
        return {symbol: sizes[axis] for symbol, axis in self._axis_of.items()}

    def shapes(self, changes: Sizes) -> Shapes:
        values = self._values(changes)
        return {n: tuple(_evaluate(d, values) for d in dims) for n, dims in self._dims.items()}

    def holds(self, guard: Any, axis: str, size: int) -> bool:
        return bool(_evaluate(guard, self._values({axis: size})))

    def tokens(self, axis: str, size: int) -> int:
        """The length of the text if `axis` has this size."""
        other = {_PAST: _NEW, _NEW: _PAST}.get(axis, "")
        return size + self.sizes.get(other, 0)

    def past_guard(self, guard: Any, axis: str) -> Iterator[int]:
        """Sizes at which `guard` fails: the nearest above and below, each after a farther one."""
        traced = self.sizes[axis]
        likely = {2**power for power in range(_LONGEST_SOUGHT.bit_length())}
        likely |= {*range(max(traced - _NEARBY, 1), traced + _NEARBY)}
        for number in (abs(int(each)) for each in guard.atoms(sympy.Integer)):
            for other in filter(None, (1, *self.sizes.values())):
                likely |= {number, number + other, number - other, number // other}
        above = sorted(size for size in likely if traced < size <= _LONGEST_SOUGHT)
        below = sorted((size for size in likely if 0 < size < traced), reverse=True)
        # Just past a limit, the two branches may differ by very little.
        if nearest := self._first_failure(guard, axis, above):
            farther = min(2 * nearest + 1, LONGEST_CHECKED)
            if farther > nearest and not self.holds(guard, axis, farther):
                yield farther
            yield nearest
        if nearest := self._first_failure(guard, axis, below):
            if nearest > 1 and not self.holds(guard, axis, nearest // 2):
                yield nearest // 2
            yield nearest

    def _first_failure(self, guard: Any, axis: str, sizes: list[int]) -> int | None:
        good = self.sizes[axis]
        for bad in sizes:
            if self.holds(guard, axis, bad):
                good = bad
                continue
            while abs(bad - good) > 1:
                middle = (good + bad) // 2
                good, bad = (middle, bad) if self.holds(guard, axis, middle) else (good, middle)
            return bad
        return None


def _evaluate(expression: Any, values: dict[Any, int]) -> int:
    try:  # with Python's own integers, which is far faster than substitution
        return int(sympy_interp(PythonReferenceAnalysis, values, expression))
    except ZeroDivisionError:
        return 0
    except (KeyError, NotImplementedError):  # a function that torch's interpreter lacks
        result = expression.subs(values)
        return int(result if result.is_number else bool(result))


def _expression(size: Any) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


def frozen_branches(subject: Subject, program: Any) -> list[Case]:
    """The cases at which the trace's guards fail.

    One limit hides the next: torch records no `n > 500` if it knows that `n <= 40`. So the model
    is captured again past each upper limit.
    """
    cases: dict[str, Case] = {}
    captured: set[str] = set()
    pending = [_Traced(subject, program)]
    while pending:
        traced = pending.pop()
        for guard, axis, size in _crossings(traced, subject):
            case = Case(axis, size, traced.shapes({axis: size}))
            if size > LONGEST_CHECKED:
                if capture_program(subject, case.shapes):  # or else torch does not take it either
                    raise refusal(subject, case, "which is too long to check")
                continue
            is_limit = not isinstance(guard, sympy.Eq | sympy.Ne)
            is_just_past = size > traced.sizes[axis] and traced.holds(guard, axis, size - 1)
            if is_limit and is_just_past and case.name not in captured:
                captured.add(case.name)
                if len(captured) > _MOST_CAPTURES:
                    raise refusal(subject, case, "and at too many other sizes to check")
                if beyond := capture_program(subject, case.shapes):
                    pending.append(_Traced(subject, beyond))
            cases.setdefault(case.name, case)
    return list(cases.values())


def traced_case(subject: Subject, program: Any, axis: str) -> Case:
    """The shapes that `program` was traced at, named after one axis."""
    traced = _Traced(subject, program)
    return Case(axis, traced.sizes[axis], traced.shapes({}))


def _crossings(traced: _Traced, subject: Subject) -> Iterator[tuple[Any, str, int]]:
    for guard in traced.guards:
        for axis in traced.axes:
            for size in traced.past_guard(guard, axis):
                if traced.tokens(axis, size) <= (subject.longest or _LONGEST_SOUGHT):
                    yield guard, axis, size


def kept_branches(subject: Subject, program: Any, graph: ir.Graph) -> Iterator[Case]:
    """Cases on both sides of each number that the graph compares a length or a position with.

    A text that would be costly to read is stood in for by its last few positions.
    """
    traced = _Traced(subject, program)
    axes = [axis for axis in traced.axes if axis != _BATCH]
    if _PAST in axes and _NEW in axes:
        axes.remove(_NEW)  # a long cache is cheaper than a long step
    one_row = {_BATCH: 1} if _BATCH in traced.sizes else {}
    for length in sorted({limit + side for limit in _limits(graph) for side in (0, 1)}):
        for axis in axes:
            size = length - traced.tokens(axis, 0)
            if size < 1:
                continue
            shapes = traced.shapes(one_row | {axis: size})
            elements = sum(torch.Size(shape).numel() for shape in shapes.values())
            is_cheap = elements <= _CHEAP_ELEMENTS and (axis == _PAST or size <= _CHEAP_TOKENS)
            if is_cheap and length <= (subject.longest or length):
                yield Case(_TOTAL if axis == _PAST else axis, length, shapes)
            elif "position_ids" in subject.inputs and length <= (subject.longest or length) + 1:
                yield Case("position", length - 1, traced.shapes(one_row), length - 1)


def _limits(graph: ir.Graph) -> Iterator[int]:
    for node in graph:
        if node.op_type not in _COMPARING_OPS | _COUNTING_OPS:
            continue
        for value in filter(None, node.inputs):
            constant = ir.convenience.get_const_tensor(value)
            if constant is not None and constant.size == 1 and constant.dtype.is_integer():
                number = int(constant.numpy().item())
                if 2 < number <= _LONGEST_SOUGHT:  # 1 and 2 are arithmetic, and no model's limit
                    yield number


def refusal(subject: Subject, case: Case, detail: str) -> InputError:
    # Only a transformers model has a longest input, and its code is not the user's to change.
    advice = OTHER_EXPORTER if subject.longest else _MODULE_ADVICE
    return InputError(
        f"unsupported architecture: {type(subject.module).__name__} takes another branch at "
        f"{case.name}, {detail}. A graph cannot keep a Python `if` on a size. {advice}"
    )

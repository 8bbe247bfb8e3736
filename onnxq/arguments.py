"""Hold the public functions' arguments to their annotations, so that an error names the cause."""

import functools
import inspect
import itertools
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from numbers import Integral, Real
from types import NoneType, UnionType
from typing import Any, TypeVar, Union, cast, get_args, get_origin, get_type_hints

import numpy as np

from onnxq.errors import InputError

Function = TypeVar("Function", bound=Callable[..., Any])

# What else Python programs pass for these.
_ACCEPTED: dict[type, Any] = {bool: Integral | None, int: Integral, float: Real}
_WORDS = {"NoneType": "None", "PathLike": "Path", "Iterable": "list", "Sequence": "list"}


class _NotImported:
    """Stands for a module that only annotations name. No value has one of its types yet."""

    def __getattr__(self, name: str) -> type:
        return type(name, (), {})


def checked_arguments(function: Function) -> Function:
    """A function that takes NumPy's scalars as Python's, and raises InputError for a wrong type."""
    parameters = inspect.signature(function).parameters.values()
    in_order = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "")

    @functools.wraps(function)
    def checked(*positional: Any, **named: Any) -> Any:
        late = {name: sys.modules.get(name) or _NotImported() for name in ("onnx", "onnxruntime")}
        hints = get_type_hints(function, localns=late)

        def check(name: str, value: Any) -> Any:
            value = value.item() if isinstance(value, np.generic) else value
            if not _fits(value, hints.get(name, Any)):
                given = f"{type(value).__name__} {value!r:.60}" if value is not None else "None"
                raise InputError(f"'{name}' must be {_in_words(hints[name])}; got {given}")
            return value

        names = itertools.chain(in_order, itertools.repeat(rest))
        keywords = {name: check(name, value) for name, value in named.items()}
        return function(*map(check, names, positional), **keywords)

    return cast(Function, checked)


def _is_union(hint: Any) -> bool:
    return get_origin(hint) in (Union, UnionType)


def _fits(value: Any, hint: Any) -> bool:
    if _is_union(hint):
        return any(_fits(value, option) for option in get_args(hint))
    kind = get_origin(hint) or hint
    if kind is Any or not isinstance(kind, type):
        return True
    if kind is tuple:
        return isinstance(value, tuple | list)
    if _WORDS.get(kind.__name__) == "list" or kind is list:
        if not isinstance(value, Iterable) or isinstance(value, Mapping | bytes):
            return False
        items = value if isinstance(value, Collection) else ()  # an iterator would be used up
        return all(_fits(item, *get_args(hint) or [Any]) for item in items)
    return isinstance(value, _ACCEPTED.get(kind, kind))


def _in_words(hint: Any) -> str:
    if _is_union(hint):
        options = (option for option in get_args(hint) if option is not NoneType)
        return " or ".join(dict.fromkeys(map(_in_words, options)))
    name = (get_origin(hint) or hint).__name__
    if name.startswith("_"):  # one of the protocols behind NumPy's ArrayLike
        return "array"
    word = _WORDS.get(name, name)
    return f"a list of {_in_words(*get_args(hint))}" if word == "list" and get_args(hint) else word

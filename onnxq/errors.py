"""The errors and warnings that users see."""

import difflib
import importlib
import warnings
from collections.abc import Iterable, Sequence
from types import ModuleType


class InputError(ValueError):
    """Bad input or usage. The command line prints the message and exits 2."""


class CheckFailed(RuntimeError):
    """The work ran, but its result failed a check. The command line exits 1."""


class OnnxqWarning(UserWarning):
    """Something the user should know, which does not stop the work."""


def plain(text: object) -> str:
    """Escape control characters, so that a name from a model cannot drive the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def warn(message: str) -> None:
    warnings.warn(plain(message), OnnxqWarning, stacklevel=3)


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or name the extra that brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"this needs {module} ({error}). Install onnxq's '{extra}' extra: "
            f'pip install ".[{extra}]"'
        ) from error


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest known word, with a leading space; empty if none is near."""
    nearest = difflib.get_close_matches(word, list(known), n=1, cutoff=0.5)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""


def some(names: Sequence[str], most: int = 6) -> str:
    """The first few names, and a count of the rest."""
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def check_choice(what: str, value: object, choices: Iterable[object]) -> None:
    allowed = list(choices)
    if value not in allowed:
        raise InputError(f"{what} must be one of {', '.join(map(str, allowed))}; got {value!r}")

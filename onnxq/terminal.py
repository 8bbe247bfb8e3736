"""Terminal output that every command shares: plain text, tables, JSON and progress."""

import json
import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rich.console import Console

from onnxq.errors import plain

_QUIET_SECONDS = 10  # between progress lines when stderr is a log, which cannot redraw a bar


def console(*, stderr: bool = False) -> Console:
    """A console that reads no markup, and does not cut lines short in a pipe."""
    stream = sys.stderr if stderr else sys.stdout
    width = None if stream.isatty() else 200
    return Console(file=stream, markup=False, emoji=False, highlight=False, width=width)


def say(text: str = "", *, stderr: bool = False) -> None:
    """Print one line."""
    print(plain(text), file=sys.stderr if stderr else sys.stdout)


def print_table(
    headers: Sequence[str], rows: Iterable[Sequence[object]], *, right: Sequence[str] = ()
) -> None:
    """Print rows under their headers; the columns named in `right` hold numbers."""
    from rich.table import Table

    table = Table(box=None, pad_edge=False)
    for header in headers:
        table.add_column(header, justify="right" if header in right else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(plain, row))
    console().print(table)


def print_json(result: dict[str, Any]) -> None:
    """Print one object of strict JSON, in which NaN and infinity are null."""
    print(json.dumps(_finite(result), indent=2, default=str))


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def size_text(size: float) -> str:
    """A byte count in decimal units."""
    for unit, factor in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= factor:
            return f"{size / factor:.{2 if unit == 'GB' else 1}f} {unit}"
    return f"{size:.0f} B"


@contextmanager
def progress(title: str, total: float) -> Iterator[Callable[[float], None]]:
    """Show long work on stderr. Yields a function that takes the amount just finished."""
    if not sys.stderr.isatty():
        yield _progress_lines(title, total)
        return
    from rich.progress import Progress

    with Progress(console=console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(title, total=total)
        yield lambda amount: bar.advance(task, amount)


def _progress_lines(title: str, total: float) -> Callable[[float], None]:
    done, started = 0.0, time.monotonic()
    shown = started

    def advance(amount: float) -> None:
        nonlocal done, shown
        done += amount
        if time.monotonic() - shown > _QUIET_SECONDS:
            shown = time.monotonic()
            share = done / max(total, 1)
            say(f"{title}: {share:.0%}{_time_left(shown - started, share)}", stderr=True)

    return advance


def _time_left(elapsed: float, share: float) -> str:
    if not 0 < share < 1:
        return ""
    seconds = elapsed * (1 - share) / share
    amount = f"{math.ceil(seconds)} s" if seconds < 90 else f"{seconds / 60:.0f} min"
    return f", about {amount} left"

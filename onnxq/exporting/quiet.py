"""Keeping torch's and transformers' chatter, and their page-long errors, from the user."""

import io
import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout

from transformers.utils import logging as transformers_logging

from onnxq.errors import OnnxqWarning, warn


@contextmanager
def no_library_warnings() -> Iterator[None]:
    previous = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    hide_bars = transformers_logging.is_progress_bar_enabled() and not sys.stderr.isatty()
    if hide_bars:
        transformers_logging.disable_progress_bar()
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            yield
    finally:
        logging.disable(previous)
        if hide_bars:
            transformers_logging.enable_progress_bar()
        for warning in caught:  # ours are given again, now under the caller's own filters
            if warning.category is OnnxqWarning:
                warn(str(warning.message))


@contextmanager
def no_output() -> Iterator[None]:
    """A failed trace prints its whole partial graph."""
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        yield


def first_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__


def root_cause(error: BaseException) -> BaseException:
    while error.__cause__ is not None:
        error = error.__cause__
    return error

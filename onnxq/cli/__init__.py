"""The `onnxq` command. Each subcommand is a module here whose `command` imports its work late."""

import io
import signal
import sys
import traceback
import warnings
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

from onnxq import __version__
from onnxq.errors import CheckFailed, InputError, OnnxqWarning, plain
from onnxq.terminal import print_json

COMMANDS = ("rewrite", "sites", "compare", "export", "generate", "chat", "bench", "doctor")

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for _name in COMMANDS:
    app.command(_name)(import_module(f"onnxq.cli.{_name}").command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"onnxq {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Quantize ONNX transformers to INT4, and find out what it cost."""


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"warning: {plain(message)}", file=sys.stderr)


def _fail(message: str, code: int, arguments: list[str]) -> NoReturn:
    print(f"error: {plain(message)}", file=sys.stderr)
    _report(message, arguments)
    sys.exit(code)


def _report(message: str, arguments: list[str]) -> None:
    if "--json" in arguments:
        print_json({"error": message})


def _unexpected(error: Exception) -> str:
    """One line for a fault of onnxq's own, with the place that a report of it needs."""
    package = Path(__file__).parents[1]
    frames = traceback.extract_tb(error.__traceback__)
    last = [frame for frame in frames if Path(frame.filename).is_relative_to(package)][-1]
    place = f"{Path(last.filename).relative_to(package.parent)}, line {last.lineno}"
    return f"unexpected {type(error).__name__} in {place}: {error}"


def main(arguments: list[str] | None = None) -> None:
    """Run the command line: exit 0 is success, 1 a failed check, 2 bad input or usage."""
    arguments = sys.argv[1:] if arguments is None else arguments
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack a character that we print
        sys.stdout.reconfigure(errors="backslashreplace")
    # As an exception, a polite kill lets the commands remove their unfinished files.
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("default", OnnxqWarning)
            warnings.showwarning = _show_warning
            app(arguments, prog_name="onnxq")
    except CheckFailed as error:
        _fail(str(error), 1, arguments)
    except InputError as error:
        _fail(str(error), 2, arguments)
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        _fail(place + (error.strerror or str(error)), 2, arguments)
    except MemoryError as error:
        _fail(f"out of memory: {error}" if str(error) else "out of memory", 2, arguments)
    except Exception as error:  # Python would exit 1, which CI takes for a failed limit
        _fail(_unexpected(error), 2, arguments)
    except SystemExit as ending:
        # typer has printed a usage error, and exits while it handles that.
        if describe := getattr(ending.__context__, "format_message", None):
            _report(describe(), arguments)
        raise
    finally:
        signal.signal(signal.SIGTERM, previous)

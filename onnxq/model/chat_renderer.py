"""Render Jinja chat templates as transformers does, in a process that bounds time and memory.

A template is a stranger's code. Jinja's sandbox keeps it from files and from Python's insides, but
one expression, such as `9 ** 9 ** 9`, can still run for hours where no thread can interrupt it. So
this file also runs as a script, which answers one line of JSON with another. As such it imports
nothing of onnxq, and starts quickly.
"""

import atexit
import faulthandler
import functools
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from typing import Any, NoReturn

MOST_SECONDS = 5
_MOST_MEMORY = 1 << 30
# Of the output: this much more than twice the input, which a template may indent or repeat.
_MOST_ADDED_BYTES = 1_000_000
_MOST_OUTPUT_BYTES = 5_000_000
_LONGEST_ERROR = 300


class RenderError(Exception):
    """The template is not valid, or it raised an error."""


class LimitError(Exception):
    """The template went past a limit."""


def render(template: str, variables: Mapping[str, Any]) -> str:
    """`variables` hold only what JSON does."""
    request = {"template": template, "variables": json.dumps(variables), "seconds": MOST_SECONDS}
    answer = _renderer(os.getpid()).ask(request)
    if "limit" in answer:
        raise LimitError(answer["limit"])
    if "error" in answer:
        raise RenderError(answer["error"])
    return str(answer["text"])


class _Renderer:
    """The script's process: started when first needed, and again after it was ended."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        atexit.register(self._end)

    def ask(self, request: Mapping[str, Any]) -> dict[str, Any]:
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                self._start()
            assert self._process and self._process.stdin and self._process.stdout
            line = b""
            try:
                self._process.stdin.write(json.dumps(request).encode() + b"\n")
                self._process.stdin.flush()
                line = self._process.stdout.readline()
            finally:
                if not line:  # after Ctrl-C too, or its answer would pass for the next one's
                    self._end()
        if not line:
            return {"limit": f"did not finish within {MOST_SECONDS} s and its limit of memory"}
        return json.loads(line)

    def _start(self) -> None:
        self._end()
        # It imports from where we do, and never from the current folder, which may be a model's.
        paths = os.pathsep.join(filter(os.path.isabs, sys.path))
        self._process = subprocess.Popen(
            [sys.executable, "-P", __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": paths},
        )
        if not (self._process.stdout and self._process.stdout.readline()):
            raise OSError(f"{sys.executable} could not start the renderer of chat templates")

    def _end(self) -> None:
        process, self._process = self._process, None
        if process:
            with suppress(BrokenPipeError), process:
                process.kill()


@functools.cache
def _renderer(process_id: int) -> _Renderer:
    """One for each process, since a fork must not share its parent's pipes."""
    return _Renderer()


# The rest runs in the script's process.


def _raise_exception(message: str) -> NoReturn:
    raise RenderError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes for HTML, and sorts the keys."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


@functools.lru_cache(maxsize=8)
def _compiled(template: str) -> Any:
    from jinja2 import ext, nodes, parser, sandbox  # only this process needs it

    class Generation(ext.Extension):
        """This block marks the assistant's words for training. Here it only renders its body."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, reader: parser.Parser) -> nodes.Node:
            line = next(reader.stream).lineno
            body = reader.parse_statements(("name:endgeneration",), drop_needle=True)
            return nodes.Scope(body, lineno=line)

    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
    return environment.from_string(template)


def _answer(template: str, variables: str) -> dict[str, str]:
    most = min(_MOST_ADDED_BYTES + 2 * len(variables), _MOST_OUTPUT_BYTES)
    pieces, length = [], 0
    try:
        for piece in _compiled(template).generate(json.loads(variables)):
            pieces.append(piece)
            length += len(piece.encode())
            if length > most:
                return {"limit": f"wrote over {most:,} bytes"}
    except MemoryError:
        return {"limit": f"needs over {_MOST_MEMORY >> 30} GB of memory"}
    except Exception as error:  # a template can raise whatever an expression can
        return {"error": str(error)[:_LONGEST_ERROR]}
    return {"text": "".join(pieces)}


def _serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C means
    with suppress(ImportError, ValueError):  # Windows has no such limit, and ours may be lower
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (_MOST_MEMORY, _MOST_MEMORY))
    _compiled("")  # so that loading Jinja does not count against a template
    print("ready", flush=True)
    for line in sys.stdin.buffer:
        request = json.loads(line)
        # This watchdog is a thread in C, so it ends the process even inside one long operation.
        faulthandler.dump_traceback_later(request["seconds"], exit=True)
        answer = _answer(request["template"], request["variables"])
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    _serve()

"""`onnxq chat`."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from onnxq.cli import replies
from onnxq.cli.options import Json
from onnxq.errors import InputError
from onnxq.terminal import print_json, say

if TYPE_CHECKING:
    from onnxq.generation import Chat

_RESET, _EXIT, _TOOL = "/reset", "/exit", "/tool "


@replies.with_shared_options
def command(
    model: replies.Model,
    json: Json = False,
    **options: Any,
) -> None:
    """Hold a conversation: each line of stdin is a turn.

    /reset starts anew, /exit ends, and /tool TEXT gives the model a tool's result.
    """
    from onnxq.generation import Chat

    earlier, options = replies.parsed(options)
    conversation = Chat(model, **options, on_text=None if json else replies.show)
    conversation.messages += earlier or []
    at_terminal = sys.stdin.isatty() and not json
    turns = []
    for line in _typed_lines() if at_terminal else _piped_lines():
        if line.strip() == _EXIT:
            break
        if line.strip() == _RESET:
            conversation.reset()
        elif line.strip() and (result := _reply(conversation, line, forgiving=at_terminal)):
            turns.append(result)
            if not json:
                replies.finish(result)
    if json:
        print_json({"turns": turns, "messages": conversation.messages})


def _reply(conversation: "Chat", line: str, *, forgiving: bool) -> dict[str, Any] | None:
    """At a terminal, a refused or interrupted turn is dropped, and the conversation goes on."""
    role = "tool" if line.startswith(_TOOL) else "user"
    try:
        return conversation.send({"role": role, "content": line.removeprefix(_TOOL)})
    except (InputError, KeyboardInterrupt) as error:
        if not forgiving:
            raise
        print(flush=True)
        say(f"{str(error) or 'interrupted'}; the turn is dropped", stderr=True)
        return None


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):  # gives `input` editing and history, where it exists
        import readline  # noqa: F401
    say(f"{_RESET} starts anew; {_EXIT} ends.", stderr=True)
    with suppress(EOFError):
        while True:
            yield input("> ")
    print()


def _piped_lines() -> Iterator[str]:
    try:
        for line in sys.stdin:
            yield line.removeprefix("\ufeff").rstrip("\r\n")
    except UnicodeDecodeError as error:
        raise InputError(f"stdin is not {error.encoding} text") from error

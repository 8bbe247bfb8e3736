"""`onnxq chat`."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from onnxq.cli import replies
from onnxq.cli.options import Json
from onnxq.errors import InputError, some, warn
from onnxq.terminal import print_json, say

if TYPE_CHECKING:
    from onnxq.generation import Chat

_RESET, _EXIT, _TOOL, _IMAGE = "/reset", "/exit", "/tool ", "/image "


@replies.with_shared_options
def command(
    model: replies.Model,
    json: Json = False,
    **options: Any,
) -> None:
    """Hold a conversation: each line of stdin is a turn.

    /reset starts anew, /exit ends, and /tool TEXT gives the model a tool's result.
    /image FILE adds an image to the next turn, as --image does to the first.
    """
    from onnxq.generation import Chat

    earlier, options = replies.parsed(options)
    images = list(options.pop("image") or ())
    conversation = Chat(model, **options, on_text=None if json else replies.show)
    conversation.messages += earlier or []
    at_terminal = sys.stdin.isatty() and not json
    turns = []
    for line in _typed_lines() if at_terminal else _piped_lines():
        if line.strip() == _EXIT:
            break
        if line.strip() == _RESET:
            conversation.reset()
        elif line.startswith(_IMAGE):
            # A terminal quotes the path of a file that is dropped on it.
            images.append(os.path.expanduser(line.removeprefix(_IMAGE).strip().strip("'\"")))
        elif line.strip():
            result, images = _reply(conversation, line, images, forgiving=at_terminal), []
            if result:
                turns.append(result)
            if result and not json:
                replies.finish(result)
    if images:
        warn(f"no turn followed, so the model was not shown {some(images)}")
    if json:
        print_json({"turns": turns, "messages": conversation.messages})


def _reply(
    conversation: "Chat", line: str, images: list[str], *, forgiving: bool
) -> dict[str, Any] | None:
    """At a terminal, a refused or interrupted turn is dropped, and the conversation goes on."""
    role = "tool" if line.startswith(_TOOL) else "user"
    try:
        return conversation.send({"role": role, "content": line.removeprefix(_TOOL)}, image=images)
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

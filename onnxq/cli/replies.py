"""The options and printing that `generate` and `chat` share."""

import inspect
import json
import re
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from onnxq.cli.options import Provider
from onnxq.errors import InputError, plain
from onnxq.terminal import say

Model = Annotated[Path, Argument(metavar="MODEL", help="An ONNX file, or a folder that holds one.")]
Cache = Annotated[
    str,
    Option(
        metavar="auto|model|float16|int8",
        help="The KV cache's type. auto keeps float16 in place of float32; model turns that off.",
    ),
]

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but tab and newline
_STOPS = {
    "end_token": "the end token",
    "stop_string": "a stop string",
    "max_new_tokens": "--max-new-tokens",
    "context_length": "the model's context length",
}


def _shared_options(
    max_new_tokens: Annotated[
        int | None,
        Option("--max-new-tokens", "-n", metavar="N", help="[default: the model's own, or 256]"),
    ] = None,
    temperature: Annotated[
        float | None, Option(metavar="T", help="Sample at this temperature; 0 is greedy.")
    ] = None,
    top_k: Annotated[
        int | None, Option(metavar="K", help="Sample from the K likeliest tokens.")
    ] = None,
    top_p: Annotated[
        float | None, Option(metavar="P", help="Sample from the likeliest tokens that sum to P.")
    ] = None,
    repetition_penalty: Annotated[
        float | None, Option(metavar="R", help="1 is none.  [default: the model's own]")
    ] = None,
    seed: Annotated[int | None, Option(metavar="N", help="Repeat a sampled run.")] = None,
    stop: Annotated[
        list[str] | None, Option(metavar="TEXT", help="End the reply before TEXT. May be repeated.")
    ] = None,
    image: Annotated[
        list[str] | None,
        Option(metavar="FILE", help="For a vision-language model to look at. May be repeated."),
    ] = None,
    chat: Annotated[
        bool | None, Option("--chat/--no-chat", help="Apply the chat template.  [default: if any]")
    ] = None,
    system: Annotated[str | None, Option(metavar="TEXT", help="A system message.")] = None,
    messages: Annotated[
        Path | None, Option(metavar="FILE", help="The conversation so far, as JSON.")
    ] = None,
    tools: Annotated[
        Path | None, Option(metavar="FILE", help="The tools' JSON schemas, for the chat template.")
    ] = None,
    template_arg: Annotated[
        list[str] | None,
        Option(metavar="NAME=VALUE", help="Such as enable_thinking=false. May be repeated."),
    ] = None,
    logprobs: Annotated[
        bool, Option("--logprobs", help="Add each token's log-probability to the JSON.")
    ] = False,
    lookup: Annotated[
        bool, Option("--lookup/--no-lookup", help="Guess tokens from the text so far, and verify.")
    ] = True,
    tokenizer: Annotated[
        str | None,
        Option(metavar="SOURCE", help="A file, folder or hub id.  [default: beside MODEL]"),
    ] = None,
    provider: Provider = "cpu",
    threads: Annotated[
        int | None, Option(metavar="N", help="CPU threads.  [default: every core]")
    ] = None,
    cache: Cache = "auto",
) -> None:
    """`parsed` makes the arguments of `onnxq.generate` out of these."""


def with_shared_options(command: Any) -> Any:
    """Show typer those in place of a command's `**options`."""
    *arguments, json_flag, _ = inspect.signature(command).parameters.values()
    shared = inspect.signature(_shared_options).parameters.values()
    command.__signature__ = inspect.Signature([*arguments, *shared, json_flag])
    return command


def parsed(options: dict[str, Any]) -> tuple[list[Any] | None, dict[str, Any]]:
    """The messages of --messages, and the other shared options as `onnxq.generate` takes them."""
    from onnxq.data.prompt_files import read_list

    options = dict(options)
    messages, tools = options.pop("messages"), options["tools"]
    options["tools"] = tools and read_list(tools, "tools")
    options["template_args"] = dict(map(_template_argument, options.pop("template_arg") or ()))
    return messages and read_list(messages, "messages"), options


def _template_argument(text: str) -> tuple[str, Any]:
    """The value is JSON if it parses as such, and otherwise a text."""
    name, equals, value = text.partition("=")
    if not equals or not name.isidentifier():
        raise InputError(f"--template-arg takes NAME=VALUE; got '{text}'")
    # To a template the text "False" would be true.
    is_constant = value.lower() in ("true", "false", "null", "none")
    try:
        return name, json.loads(value.lower().replace("none", "null") if is_constant else value)
    except (ValueError, RecursionError):
        return name, value


def show(text: str) -> None:
    """A model's words must not drive the terminal, nor fail on one that lacks their letters."""
    safe, encoding = _CONTROL.sub(lambda match: plain(match[0]), text), sys.stdout.encoding
    print(safe.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)


def finish(result: dict[str, Any]) -> None:
    """End the reply's line, and give its figures."""
    print(flush=True)
    tell_figures(result)


def tell_figures(result: dict[str, Any]) -> None:
    speed = result["tokens_per_second"]
    say(
        f"{result['new_tokens']} new"
        + (f" at {speed:.1f} tokens/s" if speed else "")
        + f"; {_what_was_read(result)}"
        + f"; stopped at {_STOPS[result['stop']]}"
        + ("" if result["seed"] is None else f"; seed {result['seed']}"),
        stderr=True,
    )


def _what_was_read(result: dict[str, Any]) -> str:
    if "audio_seconds" in result:
        language = f" ({result['language']})" if result["language"] else ""
        return f"{result['audio_seconds']:.1f} s of audio{language} in {result['seconds']:.1f} s"
    reused, images = result["reused_tokens"], result.get("new_images")
    return (
        f"{result['prompt_tokens'] - reused} in the prompt"
        + (f", with {images} image{'s' * (images > 1)}," if images else "")
        + f" at {result['prefill_tokens_per_second']:.0f} tokens/s"
        + (f", after {reused} cached" if reused else "")
    )

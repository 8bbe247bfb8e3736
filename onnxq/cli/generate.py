"""`onnxq generate`."""

import re
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from onnxq.cli.options import Json, Provider
from onnxq.terminal import plain, print_json, say

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but tab and newline
_STOPS = {
    "end_token": "the end token",
    "max_new_tokens": "--max-new-tokens",
    "context_length": "the model's context length",
}


def command(
    model: Annotated[
        Path, typer.Argument(metavar="MODEL", help="An ONNX file, or a folder that holds one.")
    ],
    prompt: Annotated[str, typer.Argument(metavar="PROMPT")],
    max_new_tokens: Annotated[
        int, typer.Option("--max-new-tokens", "-n", metavar="N", help="The most tokens to add.")
    ] = 256,
    temperature: Annotated[
        float | None, typer.Option(metavar="T", help="Sample at this temperature; 0 is greedy.")
    ] = None,
    top_k: Annotated[
        int | None, typer.Option(metavar="K", help="Sample from the K likeliest tokens.")
    ] = None,
    top_p: Annotated[
        float | None,
        typer.Option(metavar="P", help="Sample from the likeliest tokens that sum to P."),
    ] = None,
    repetition_penalty: Annotated[
        float | None, typer.Option(metavar="R", help="1 is none.  [default: the model's own]")
    ] = None,
    seed: Annotated[int | None, typer.Option(metavar="N", help="Repeat a sampled run.")] = None,
    chat: Annotated[
        bool | None,
        typer.Option("--chat/--no-chat", help="Apply the chat template.  [default: if any]"),
    ] = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system message.")] = None,
    tokenizer: Annotated[
        str | None,
        typer.Option(metavar="SOURCE", help="A file, folder or hub id.  [default: beside MODEL]"),
    ] = None,
    provider: Provider = "cpu",
    threads: Annotated[
        int | None, typer.Option(metavar="N", help="CPU threads.  [default: every core]")
    ] = None,
    json: Json = False,
) -> None:
    """Stream text from a causal model. Greedy unless told to sample."""
    from onnxq.generation import generate

    result = generate(
        model,
        prompt,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        repetition_penalty=repetition_penalty,
        seed=seed,
        chat=chat,
        system=system,
        tokenizer=tokenizer,
        provider=provider,
        threads=threads,
        on_text=None if json else _show,
    )
    if json:
        print_json(result)
    else:
        print(flush=True)
        say(_summary(result), stderr=True)


def _show(text: str) -> None:
    """A model's words must not drive the terminal, nor fail on one that lacks their letters."""
    safe, encoding = _CONTROL.sub(lambda match: plain(match[0]), text), sys.stdout.encoding
    print(safe.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)


def _summary(result: dict[str, Any]) -> str:
    speed = result["tokens_per_second"]
    return (
        f"{result['new_tokens']} new"
        + (f" at {speed:.1f} tokens/s" if speed else "")
        + f"; {result['prompt_tokens']} in the prompt"
        + f" at {result['prefill_tokens_per_second']:.0f} tokens/s"
        + f"; stopped at {_STOPS[result['stop']]}"
        + ("" if result["seed"] is None else f"; seed {result['seed']}")
    )

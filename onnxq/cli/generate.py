"""`onnxq generate`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from onnxq.cli import replies
from onnxq.cli.options import Json
from onnxq.terminal import print_json


@replies.with_shared_options
def command(
    model: replies.Model,
    prompt: Annotated[str | None, typer.Argument(metavar="PROMPT")] = None,
    audio: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Speech to transcribe, in place of PROMPT.")
    ] = None,
    language: Annotated[
        str | None, typer.Option(metavar="CODE", help="That of --audio.  [default: as heard]")
    ] = None,
    json: Json = False,
    **options: Any,
) -> None:
    """Stream text from a causal model or an encoder-decoder. Greedy unless told to sample."""
    from onnxq.generation import generate

    on_text = None if json else replies.show
    result = generate(model, prompt, audio=audio, language=language, **options, on_text=on_text)
    if json:
        print_json(result)
    else:
        replies.finish(result)

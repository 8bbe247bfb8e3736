"""`onnxq generate`."""

from typing import Annotated, Any

import typer

from onnxq.cli import replies
from onnxq.cli.options import Json
from onnxq.terminal import print_json


@replies.with_shared_options
def command(
    model: replies.Model,
    prompt: Annotated[str, typer.Argument(metavar="PROMPT")],
    json: Json = False,
    **options: Any,
) -> None:
    """Stream text from a causal model. Greedy unless told to sample."""
    from onnxq.generation import generate

    result = generate(model, prompt, **options, on_text=None if json else replies.show)
    if json:
        print_json(result)
    else:
        replies.finish(result)

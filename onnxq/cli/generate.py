"""`onnxq generate`."""

from typing import Annotated

import typer

from onnxq.cli import replies
from onnxq.cli.options import Json, Provider
from onnxq.terminal import print_json


def command(
    model: replies.Model,
    prompt: Annotated[str, typer.Argument(metavar="PROMPT")],
    max_new_tokens: replies.MaxNewTokens = 256,
    temperature: replies.Temperature = None,
    top_k: replies.TopK = None,
    top_p: replies.TopP = None,
    repetition_penalty: replies.RepetitionPenalty = None,
    seed: replies.Seed = None,
    stop: replies.Stop = None,
    chat: replies.Template = None,
    system: replies.System = None,
    tokenizer: replies.Tokenizer = None,
    provider: Provider = "cpu",
    threads: replies.Threads = None,
    cache: replies.Cache = "auto",
    json: Json = False,
) -> None:
    """Stream text from a causal model. Greedy unless told to sample."""
    options = dict(locals())
    from onnxq.generation import generate

    del options["json"]
    result = generate(**options, on_text=None if json else replies.show)
    if json:
        print_json(result)
    else:
        replies.finish(result)

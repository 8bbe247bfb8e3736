"""Options that several commands share."""

from typing import Annotated

import typer

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object on stdout.")]
Provider = Annotated[str, typer.Option(metavar="cpu|cuda", help="Where ONNX Runtime runs.")]

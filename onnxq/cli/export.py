"""`onnxq export`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from onnxq.cli.options import Json
from onnxq.terminal import print_json, say, size_text


def command(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="A Hugging Face id or folder.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="DIR", help="Where the model goes.")
    ],
    dtype: Annotated[
        str, typer.Option(metavar="float32|float16", help="The type of weights and activations.")
    ] = "float32",
    cache: Annotated[bool, typer.Option(help="Give a decoder a KV cache.")] = True,
    text_only: Annotated[
        bool,
        typer.Option("--text-only", help="Of a vision-language model, export the text side alone."),
    ] = False,
    target: Annotated[
        str | None,
        typer.Option(metavar="onnxq|ort|qdq", help="A 4-bit checkpoint's ops.  [default: onnxq]"),
    ] = None,
    compute: Annotated[
        str | None,
        typer.Option(
            metavar="float|int8",
            help="How the CPU multiplies a 4-bit checkpoint; int8 is faster.  [default: float]",
        ),
    ] = None,
    revision: Annotated[
        str | None, typer.Option(metavar="NAME", help="A branch, tag or commit of the hub id.")
    ] = None,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Run the Python code that SOURCE brings.")
    ] = False,
    json: Json = False,
) -> None:
    """Export a Hugging Face model or 4-bit checkpoint to ONNX."""
    from onnxq.exporting import export

    result = export(
        source,
        output,
        dtype=dtype,
        cache=cache,
        text_only=text_only,
        target=target,
        compute=compute,
        revision=revision,
        trust_remote_code=trust_remote_code,
    )
    if json:
        print_json(result)
    else:
        _print_summary(result)


def _print_summary(result: dict[str, Any]) -> None:
    traits = [result["architecture"], result["dtype"], f"opset {result['opset']}"]
    traits += ["KV cache"] if result["cache"] else []
    say(f"Wrote {result['output']} ({size_text(result['bytes'])}) in {result['seconds']:.0f} s")
    say(f"  {', '.join(traits)}")
    if len(result["graphs"]) > 1:
        say(f"  {', '.join(result['graphs'])}, which share one data file")
    if checkpoint := result["checkpoint"]:
        say(
            f"  {checkpoint['weights']} {checkpoint['format']} weights carried over "
            f"to the {checkpoint['target']} target"
        )
    if adapter := result["adapter"]:
        say(f"  The LoRA adapter in {adapter['source']} is merged into {adapter['base']}")
    cases = ", ".join(dict.fromkeys(check["case"] for check in result["checks"]))
    worst = max(check["error"] for check in result["checks"])
    say(f"  Matches torch within {worst:.1e}: {cases}")

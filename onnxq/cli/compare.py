"""`onnxq compare`"""

from pathlib import Path
from typing import Annotated, Any

import typer

from onnxq.cli.options import Json, Provider
from onnxq.terminal import print_json, print_table, say

_SITES_SHOWN = 20


def command(
    reference: Annotated[
        str, typer.Argument(help="The original: an ONNX file, or a Hugging Face id or folder.")
    ],
    candidate: Annotated[Path, typer.Argument(help="The quantized ONNX file.")],
    text: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Compare on this text or .jsonl file.")
    ] = None,
    inputs: Annotated[
        Path | None, typer.Option(metavar="FILE.npz", help="Compare on these named arrays.")
    ] = None,
    windows: Annotated[
        int | None,
        typer.Option(metavar="N", help="Windows of text or random samples: 8, or 0 for all."),
    ] = None,
    window_length: Annotated[
        int | None,
        typer.Option(
            metavar="N", help="Tokens a window (512), or a random input's free size (32)."
        ),
    ] = None,
    tokenizer: Annotated[
        str | None,
        typer.Option(metavar="SOURCE", help="A file, folder or hub id, if not beside a model."),
    ] = None,
    seed: Annotated[int, typer.Option(metavar="N", help="Seed of the random inputs.")] = 0,
    cache: Annotated[
        str | None,
        typer.Option(
            metavar="auto|model|float16|int8",
            help="Run the candidate in steps, through the cache that generate's --cache gives.",
        ),
    ] = None,
    max_kl: Annotated[
        float | None, typer.Option(metavar="X", help="Exit 1 if KL is above this.")
    ] = None,
    min_cosine: Annotated[
        float | None, typer.Option(metavar="X", help="Exit 1 if an output's cosine is below this.")
    ] = None,
    by_site: Annotated[bool, typer.Option("--by-site", help="Rank the sites by error.")] = False,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a report with a heat map of sites.")
    ] = None,
    provider: Provider = "cpu",
    json: Json = False,
) -> None:
    """Measure what quantization lost. With no --text or --inputs, the inputs are random."""
    from onnxq.comparison import compare

    result = compare(
        reference,
        candidate,
        text=text,
        inputs=inputs,
        windows=windows,
        window_length=window_length,
        tokenizer=tokenizer,
        seed=seed,
        provider=provider,
        cache=cache,
        max_kl=max_kl,
        min_cosine=min_cosine,
        by_site=by_site,
        html=html,
    )
    if json:
        print_json(result)
    else:
        _print_summary(result)
        if by_site:
            _print_sites(result["sites"])
        if html:
            say(f"Wrote {html}")
    for failure in result["failures"]:
        say(f"failed: {failure}", stderr=True)
    if not result["passed"]:
        raise typer.Exit(1)


def _print_summary(result: dict[str, Any]) -> None:
    from onnxq.comparison.report import data_text, headline

    say(f"Compared {result['candidate']} with {result['reference']}")
    say(f"  on {data_text(result)}")
    for label, value in headline(result):
        say(f"  {label:<16} {value}")
    if len(result["outputs"]) > 1:
        say()
        headers = ("output", "cosine", "relative error", "largest error")
        rows = (
            (name, f"{o['cosine']:.6f}", f"{o['relative_error']:.2%}", f"{o['max_error']:.4g}")
            for name, o in result["outputs"].items()
        )
        print_table(headers, rows, right=headers[1:])
    if result["data"] == "random":
        say("Random inputs only show gross faults. For accuracy, give --text or --inputs.")


def _print_sites(sites: list[dict[str, Any]]) -> None:
    from onnxq.comparison.report import site_row

    say()
    headers = ("site", "bits a weight", "own error", "accumulated", "note")
    print_table(headers, map(site_row, sites[:_SITES_SHOWN]), right=headers[1:4])
    if len(sites) > _SITES_SHOWN:
        say(f"{len(sites) - _SITES_SHOWN} more sites are in --json and --html.")

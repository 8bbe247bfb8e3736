"""`onnxq compare`"""

from pathlib import Path
from typing import Annotated, Any

import typer

from onnxq.cli.options import Json, Provider
from onnxq.terminal import print_json, print_table, say

_SITES_SHOWN, _TEXTS_SHOWN = 20, 2


def command(
    reference: Annotated[
        str, typer.Argument(help="The original: an ONNX file or folder, or a Hugging Face model.")
    ],
    candidate: Annotated[Path, typer.Argument(help="The quantized ONNX file, or its folder.")],
    text: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Compare on this text, .jsonl or .csv file.")
    ] = None,
    inputs: Annotated[
        Path | None, typer.Option(metavar="FILE.npz", help="Compare on these named arrays.")
    ] = None,
    images: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="Compare on these. --text may add prompts."),
    ] = None,
    audio: Annotated[
        Path | None, typer.Option(metavar="PATH", help="Compare on this recording, or a folder's.")
    ] = None,
    windows: Annotated[
        int | None,
        typer.Option(
            metavar="N", help="How many windows (8), or lines or images (200); 0 for all."
        ),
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
    seed: Annotated[
        int, typer.Option(metavar="N", help="For random inputs and the choice of files.")
    ] = 0,
    cache: Annotated[
        str | None,
        typer.Option(
            metavar="auto|model|float16|int8",
            help="Run the candidate in steps, through the cache that generate's --cache gives.",
        ),
    ] = None,
    task: Annotated[
        str,
        typer.Option(
            metavar="auto|embedder|classifier|reranker|other",
            help="Which figures fit the model, if its outputs' names do not tell.",
        ),
    ] = "auto",
    pooling: Annotated[
        str | None,
        typer.Option(metavar="mean|cls|last", help="How an embedder's tokens make one vector."),
    ] = None,
    max_kl: Annotated[
        float | None, typer.Option(metavar="X", help="Exit 1 if KL is above this.")
    ] = None,
    min_cosine: Annotated[
        float | None, typer.Option(metavar="X", help="Exit 1 if an output's cosine is below this.")
    ] = None,
    min_pooled_cosine: Annotated[
        float | None, typer.Option(metavar="X", help="The same for an embedder's mean cosine.")
    ] = None,
    min_neighbour_overlap: Annotated[
        float | None, typer.Option(metavar="X", help="The same for its share of neighbours kept.")
    ] = None,
    min_agreement: Annotated[
        float | None,
        typer.Option(metavar="X", help="The same for the share of first choices kept."),
    ] = None,
    min_rank_correlation: Annotated[
        float | None,
        typer.Option(metavar="X", help="The same for a classifier or reranker's order."),
    ] = None,
    max_word_error_rate: Annotated[
        float | None, typer.Option(metavar="X", help="Exit 1 if more of the words change.")
    ] = None,
    by_site: Annotated[bool, typer.Option("--by-site", help="Rank the sites by error.")] = False,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a report with a heat map of sites.")
    ] = None,
    provider: Provider = "cpu",
    json: Json = False,
) -> None:
    """Measure what quantization lost. With no data, such as --text, the inputs are random."""
    from onnxq.comparison import compare

    result = compare(
        reference,
        candidate,
        text=text,
        inputs=inputs,
        images=images,
        audio=audio,
        windows=windows,
        window_length=window_length,
        tokenizer=tokenizer,
        seed=seed,
        provider=provider,
        cache=cache,
        task=task,
        pooling=pooling,
        max_kl=max_kl,
        min_cosine=min_cosine,
        min_pooled_cosine=min_pooled_cosine,
        min_neighbour_overlap=min_neighbour_overlap,
        min_agreement=min_agreement,
        min_rank_correlation=min_rank_correlation,
        max_word_error_rate=max_word_error_rate,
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
    from onnxq.comparison.wording import data_text, headline, leads_with_task, output_rows

    say(f"Compared {result['candidate']} with {result['reference']}")
    more = " (there are more: --windows 0 reads them all)" if result["more_examples"] else ""
    say(f"  on {data_text(result)}{more}")
    for label, value, meaning in headline(result):
        say(f"  {label:<16} {value:<7} {meaning}".rstrip())
    for pair in (result["changed_texts"] or [])[:_TEXTS_SHOWN]:
        say()
        for side, text in pair.items():
            say(f"  {side}: {text}")
    if len(result["outputs"]) > 1 or leads_with_task(result):
        say()
        if leads_with_task(result):
            say("For detail, the raw outputs value by value:")
        headers = ("output", "cosine", "relative error", "largest error")
        print_table(headers, output_rows(result), right=headers[1:])
    if result["data"] == "random":
        say(
            "Random inputs only show gross faults. For accuracy, give --text, --images or --inputs."
        )


def _print_sites(sites: list[dict[str, Any]]) -> None:
    from onnxq.comparison.html_report import site_row

    say()
    headers = ("site", "bits a weight", "own error", "accumulated", "note")
    print_table(headers, map(site_row, sites[:_SITES_SHOWN]), right=headers[1:4])
    if len(sites) > _SITES_SHOWN:
        say(f"{len(sites) - _SITES_SHOWN} more sites are in --json and --html.")

"""`onnxq bench`."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from onnxq.cli.options import Json, Provider
from onnxq.cli.replies import Cache
from onnxq.terminal import print_json, print_table, say, size_text

_COLUMNS: dict[str, tuple[str, Callable[[float], str]]] = {
    "load_seconds": ("load", "{:.2f} s".format),
    "private_bytes": ("memory loaded", size_text),
    "running_private_bytes": ("memory running", size_text),
    "prefill_tokens_per_second": ("prefill tokens/s", "{:.0f}".format),
    "decode_tokens_per_second": ("decode tokens/s", "{:.1f}".format),
    "latency_ms": ("latency", "{:.3f} ms".format),
}


def command(
    models: Annotated[list[Path], typer.Argument(metavar="MODEL...", help="Files or folders.")],
    provider: Provider = "cpu",
    threads: Annotated[int | None, typer.Option(metavar="N", help="Default: every core.")] = None,
    prompt_tokens: Annotated[
        int, typer.Option(metavar="N", help="The prompt's length, or that of any free axis.")
    ] = 128,
    new_tokens: Annotated[int, typer.Option(metavar="N", help="Tokens to decode.")] = 32,
    inputs: Annotated[
        Path | None, typer.Option(metavar="FILE.npz", help="Time a run on its first sample.")
    ] = None,
    rounds: Annotated[int, typer.Option(metavar="N", help="Turns for each model.")] = 3,
    cache: Cache = "auto",
    as_json: Json = False,
) -> None:
    """Time models side by side."""
    from onnxq.timing import bench

    result = bench(
        *models,
        provider=provider,
        threads=threads,
        prompt_tokens=prompt_tokens,
        new_tokens=new_tokens,
        inputs=inputs,
        rounds=rounds,
        cache=cache,
    )
    if as_json:
        print_json(result)
        return
    show_figures(result["models"])
    ratios = " Ratios are to the first model." if len(models) > 1 else ""
    turns = f"the median of {rounds} turns" if rounds > 1 else "from one turn"
    say(f"Each figure is {turns}. Memory is private memory.{ratios}")


def show_figures(rows: list[dict[str, Any]]) -> None:
    def cell(row: dict[str, Any], key: str) -> str:
        value, first = row.get(key), rows[0].get(key)
        if value is None:
            return "-"
        ratio = f" ({value / first:.2f}×)" if first and row is not rows[0] else ""
        return _COLUMNS[key][1](value) + ratio

    keys = [key for key in _COLUMNS if any(row.get(key) is not None for row in rows)]
    headers = [_COLUMNS[key][0] for key in keys]
    cells = [[row["model"], *(cell(row, key) for key in keys)] for row in rows]
    print_table(["model", *headers], cells, right=headers)

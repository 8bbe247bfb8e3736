"""`onnxq sites`"""

from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any

import typer

from onnxq.cli.options import Json
from onnxq.terminal import print_json, print_table, say

_SELECTORS = "Tags, names such as mlp_down@0 or attn@2-5, node:GLOB, weight:GLOB, tensor:NAME."


def command(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="An ONNX file, or its folder.")],
    sites: Annotated[
        list[str] | None, typer.Option(metavar="SELECTORS", help=f"List only these. {_SELECTORS}")
    ] = None,
    exclude: Annotated[
        list[str] | None, typer.Option(metavar="SELECTORS", help="Leave these out.")
    ] = None,
    json: Json = False,
) -> None:
    """List the tagged sites, or those that a selection picks."""
    from onnxq import tagging

    result = tagging.sites(model, sites and ",".join(sites), exclude and ",".join(exclude))
    if json:
        print_json(result)
    elif result["sites"]:
        for graph, entries in groupby(result["sites"], key=lambda entry: entry.get("graph")):
            if graph:
                say(f"{graph}:")
            _print_folded(list(entries))
    else:
        say("No sites: the model has no MatMul, Gather or Conv with a float weight.")


def _print_folded(entries: list[dict[str, Any]]) -> None:
    """Print one group of rows for all the layers that have the same sites."""
    groups: dict[tuple, list[int | None]] = {}
    for layer, members in groupby(entries, key=lambda entry: entry["layer"]):
        groups.setdefault(tuple(_counted(map(_row, members))), []).append(layer)
    rows = [
        (_ranges(layers) if index == 0 else "", *row)
        for group, layers in groups.items()
        for index, row in enumerate(group)
    ]
    print_table(("layers", "site", "kind", "tags", "detail"), rows)

    kinds = [entry["kind"] for entry in entries]
    counts = [f"{kinds.count(kind):,} {kind}" for kind in dict.fromkeys(kinds)]
    hidden = sum(entry["hidden"] is not None for entry in entries)
    say()
    say(f"Sites: {', '.join(counts)}" + (f"; {hidden:,} hidden in fused ops." if hidden else "."))


def _counted(rows: Iterable[tuple[str, ...]]) -> Iterator[tuple[str, ...]]:
    """One row for a stack of experts."""
    for (name, *rest), same in groupby(rows):
        equal = list(same)
        is_stack = name.startswith("expert_") and len(equal) > 1
        yield from [(f"{name} × {len(equal)}", *rest)] if is_stack else equal


def _row(entry: dict[str, Any]) -> tuple[str, ...]:
    details = []
    if entry.get("shape"):
        details.append("{} × {}".format(*entry["shape"]))
    if entry.get("weight") and entry["layer"] is None:
        details.append(entry["weight"])
    if entry["hidden"]:
        extent = "partly hidden" if entry.get("tensors") else "hidden"
        details.append(f"{extent} in {entry['hidden']}")
    name = f"{entry['site']} (cross)" if entry["cross"] else entry["site"]
    tags = ", ".join(tag for tag in entry["tags"] if tag != "all")
    return name, entry["kind"], tags, "  ".join(details)


def _ranges(layers: Iterable[int | None]) -> str:
    """Layers as a selector spells them: 0-3, 5."""
    runs: list[list[int]] = []
    for layer in (layer for layer in layers if layer is not None):
        if runs and runs[-1][-1] == layer - 1:
            runs[-1].append(layer)
        else:
            runs.append([layer])
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs) or "-"

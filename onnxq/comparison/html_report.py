"""A comparison as one self-contained HTML page."""

import json
import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from onnxq.comparison.wording import data_text, headline, output_rows
from onnxq.errors import plain
from onnxq.tagging import table_position
from onnxq.terminal import size_text

Entry = dict[str, Any]

_ADVISED_SITES = 8
_HEAT_RANGE = 300  # the palest cell is at most this many times below the darkest


def _label(site: Entry) -> str:
    return site["site"] if site["layer"] is None else f"{site['site']}@{site['layer']}"


def _selector(site: Entry) -> str:
    """`other` names many places, so such a site goes by its weight."""
    return f"weight:{site['weight']}" if site["site"] == "other" else _label(site)


def _graph_name(site: Entry) -> str:
    return site["graph"].removesuffix("_model") if site["graph"] else ""


def site_row(site: Entry) -> tuple[str, ...]:
    graph = f"{_graph_name(site)}: " if site["graph"] else ""
    return (
        graph + _selector(site),
        f"{site['bits_per_weight']:.2f}" if site["weight"] else "",
        f"{site['own_error']:.2%}",
        "" if site["accumulated_error"] is None else f"{site['accumulated_error']:.2%}",
        f"together with {', '.join(site['measured_with'])}" if site["measured_with"] else "",
    )


def _weights(sites: Sequence[Entry]) -> list[Entry]:
    return [site for site in sites if site["weight"]]


def _recipe_advice(sites: Sequence[Entry]) -> list[str]:
    """Recipe lines for the 4-bit sites that do most harm for the bytes that 8 bits would take."""
    groups = defaultdict(list)
    for site in _weights(sites):
        groups[site["tensor"]].append(site)
    options = []
    for group in groups.values():
        cost = sum(4 * site["bytes"] / (site["bits_per_weight"] or 1) for site in group)
        if 0 < group[0]["bits_per_weight"] < 8 and cost and group[0]["effect"] > 0:
            options.append((group[0]["effect"] / cost, cost, group))
    best = sorted(options, key=lambda option: -option[0])[:_ADVISED_SITES]
    if not best:
        return ["# No 4-bit site changes the output."]
    total = sum(group[0]["effect"] for group in groups.values())
    lines = ["[[rule]]", "bits = 8", "sites = ["]
    for _, cost, group in best:
        selector = " ".join(json.dumps(_selector(s), ensure_ascii=False) + "," for s in group)
        share = group[0]["effect"] / total
        lines.append(f"  {selector:<27} # {share:5.1%} of the loss, +{size_text(cost)}")
    return [*lines, "]"]


def report_page(result: Entry) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("onnxq.comparison", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        # A macro's result is markup already. Other text may come from a model.
        finalize=lambda value: value if hasattr(value, "__html__") else plain(value),
    )
    sites = result.get("sites", [])
    names = sorted({_graph_name(site) for site in sites}, reverse=True)  # the encoder first
    return environment.get_template("page.html.jinja").render(
        result=result,
        title=Path(result["candidate"] or "candidate").name,
        data=data_text(result),
        headline=headline(result),
        outputs=output_rows(result),
        changed=[list(pair.values()) for pair in result["changed_texts"] or ()],
        gradient=[_colour(heat) for heat in (0, 0.5, 1)],
        graphs=[_graph_section(name, result) for name in names],
        sites=[site_row(site) for site in sites],
    )


def _graph_section(name: str, result: Entry) -> Entry:
    """Each graph has its own, since a site's effect is measured at the output of its graph."""
    sites = [site for site in result["sites"] if _graph_name(site) == name]
    has_logits = result["kl"] is not None and name != "encoder"
    total = result["candidate_bytes"]
    rest = max(total - sum(site["bytes"] for site in result["sites"]), 0)
    rest_row = ("graph and small tensors", "", size_text(rest), f"{rest / total:.0%}")
    return {
        "name": name,
        "measure": "KL" if has_logits else "Squared relative error",
        "advice": _recipe_advice(sites),
        "sizes": _sizes(_weights(sites), total) + ([] if name == "encoder" else [rest_row]),
        "effect": _heat_map(_weights(sites), "effect", ".2g"),
        "own_error": _heat_map(sites, "own_error", ".2%"),
        "accumulated_error": _heat_map(sites, "accumulated_error", ".2%"),
    }


def _names(sites: Sequence[Entry]) -> list[str]:
    return sorted({site["site"] for site in sites}, key=table_position)


def _sizes(sites: Sequence[Entry], total: int) -> list[tuple[str, ...]]:
    rows: list[tuple[str, ...]] = []
    for name in _names(sites):
        stored = [site for site in sites if site["site"] == name and site["bytes"]]
        size = sum(site["bytes"] for site in stored)
        count = sum(site["bytes"] / site["bits_per_weight"] for site in stored)
        cells = (f"{size / count:.2f}", size_text(size), f"{size / total:.0%}") if size else None
        rows.append((name, *(cells or ("", "shared", ""))))
    return rows


def _colour(heat: float) -> str:
    return f"hsl({48 - 52 * heat:.0f} 85% {93 - 56 * heat:.0f}%)"


def _heat_map(sites: Sequence[Entry], key: str, style: str) -> dict[str, Any]:
    """Layers across and sites down, on a logarithmic scale. A cell shows its worst site."""
    sites = [site for site in sites if site[key] is not None]
    values = sorted(site[key] for site in sites if 0 < site[key] < math.inf) or [1.0]
    # The lowest tenth, such as 8-bit sites, would use up the colours on what does not matter.
    low, high = max(values[len(values) // 10], values[-1] / _HEAT_RANGE), values[-1]

    def heat(site: Entry) -> float:
        if not site[key] < high:  # NaN too
            return 1.0
        return math.log(site[key] / low, high / low) if site[key] > low else 0.0

    places = defaultdict(list)
    for site in sites:
        places[site["site"], site["layer"]].append(site)

    def cell(name: str, layer: int | None) -> dict[str, str] | None:
        if not places[name, layer]:
            return None
        site = max(places[name, layer], key=heat)
        tip = f"{_selector(site)}: {site[key]:{style}} {site_row(site)[-1]}"
        return {"colour": _colour(heat(site)), "tip": tip.strip()}

    layers = sorted({site["layer"] for site in sites}, key=lambda n: math.inf if n is None else n)
    rows = {name: [cell(name, layer) for layer in layers] for name in _names(sites)}
    return {"low": f"{low:{style}}", "high": f"{high:{style}}", "layers": layers, "rows": rows}

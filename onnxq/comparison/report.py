"""A comparison in words, and as one self-contained HTML page."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path
from typing import Any

from onnxq.tagging import table_position
from onnxq.terminal import plain, size_text

Entry = dict[str, Any]

_ADVISED_SITES = 8
_HEAT_RANGE = 300  # the palest cell is at most this many times below the darkest
_STYLE = """
:root { color-scheme: light dark; --line: #8884; --faint: #8881 }
body { font: 14px/1.45 system-ui, sans-serif; margin: 24px auto; padding: 0 24px;
  max-width: 1180px }
h1 { font-size: 22px; margin: 0; overflow-wrap: anywhere }
h2 { font-size: 16px; margin: 22px 0 2px }
p { margin: 2px 0 8px; color: light-dark(#555, #bbb); overflow-wrap: anywhere }
.failed { color: #d22; font-weight: 600 }
dl, .columns { display: flex; flex-wrap: wrap; gap: 10px; margin: 14px 0 0 }
dl div { flex: auto; background: var(--faint); border-radius: 6px; padding: 8px 14px }
dt { opacity: .75 } dd { margin: 0; font-size: 17px; font-weight: 600 }
.columns { gap: 0 36px; margin: 0 } .columns section { flex: 1 1 380px; min-width: 0 }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { padding: 3px 8px; text-align: right; border-bottom: 1px solid var(--line) }
th:first-child, td:first-child { text-align: left }
.scroll { overflow-x: auto }
.heat { border-collapse: separate; border-spacing: 2px; font-size: 12px; width: auto }
.heat th, .heat td { border: 0; padding: 0; font-weight: 400; text-align: center }
.heat th:first-child { padding-right: 10px; white-space: nowrap }
.heat td { width: 40px; min-width: 14px; height: 21px; border-radius: 2px }
.key { display: inline-block; width: 110px; height: 10px; border-radius: 2px }
pre { background: var(--faint); border-radius: 6px; padding: 10px 14px; margin: 0;
  overflow-x: auto }
summary { cursor: pointer; margin-top: 18px; font-weight: 600 }
"""


def data_text(result: Entry) -> str:
    what = {"text": "text window", "inputs": "given sample", "random": "random sample"}
    text = f"{result['samples']:,} {what[result['data']]}{'s' * (result['samples'] != 1)}"
    return text + (f" ({result['predictions']:,} predictions)" if result["predictions"] else "")


def headline(result: Entry) -> list[tuple[str, str]]:
    figures = []
    if result["kl"] is not None:
        figures.append(("KL", f"{result['kl']:.4g} nats"))
        figures.append(("Top-1 agreement", f"{result['top1_agreement']:.1%}"))
    if result["perplexity"] is not None:
        change = f"{result['reference_perplexity']:.2f} to {result['perplexity']:.2f}"
        figures.append(("Perplexity", change))
    figures.append(("Cosine", f"{result['cosine']:.6f}"))
    error = f"{result['relative_error']:.2%} (largest {result['max_error']:.4g})"
    figures.append(("Error", error))
    sizes = filter(None, (result["reference_bytes"], result["candidate_bytes"]))
    return [*figures, ("Size", " to ".join(map(size_text, sizes)))]


def _label(site: Entry) -> str:
    return site["site"] if site["layer"] is None else f"{site['site']}@{site['layer']}"


def _selector(site: Entry) -> str:
    """`other` names many places, so such a site goes by its weight."""
    return f"weight:{site['weight']}" if site["site"] == "other" else _label(site)


def site_row(site: Entry) -> tuple[str, ...]:
    return (
        _selector(site),
        f"{site['bits_per_weight']:.2f}" if site["weight"] else "",
        f"{site['own_error']:.2%}",
        f"{site['accumulated_error']:.2%}",
        f"together with {', '.join(site['measured_with'])}" if site["measured_with"] else "",
    )


def _weights(sites: Sequence[Entry]) -> list[Entry]:
    return [site for site in sites if site["weight"]]


def recipe_advice(sites: Sequence[Entry]) -> str:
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
        return "# No 4-bit site changes the output."
    total = sum(group[0]["effect"] for group in groups.values())
    lines = ["[[rule]]", "bits = 8", "sites = ["]
    for _, cost, group in best:
        selector = " ".join(json.dumps(_selector(s), ensure_ascii=False) + "," for s in group)
        share = group[0]["effect"] / total
        lines.append(f"  {selector:<27} # {share:5.1%} of the loss, +{size_text(cost)}")
    return "\n".join([*lines, "]"])


def write_report(result: Entry, path: Path) -> None:
    sites = result["sites"]
    title = _text(Path(result["candidate"] or "candidate").name)
    reference = _text(result["reference"] or "the reference")
    figures = "".join(f"<div><dt>{k}</dt><dd>{_text(v)}</dd></div>" for k, v in headline(result))
    failures = "".join(f'<p class="failed">Failed: {_text(f)}</p>' for f in result["failures"])
    measure = "KL" if result["kl"] is not None else "Squared relative error"
    headers = ("Site", "Bits a weight", "Own error", "Accumulated", "Note")
    page = f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{title}: onnxq compare</title>
<style>{_STYLE}</style>
<h1>{title}</h1>
<p>Against {reference}, on {data_text(result)}.</p>
{failures}<dl>{figures}</dl>
<h2>Effect on the output</h2>
{_heat_map(_weights(sites), "effect", f"{measure} when only that site is quantized.", ".2g")}
<div class="columns">
<section><h2>Recipe lines that would help most</h2>
<p>Save them as a file, and give it to <code>onnxq rewrite --recipe</code>.</p>
<pre>{escape(recipe_advice(sites))}</pre></section>
<section><h2>Sizes</h2>{_sizes(_weights(sites), result["candidate_bytes"])}</section>
</div>
<h2>Own error</h2>
{_heat_map(sites, "own_error", "Relative error of a site's output, given exact inputs.", ".2%")}
<h2>Accumulated error</h2>
{_heat_map(sites, "accumulated_error", "Relative error there as the whole model runs.", ".2%")}
<details><summary>All {len(sites)} sites</summary>{_table(headers, map(site_row, sites))}</details>
</html>
"""
    path.write_text(page, encoding="utf-8")


def _text(value: object) -> str:
    return escape(plain(value))


def _table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(cells: Sequence[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{_text(cell)}</{tag}>" for cell in cells) + "</tr>\n"

    return f"<table>{line(headers, 'th')}{''.join(line(row, 'td') for row in rows)}</table>"


def _names(sites: Sequence[Entry]) -> list[str]:
    return sorted({site["site"] for site in sites}, key=table_position)


def _sizes(sites: Sequence[Entry], total: int) -> str:
    rows = []
    for name in _names(sites):
        stored = [site for site in sites if site["site"] == name and site["bytes"]]
        size = sum(site["bytes"] for site in stored)
        count = sum(site["bytes"] / site["bits_per_weight"] for site in stored)
        cells = (f"{size / count:.2f}", size_text(size), f"{size / total:.0%}") if size else None
        rows.append((name, *(cells or ("", "shared", ""))))
    rest = max(total - sum(site["bytes"] for site in sites), 0)
    rows.append(("graph and small tensors", "", size_text(rest), f"{rest / total:.0%}"))
    return _table(("Site", "Bits a weight", "Size", "Share"), rows)


def _colour(heat: float) -> str:
    return f"hsl({48 - 52 * heat:.0f} 85% {93 - 56 * heat:.0f}%)"


def _heat_map(sites: Sequence[Entry], key: str, meaning: str, style: str) -> str:
    """Layers across and sites down, on a logarithmic scale. A cell shows its worst site."""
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

    def cell(name: str, layer: int | None) -> str:
        if not places[name, layer]:
            return "<td></td>"
        site = max(places[name, layer], key=heat)
        tip = _text(f"{_selector(site)}: {site[key]:{style}} {site_row(site)[-1]}".strip())
        return f'<td style="background:{_colour(heat(site))}" title="{tip}"></td>'

    layers = sorted({site["layer"] for site in sites}, key=lambda n: math.inf if n is None else n)
    head = "".join(f"<th>{'none' if layer is None else layer}</th>" for layer in layers)
    body = "".join(
        f"<tr><th>{_text(name)}</th>{''.join(cell(name, layer) for layer in layers)}</tr>\n"
        for name in _names(sites)
    )
    gradient = f"linear-gradient(90deg, {_colour(0)}, {_colour(0.5)}, {_colour(1)})"
    return (
        f'<p>{meaning} &emsp; {low:{style}} <span class="key" style="background:{gradient}">'
        f"</span> {high:{style}}</p>\n"
        f'<div class="scroll"><table class="heat"><tr><th>layer</th>{head}</tr>\n'
        f"{body}</table></div>"
    )

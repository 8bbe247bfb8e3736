"""Print a rewrite's summary for a person."""

import math
import shlex
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from onnxq.graph.matrices import MIN_ELEMENTS
from onnxq.terminal import print_table, say, size_text

Entry = dict[str, Any]
_MOST_NAMES = 8
_FIGURES = {"kl": "KL", "top1_agreement": "top-1 agreement"}


def print_summary(summary: Entry) -> None:
    before, after = summary["input_bytes"], summary["output_bytes"]
    change = f" ({before / after:.1f}× smaller)" if before > 1.05 * after else ""
    bits = summary["bits_per_weight"]
    rate = f", {bits:.2f} bits a weight" if bits else ""
    say(f"Size: {size_text(before)} to {size_text(after)}{change}{rate}")
    for line in _check_lines(summary["check"]):
        say(line)
    say()
    _print_weights(summary["weights"])
    _print_expanded(summary["weights"])
    _print_activations(summary["activations"])
    _print_skipped(summary["skipped"])
    _print_attention(summary["attention"])
    fused = [f"{count} {kind}" for kind, count in summary["fusions"].items() if count]
    if fused:
        say(f"Fused: {', '.join(fused)}")
    for line in (*summary["steps"], *summary["slow_paths"], *summary["advice"]):
        say(line)
    if summary["dry_run"]:
        say(f"Dry run: {summary['output']} was not written.")
        return
    say(f"Wrote {summary['output']} in {summary['seconds']:.1f} s")
    if summary["copied"]:
        say(f"Beside it: {', '.join(summary['copied'])}")
    if summary["recipe"]:
        say(f"To make the same file again: --recipe {shlex.quote(summary['recipe'])}")
    if summary["weights"]:
        paths = shlex.join([summary["input"], summary["output"]])
        say(f"See what it cost on your own data: onnxq compare {paths}")


def _check_lines(check: Entry) -> Iterator[str]:
    if not check["checked"]:
        yield f"Loss: not checked, because {check['reason']}."
        return
    name = _FIGURES.get(check["figure"], check["figure"].replace("_", " "))
    goal = "limit" if check["limits"] else f"floor ({check['kind']})"
    bound = next(iter((check["limits"] or check["floor"]).values()))
    yield f"Loss: {name} {check[check['figure']]:.4g} on {check['data']}; the {goal} is {bound:g}"
    if check["plain_int4"] is not None:
        yield f"Plain INT4 missed the floor, with {name} {check['plain_int4']:.4g}."
    for retreat in check["retreats"]:
        yield f"To pass the check, onnxq {retreat}."


def _grouped(entries: list[Entry], key: Callable[[Entry], Hashable]) -> dict[Any, list[Entry]]:
    groups = defaultdict(list)
    for entry in entries:
        groups[key(entry)].append(entry)
    return groups


def _site_names(entry: Entry) -> str:
    return " + ".join(dict.fromkeys(label.partition("@")[0] for label in entry["sites"]))


def _format(entry: Entry) -> str:
    is_float_kernel = entry["compute"] == "float" and not entry["expanded"]
    return entry["format"] + (", float compute" if is_float_kernel else "")


def _print_weights(weights: list[Entry]) -> None:
    rows = []
    groups = _grouped(weights, lambda entry: (_site_names(entry), _format(entry)))
    for (site, format), group in groups.items():
        size = sum(entry["bytes"] for entry in group)
        count = sum(entry["k"] * entry["n"] for entry in group)
        errors = [e["relative_error"] for e in group if e["relative_error"] is not None]
        error = f"{max(errors):.1%}" if errors else "-"
        rows.append((site, len(group), format, size_text(size), f"{8 * size / count:.2f}", error))
    if rows:
        headers = ("Site", "Count", "Format", "Size", "Bits", "Worst error")
        print_table(headers, rows, right=("Count", "Size", "Bits", "Worst error"))
        say()


def _print_expanded(weights: list[Entry]) -> None:
    if any(entry["expanded"] for entry in weights):
        say(
            "Convolutions and recurrent layers run in float: 8 bits save bytes, but not time or "
            "memory. To leave them as they are: --exclude filters. For faster convolutions: "
            "--filters int8 --calibration DATA"
        )
        say()


def _print_activations(activations: list[Entry]) -> None:
    groups = _grouped(activations, lambda entry: (entry["site"], entry["format"]))
    if groups:
        rows = [(site, len(group), format) for (site, format), group in groups.items()]
        print_table(("Activation", "Count", "Rounded to"), rows, right=("Count",))
        say()


def _print_attention(attentions: list[Entry]) -> None:
    for text, group in _grouped(attentions, _attention_text).items():
        say(f"Attention, {len(group)} of {len(attentions)}: {text}")


def _attention_text(entry: Entry) -> str:
    if entry["op"] is None:
        return f"left as it was, because {entry['reason']}"
    return f"{entry['op']} ({', '.join(entry['features'])})" if entry["features"] else entry["op"]


def _print_skipped(skipped: list[Entry]) -> None:
    if not skipped:
        return
    say(f"Left in float: {size_text(sum(entry['bytes'] for entry in skipped))}")
    largest_first = sorted(skipped, key=lambda entry: -entry["bytes"])
    for reason, group in _grouped(largest_first, lambda entry: entry["reason"]).items():
        size = size_text(sum(entry["bytes"] for entry in group))
        noun = "tensors" if len(group) > 1 else "tensor"
        say(f"  {reason}: {len(group)} {noun}, {size}")
        named = [e for e in group if len(e["shape"]) > 1 or math.prod(e["shape"]) >= MIN_ELEMENTS]
        for entry in named[:_MOST_NAMES]:
            say(f"    {entry['name']} {entry['shape']}, {size_text(entry['bytes'])}")
        if len(named) > _MOST_NAMES:
            say(f"    and {len(group) - _MOST_NAMES} more; --json lists them all")
    say()

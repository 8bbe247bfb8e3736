"""`onnxq doctor`."""

from typing import Any

import typer

from onnxq.cli.options import Json
from onnxq.terminal import print_json, print_table, say


def command(as_json: Json = False) -> None:
    """Describe this installation, and check each kernel on this hardware."""
    from onnxq.diagnosis.doctor import doctor

    report = doctor()
    if as_json:
        print_json(report)
    else:
        _show(report)
    if not report["ok"]:
        raise typer.Exit(1)


def _show(report: dict[str, Any]) -> None:
    gpu = report["gpu"]
    facts = {
        "Versions": ", ".join(f"{name} {version}" for name, version in report["versions"].items()),
        "Library": report["library"],
        "Instruction set": report["instruction_set"],
        "CUDA kernels": ", ".join(report["cuda_architectures"]),
        "Providers": ", ".join(report["providers"]),
        "GPU": gpu and "{name}, compute capability {capability}, CUDA {driver}".format(**gpu),
    }
    for label, value in facts.items():
        say(f"{label:<17}{value or 'none'}")
    say()
    if report["checks"]:
        _show_checks(report["checks"])
    for note in report["notes"]:
        say(f"Note: {note}")
    for problem in report["problems"]:
        say(f"Problem: {problem}")
    say("Every check passed." if report["ok"] else "Not every check passed.")


def _show_checks(checks: list[dict[str, Any]]) -> None:
    passed: dict[str, dict[str, str]] = {}
    for row in checks:
        score = f"{row['cases'] - len(row['failures'])} of {row['cases']}"
        passed.setdefault(row["op"], {})[f"{row['device']} {row['route']}"] = score
    routes = list(dict.fromkeys(f"{row['device']} {row['route']}" for row in checks))
    rows = [[op, *(scores.get(route, "") for route in routes)] for op, scores in passed.items()]
    print_table(["cases passed", *routes], rows, right=routes)
    say()
    for row in checks:
        if row["failures"]:
            say(f"First failure, {row['device']} {row['route']}: {row['failures'][0]}")

"""Measure every CPU figure of the manual, and write the tables and charts into it.

    python benchmarks/figures.py FOLDER --prepare    # files and accuracy; the machine may be busy
    python benchmarks/figures.py FOLDER              # the timings too; it must be idle

A section is a module of this folder with two functions. `prepare(store)` makes its files and
scores. `tables(store, quick)` times them, and returns its tables by name; a name that ends in .svg
is a chart's. A page shows a table between `<!-- figures: NAME -->` and `<!-- end -->`, and the
commit and processor under the name `source`.

FOLDER keeps all results, and a run goes on where the last one stopped: a section is timed again
only if it is named, or if the commit has changed.
"""

import argparse
import importlib
import json
import multiprocessing
import re
import sys
import textwrap
import time
from pathlib import Path
from typing import Any

from store import THREADS, Store, Table, current_commit

ROOT = Path(__file__).resolve().parents[1]
PAGES = ("README.md", "docs/performance.md", "docs/accuracy.md", "docs/speech.md")
SECTIONS = (
    "accuracy",
    "peers",
    "encoders",
    "step",
    "batches",
    "speech",
    "stock",
    "hosts",
    "convolutions",
    "vision",
    "experts",
)
PLACE = re.compile(r"<!-- figures: ([\w-]+) -->\n.*?<!-- end -->", re.DOTALL)

Record = dict[str, Any]  # what one run of a section leaves


def machine() -> str:
    import onnxruntime

    import onnxq
    from onnxq.running.binding import Library

    facts = dict(re.findall(r"(.*?)\t*: (.*)", Path("/proc/cpuinfo").read_text()))
    kernels = Library(onnxq.library_path()).instruction_set()
    return (
        f"{THREADS} threads of {facts['model name']} (family {facts['cpu family']}, "
        f"model {facts['model']}), the `{kernels}` kernels, ONNX Runtime {onnxruntime.__version__}"
    )


def markdown(table: Table) -> str:
    heading, *rows = table
    if any(len(row) != len(heading) for row in rows):
        raise ValueError(f"a row is not as long as its heading, {heading}")
    lines = (heading, ["---"] * len(heading), *rows)
    return "".join(re.sub(" +", " ", f"| {' | '.join(cells)} |\n") for cells in lines)


def record_file(section: str, options: argparse.Namespace) -> Path:
    return options.folder / ("quick" if options.quick else "results") / f"{section}.json"


def run_section(section: str, options: argparse.Namespace) -> None:
    module, store = importlib.import_module(section), Store(options.folder)
    module.prepare(store)
    if options.prepare:
        return
    results = module.tables(store, options.quick)
    charts = {name: results.pop(name) for name in list(results) if name.endswith(".svg")}
    tables = {name: markdown(table) for name, table in results.items()}
    print(*(f"{name}\n{table}" for name, table in tables.items()), sep="\n", flush=True)
    record = {
        "commit": current_commit(),
        "score_commits": sorted(store.score_commits),
        "machine": machine(),
        "tables": tables,
        "charts": charts,
    }
    file = record_file(section, options)
    file.parent.mkdir(exist_ok=True)
    file.write_text(json.dumps(record, indent=1))


def succeeds(section: str, options: argparse.Namespace) -> bool:
    """Runs a section in a process of its own, so that its threads and its failure end with it."""
    started = time.perf_counter()
    spawn = multiprocessing.get_context("spawn")
    process = spawn.Process(target=run_section, args=(section, options))
    process.start()
    process.join()
    print(f"== {section}: {time.perf_counter() - started:.0f} s", flush=True)
    return process.exitcode == 0


def read_records(options: argparse.Namespace) -> dict[str, Record]:
    files = {section: record_file(section, options) for section in SECTIONS}
    return {name: json.loads(file.read_text()) for name, file in files.items() if file.exists()}


def source_of(records: list[Record]) -> str:
    commits = sorted({record["commit"] for record in records})
    scored = sorted({commit for record in records for commit in record["score_commits"]})
    machines = sorted({record["machine"] for record in records})
    text = f"Commit {', '.join(commits)}; {'; '.join(machines)}."
    if set(scored) - set(commits):
        text += f" Accuracy was measured at {', '.join(scored)}."
    return textwrap.fill(text, 110) + "\n"


def filled(page: str, records: list[Record]) -> str:
    """The page with its tables. One that has no result is emptied, so that no old figure stays."""
    names = set(PLACE.findall(page))
    shown = [record for record in records if names & record["tables"].keys()]
    tables = {name: table for record in shown for name, table in record["tables"].items()}
    if shown:
        tables["source"] = source_of(shown)
    for name in sorted(names - tables.keys()):
        print(f"The table {name} has no result", file=sys.stderr)

    def place(match: re.Match[str]) -> str:
        table = tables.get(match[1], "Not measured.\n")
        return f"<!-- figures: {match[1]} -->\n\n{table}\n<!-- end -->"

    return PLACE.sub(place, page)


def write_pages(records: list[Record], into: Path) -> None:
    texts = {name: filled((ROOT / name).read_text("utf-8"), records) for name in PAGES}
    placed = {name for text in texts.values() for name in PLACE.findall(text)}
    for record in records:
        texts |= {f"docs/{name}": chart for name, chart in record["charts"].items()}
        for name in sorted(record["tables"].keys() - placed):
            print(f"No page shows the table {name}", file=sys.stderr)
    (into / "docs").mkdir(parents=True, exist_ok=True)
    for name, text in texts.items():
        (into / name).write_text(text, "utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=lambda name: Path(name).resolve())
    parser.add_argument("--sections", nargs="*", choices=SECTIONS, help="none only writes pages")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--prepare", action="store_true", help="time nothing, and write no page")
    mode.add_argument("--quick", action="store_true", help="few rounds; pages go to FOLDER/quick")
    options = parser.parse_args()

    sections = options.sections
    if sections is None:
        records = read_records(options)
        done = [name for name in records if records[name]["commit"] == current_commit()]
        sections = [name for name in SECTIONS if name not in done]
    failed = [section for section in sections if not succeeds(section, options)]
    if not options.prepare:
        into = options.folder / "quick" if options.quick else ROOT
        write_pages(list(read_records(options).values()), into)
    if failed:
        sys.exit(f"These sections failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()

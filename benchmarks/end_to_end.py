"""Our export and rewrite, with default options, against genai's int4 build and llama.cpp's Q4_0.

    python benchmarks/end_to_end.py FOLDER [--models 135M 360M 1B] [--chart FILE.svg]
    python benchmarks/end_to_end.py FOLDER --provider cuda --json FILE

FOLDER keeps the models between runs. It needs onnxruntime-genai, and on the CPU also gguf and
llama-cpp-python, built for the processor. docs/performance.md has the method.
"""

import argparse
import json
import multiprocessing
import shutil
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import contenders
import language_models as files
from chart import bar_chart

OURS, GENAI, LLAMA = "onnxq", "genai int4", "llama.cpp Q4_0"
LENGTHS = (128, 2048)
FIGURES = [f"{phase} {length}" for length in LENGTHS for phase in ("prefill", "decode")]
STEPS = {"cpu": 12, "cuda": 48}  # in a turn at decoding
DECODE_TURNS = 3  # after each prompt. Short turns put the machine's drift on all alike.
ROUNDS = {"135M": 5, "360M": 2, "1B": 1, "tiny": 1}  # on the CPU, about as long for each
MOST_STEP_ERROR = 0.2  # rounded activations give up to 0.05
Q8_0 = 8  # in ggml's list of types

# For each figure, a peer gets the best of its settings.
SETTINGS: dict[str, dict[str, dict[str, dict]]] = {
    "cpu": {
        OURS: {"default": {}},
        GENAI: {"whole prompt": {}, "chunks of 256": {"search": {"chunk_size": 256}}},
        LLAMA: {
            "flash attention": {"flash_attn_type": 1},
            "no flash attention": {"flash_attn_type": 0},
            "8-bit cache": {"flash_attn_type": 1, "type_k": Q8_0, "type_v": Q8_0},
        },
    },
    "cuda": {
        OURS: {"default": {}},
        GENAI: {"default": {}, "fpa_intb_gemm": {"session": {"ep.cuda.fpa_intb_gemm": "1"}}},
    },
}
RUNTIMES = {OURS: contenders.Onnxq, GENAI: contenders.Genai, LLAMA: contenders.LlamaCpp}


def new_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


@dataclass
class Entry:
    """One runtime in one of its settings."""

    runtime: str
    setting: str
    process: ProcessPoolExecutor = field(default_factory=new_process)
    speeds: dict[str, list[float]] = field(default_factory=lambda: {key: [] for key in FIGURES})
    error: str | None = None

    def call(self, function: Any, *arguments: Any, **named: Any) -> Any:
        """A failure is kept and reported, so that the others' figures are not lost with it."""
        try:
            return (
                None if self.error else self.process.submit(function, *arguments, **named).result()
            )
        except Exception as error:
            self.error = f"{type(error).__name__}: {error}"
            print(f"{self.runtime}, {self.setting}: {self.error}", file=sys.stderr)

    def take_turn(self, figure: str, function: Any, *arguments: int) -> None:
        time.sleep(0.03)  # until the last one's idle threads have stopped spinning
        if speed := self.call(function, *arguments):
            self.speeds[figure].append(speed)

    def speed(self, figure: str) -> float:
        return statistics.median(self.speeds[figure] or [0])


def prepare(name: str, options: argparse.Namespace) -> dict[str, Path]:
    home, provider = options.folder / name, options.provider
    if options.rewrite:
        shutil.rmtree(home / f"onnxq-{provider}", ignore_errors=True)
    with new_process() as process:  # torch's memory goes with it
        source = process.submit(files.checkpoint, name, home).result()
    with ThreadPoolExecutor(2 if provider == "cuda" else 1) as pool:
        jobs = {
            OURS: pool.submit(files.onnxq_file, source, home, provider),
            GENAI: pool.submit(files.genai_folder, source, home, provider),
        }
    if provider == "cpu":
        with new_process() as process:
            jobs[LLAMA] = process.submit(files.gguf_file, source, home)
    for runtime, job in jobs.items():
        if error := job.exception():
            print(f"{runtime} has no model: {error}", file=sys.stderr)
    return {runtime: job.result() for runtime, job in jobs.items() if not job.exception()}


def is_within(share: float, entry: Entry, entries: list[Entry], length: int) -> bool:
    """Whether a setting has that share of its runtime's best so far, in prefill or in decode."""
    own = [other for other in entries if other.runtime == entry.runtime]
    figures = (f"prefill {length}", f"decode {length}")
    return any(entry.speed(key) >= share * max(e.speed(key) for e in own) for key in figures)


def take_turns(entries: list[Entry], length: int, steps: int) -> None:
    for entry in entries:
        entry.take_turn(f"prefill {length}", contenders.prefill, length, DECODE_TURNS * steps)
    for entry in entries * DECODE_TURNS:
        entry.take_turn(f"decode {length}", contenders.decode, steps)


def race(
    paths: dict[str, Path], options: argparse.Namespace, rounds: int, dropped: set[str]
) -> dict[str, Any]:
    """Skips the settings in `dropped`, and adds to it those that are far behind on a long text."""
    provider, steps, entries = options.provider, STEPS[options.provider], []
    short, long = LENGTHS
    for runtime, path in paths.items():
        for setting, values in SETTINGS[provider][runtime].items():
            if setting not in dropped:
                entries.append(entry := Entry(runtime, setting))
                arguments = (path, provider, options.threads, long + DECODE_TURNS * steps)
                entry.call(contenders.load, RUNTIMES[runtime], *arguments, **values)
                entry.call(contenders.prefill, short, 4)  # to warm up
                entry.call(contenders.decode, 4)
    for length in [short, short, long] * rounds:
        take_turns([e for e in entries if is_within(0.9, e, entries, length)], length, steps)
    dropped.update(e.setting for e in entries if not is_within(0.7, e, entries, long))
    rows = [final_row(entry, steps) for entry in entries]
    return {"settings": rows, "best": {runtime: best(rows, runtime) for runtime in paths}}


def final_row(entry: Entry, steps: int) -> dict[str, Any]:
    row: dict[str, Any] = {"runtime": entry.runtime, "setting": entry.setting}
    row |= {figure: entry.speed(figure) for figure in FIGURES}
    row["peak_bytes"] = entry.call(contenders.peak_bytes)
    if entry.runtime == OURS:
        entry.call(contenders.prefill, min(LENGTHS), steps)
        entry.call(contenders.decode, steps)
        row["step_error"] = entry.call(contenders.step_error)
    entry.process.shutdown()
    return row | {"turns": entry.speeds, "error": entry.error}


def best(rows: list[dict[str, Any]], runtime: str) -> dict[str, float]:
    own = [row for row in rows if row["runtime"] == runtime]
    least = min(filter(None, (row["peak_bytes"] for row in own)), default=0)
    return {key: max(row[key] for row in own) for key in FIGURES} | {"peak_bytes": least}


def commands(model: Path, options: argparse.Namespace) -> dict[str, Any]:
    """What a user runs, once each and from cold: `generate`, and on a GPU `bench` too."""
    where = ("--provider", options.provider, "--threads", options.threads)
    prompt = ("--no-chat", " the" * max(LENGTHS), "-n", 256 if options.provider == "cuda" else 64)
    lines = {"generate": ("generate", model, *prompt, *where)}
    if options.provider == "cuda":
        lines["bench"] = ("bench", model, "--rounds", 1, *where)
    results = {}
    for name, line in lines.items():
        entry = Entry(OURS, name)
        results[name] = entry.call(contenders.command, *line) or {"error": entry.error}
        entry.process.shutdown()
    return results


def report(name: str, result: dict[str, Any]) -> None:
    from onnxq.terminal import print_table, size_text

    def cells(row: dict[str, Any]) -> list[str]:
        return [*(f"{row[key]:.1f}" for key in FIGURES), size_text(row["peak_bytes"] or 0)]

    rows = [[f"{row['runtime']}, {row['setting']}", *cells(row)] for row in result["settings"]]
    for peer, theirs in result["best"].items():
        if peer != OURS and (ours := result["best"].get(OURS)) and all(theirs.values()):
            rows.append([f"onnxq over {peer}", *(f"{ours[k] / theirs[k]:.2f}" for k in theirs)])
    columns = [*FIGURES, "peak memory"]
    print_table([f"{name}, tokens/s", *columns], rows, right=columns)
    for row in result["settings"]:
        if row.get("step_error") is not None:
            print(f"Our last step's logits are within {row['step_error']:.1e} of a prompt's.")
    for command, printed in result.get("commands", {}).items():
        shown = {key: value for key, value in printed.items() if key not in ("text", "token_ids")}
        print(f"onnxq {command}: {json.dumps(shown)}")
    print(flush=True)


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--models", nargs="+", choices=files.MODELS)
    parser.add_argument("--provider", choices=SETTINGS, default="cpu")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, help="0 only makes the files")
    parser.add_argument("--rewrite", action="store_true", help="make our rewrite anew")
    parser.add_argument("--json", type=Path)
    parser.add_argument("--chart", type=Path, help="of the first model")
    return parser.parse_args()


def main() -> None:
    options, results, dropped = arguments(), {}, set()
    on_gpu = options.provider == "cuda"
    for name in options.models or (["1B"] if on_gpu else ["135M", "360M", "1B"]):
        paths = prepare(name, options)
        if options.rounds == 0:
            continue
        rounds = options.rounds or (7 if on_gpu else ROUNDS[name])
        results[name] = race(paths, options, rounds, dropped)
        results[name]["complete"] = paths.keys() == SETTINGS[options.provider].keys()
        if OURS in paths:
            results[name]["commands"] = commands(paths[OURS], options)
        report(name, results[name])
        if options.json:
            options.json.write_text(json.dumps(results, indent=1))
    if options.chart and results:
        bests = next(iter(results.values()))["best"]
        panels = {
            f"{key.capitalize()}, tokens/s": {runtime: row[key] for runtime, row in bests.items()}
            for key in FIGURES
        }
        options.chart.write_text(bar_chart(panels))
    sys.exit(int(not all(map(succeeded, results.values()))))


def succeeded(result: dict[str, Any]) -> bool:
    parts = (*result["settings"], *result.get("commands", {}).values())
    errors = (row["step_error"] for row in result["settings"] if "step_error" in row)
    is_clean = result["complete"] and not any(part.get("error") for part in parts)
    return is_clean and all(error < MOST_STEP_ERROR for error in errors)


if __name__ == "__main__":
    main()

"""Our export and rewrite, with default options, against genai's int4 build and llama.cpp's Q4_0.

    python benchmarks/end_to_end.py FOLDER [--models 135M 360M 1B]
    python benchmarks/end_to_end.py FOLDER --provider cuda --json FILE

This is for larger models and for GPUs; peers.py has the manual's figures. FOLDER keeps the models
between runs. It needs onnxruntime-genai, and on the CPU also gguf and llama-cpp-python, built for
the processor.
"""

import argparse
import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import contenders
import language_models as files
from race import FIGURES, LENGTHS, Entry, is_sound, new_process, race

OURS, GENAI, LLAMA = "onnxq", "genai int4", "llama.cpp Q4_0"
RUNTIMES = {OURS: contenders.Onnxq, GENAI: contenders.Genai, LLAMA: contenders.LlamaCpp}
ROUNDS = {"135M": 5, "360M": 2, "1B": 1, "tiny": 1}  # on the CPU, about as long for each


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
            jobs[LLAMA] = process.submit(files.gguf_file, source, home, "Q4_0")
    for runtime, job in jobs.items():
        if error := job.exception():
            print(f"{runtime} has no model: {error}", file=sys.stderr)
    return {runtime: job.result() for runtime, job in jobs.items() if not job.exception()}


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
    parser.add_argument("--provider", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, help="0 only makes the files")
    parser.add_argument("--rewrite", action="store_true", help="make our rewrite anew")
    parser.add_argument("--json", type=Path)
    return parser.parse_args()


def main() -> None:
    options, results = arguments(), {}
    on_gpu = options.provider == "cuda"
    for name in options.models or (["1B"] if on_gpu else ["135M", "360M", "1B"]):
        paths = prepare(name, options)
        if options.rounds == 0:
            continue
        rounds = options.rounds or (7 if on_gpu else ROUNDS[name])
        runners = {runtime: (RUNTIMES[runtime], path) for runtime, path in paths.items()}
        results[name] = race(runners, options.provider, options.threads, rounds)
        results[name]["complete"] = set(RUNTIMES) - set(paths) == ({LLAMA} if on_gpu else set())
        if OURS in paths:
            results[name]["commands"] = commands(paths[OURS], options)
        report(name, results[name])
        if options.json:
            options.json.write_text(json.dumps(results, indent=1))
    sys.exit(int(not all(map(succeeded, results.values()))))


def succeeded(result: dict[str, Any]) -> bool:
    failed = any(printed.get("error") for printed in result.get("commands", {}).values())
    return result["complete"] and all(map(is_sound, result["settings"])) and not failed


if __name__ == "__main__":
    main()

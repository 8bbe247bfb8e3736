"""How long an export takes, and how fast it decodes beside onnxruntime-genai's float32 build.

    python benchmarks/export.py SOURCE GENAI_DIR WORK_DIR

GENAI_DIR is SOURCE as built by `python -m onnxruntime_genai.models.builder -p fp32 -e cpu`. Both
models get the same default rewrite. Files already in WORK_DIR are used again.
"""

import argparse
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
from cpu_sessions import time_in_turns

import onnxq
from onnxq.running.decoder import Decoder

CONTEXTS = (32, 128, 512)
STEPS = 32


def timed_export(source: str, folder: Path) -> None:
    """As a command, so that importing torch counts."""
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "onnxq", "export", source, "-o", folder], check=True)
    print(f"export: {time.perf_counter() - start:.0f} s")


def rewritten(model: Path, output: Path, threads: int) -> Decoder:
    if not output.exists():
        onnxq.rewrite(model, output)
    options = onnxruntime.SessionOptions()
    # Otherwise one session's idle threads spin on the cores while the other is timed.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return Decoder(onnxq.session(output, threads=threads, options=options))


def step_seconds(decoders: list[Decoder], context: int) -> list[float]:
    """The median time of a step, with the models taking turns token by token."""
    for decoder in decoders:
        decoder.reset()
        decoder.step(np.arange(context) % 100)
    times: list[list[float]] = [[] for _ in decoders]
    while len(times[0]) < STEPS:
        turns = time_in_turns([partial(decoder.step, [5]) for decoder in decoders], seconds=0)
        times = [old + new for old, new in zip(times, turns, strict=True)]
    return [statistics.median(its_times) for its_times in times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("genai", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()

    export = arguments.work / "export"
    if not export.exists():
        timed_export(arguments.source, export)
    decoders = [
        rewritten(folder / "model.onnx", arguments.work / name / "model.onnx", arguments.threads)
        for name, folder in (("ours", export), ("genai", arguments.genai))
    ]
    print("context  ours, tokens/s  genai, tokens/s  ratio")
    for context in CONTEXTS:
        ours, genai = step_seconds(decoders, context)
        print(f"{context:7}  {1 / ours:14.0f}  {1 / genai:15.0f}  {genai / ours:5.2f}")


if __name__ == "__main__":
    main()

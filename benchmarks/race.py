"""Time language models in turns, each in its own runtime and process, for prefill and decode."""

import multiprocessing
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import contenders
from contenders import Genai, LlamaCpp, Onnxq

LENGTHS = (128, 2048)
FIGURES = [f"{phase} {length}" for length in LENGTHS for phase in ("prefill", "decode")]
STEPS = {"cpu": 12, "cuda": 48}  # in a turn at decoding
DECODE_TURNS = 3  # after each prompt. Short turns put the machine's drift on all alike.
MOST_STEP_ERROR = 0.2  # rounded activations give up to 0.05
Q8_0 = 8  # in ggml's list of types

# For each figure, a peer gets the best of its settings.
SETTINGS: dict[str, dict[type, dict[str, dict]]] = {
    "cpu": {
        Onnxq: {"default": {}},
        Genai: {"whole prompt": {}, "chunks of 256": {"search": {"chunk_size": 256}}},
        LlamaCpp: {
            "flash attention": {"flash_attn_type": 1},
            "no flash attention": {"flash_attn_type": 0},
            "8-bit cache": {"flash_attn_type": 1, "type_k": Q8_0, "type_v": Q8_0},
        },
    },
    "cuda": {
        Onnxq: {"default": {}},
        Genai: {"default": {}, "fpa_intb_gemm": {"session": {"ep.cuda.fpa_intb_gemm": "1"}}},
    },
}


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


def is_near_best(entry: Entry, entries: list[Entry], length: int) -> bool:
    """Whether a setting is within a tenth of its runtime's best so far, in prefill or in decode."""
    own = [other for other in entries if other.runtime == entry.runtime]
    figures = (f"prefill {length}", f"decode {length}")
    return any(entry.speed(key) >= 0.9 * max(e.speed(key) for e in own) for key in figures)


def take_turns(entries: list[Entry], length: int, tokens: int, steps: int) -> None:
    for entry in entries:
        entry.take_turn(f"prefill {length}", contenders.prefill, tokens, DECODE_TURNS * steps)
    for entry in entries * DECODE_TURNS:
        entry.take_turn(f"decode {length}", contenders.decode, steps)


def race(
    runners: dict[str, tuple[type, Path]],
    provider: str,
    threads: int,
    rounds: int,
    longest: int = max(LENGTHS),
) -> dict[str, Any]:
    """`runners` has a class of contenders.py and its model, by name.

    `longest` cuts the prompts short, to try a script; the figures then mean nothing.
    """
    steps, entries = STEPS[provider], []
    short, long = LENGTHS
    for name, (kind, path) in runners.items():
        for setting, values in SETTINGS[provider][kind].items():
            entries.append(entry := Entry(name, setting))
            arguments = (path, provider, threads, long + DECODE_TURNS * steps)
            entry.call(contenders.load, kind, *arguments, **values)
            entry.call(contenders.prefill, min(short, longest), 4)  # to warm up
            entry.call(contenders.decode, 4)
    for length in [short, short, long] * rounds:
        leading = [entry for entry in entries if is_near_best(entry, entries, length)]
        take_turns(leading, length, min(length, longest), steps)
    rows = [final_row(entry, runners[entry.runtime][0], steps) for entry in entries]
    return {"settings": rows, "best": {name: best(rows, name) for name in runners}}


def final_row(entry: Entry, kind: type, steps: int) -> dict[str, Any]:
    row: dict[str, Any] = {"runtime": entry.runtime, "setting": entry.setting}
    row |= {figure: entry.speed(figure) for figure in FIGURES}
    row["peak_bytes"] = entry.call(contenders.peak_bytes)
    if kind is Onnxq:
        entry.call(contenders.prefill, min(LENGTHS), steps)
        entry.call(contenders.decode, steps)
        row["step_error"] = entry.call(contenders.step_error)
    entry.process.shutdown()
    return row | {"turns": entry.speeds, "error": entry.error}


def is_sound(row: dict[str, Any]) -> bool:
    """Whether a setting ran to the end, and, if it is ours, its steps computed the right logits."""
    return not row["error"] and row.get("step_error", 0) < MOST_STEP_ERROR


def best(rows: list[dict[str, Any]], runtime: str) -> dict[str, float]:
    own = [row for row in rows if row["runtime"] == runtime]
    least = min(filter(None, (row["peak_bytes"] for row in own)), default=0)
    return {key: max(row[key] for row in own) for key in FIGURES} | {"peak_bytes": least}

"""One decoding step of SmolLM2-135M after 128 tokens, against what memory allows.

A step is a pass of the loop that `onnxq generate` uses, with 1, 2 or 4 new tokens. The plain read
is numpy's maximum over as many bytes as the `--bits 4` file has, half on each thread. The files
differ in size, so their speeds are compared in bytes a second. All take turns, a few steps at a
time, and a ratio is the median over the turns.
"""

import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from cpu_sessions import median_ratio, read_shares
from store import THREADS, Store, Table, megabytes, model_bytes

from onnxq.decoding import Loop, open_loop
from onnxq.model.bundle import open_bundle

CONTEXT, TOKENS, STEPS = 128, (1, 2, 4), 6
FILES = {
    "`--bits 4`": ("--bits", "4"),
    "The default": (),
    "`--bits 5`": ("--bits", "5"),
    "`--bits 6`": ("--bits", "6"),
}


def prepare(store: Store) -> dict[str, Path]:
    return {name: store.rewrite("smol", *flags) for name, flags in FILES.items()}


def step(loop: Loop, tokens: int) -> None:
    loop.rewind(CONTEXT)
    loop.append([CONTEXT] * tokens, scored=tokens)
    loop.greedy()


def take_turn(work: Callable[[], object]) -> float:
    work()  # wakes its threads
    times = []
    for _ in range(STEPS):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def tables(store: Store, quick: bool) -> dict[str, Table]:
    folders = prepare(store)
    sizes = {name: model_bytes(folder) for name, folder in folders.items()}
    loops = {
        name: open_loop(open_bundle(folder / "model.onnx"), threads=THREADS)
        for name, folder in folders.items()
    }
    for loop in loops.values():
        loop.append(list(range(CONTEXT)))
    int4 = next(iter(FILES))
    shares = np.array_split(np.ones(sizes[int4] // 4, np.int32), THREADS)
    reads: list[float] = []
    steps: dict[tuple[str, int], list[float]] = {}
    with ThreadPoolExecutor(THREADS - 1) as pool:
        for _ in range(3 if quick else 40):
            time.sleep(0.06)  # until the last session's threads have stopped spinning
            reads.append(take_turn(partial(read_shares, shares, pool)))
            for name, loop in loops.items():
                time.sleep(0.06)
                for tokens in TOKENS:
                    turn = take_turn(partial(step, loop, tokens))
                    steps.setdefault((name, tokens), []).append(turn)

    def speed(name: str, tokens: int, yardstick: list[float]) -> str:
        return f"{median_ratio(yardstick, steps[name, tokens]) * sizes[name] / sizes[int4]:.2f}×"

    rows = [
        [
            name,
            megabytes(sizes[name]),
            " / ".join(f"{1000 * statistics.median(steps[name, each]):.1f}" for each in TOKENS),
            speed(name, 1, reads),
            " / ".join(speed(name, each, steps[int4, each]) for each in TOKENS),
        ]
        for name in FILES
    ]
    heading = ["File", "Size", "ms for 1 / 2 / 4 tokens", "Over a plain read", "Over `--bits 4`"]
    return {"step": [heading, *rows]}

"""Take turns between models, each turn in a fresh process.

Turns spread a busy machine's noise over every model. A fresh process gives a true load time and
memory figure, and leaves no idle thread pool spinning while another model runs.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from onnxq.data.arrays import Arrays
from onnxq.decoding import CACHES
from onnxq.errors import CheckFailed, InputError, check_choice, require, warn
from onnxq.graph import ModelSource
from onnxq.model.bundle import open_bundle
from onnxq.terminal import progress

Figures = dict[str, Any]

_WORKER = "import sys; sys.path[:] = {path!r}; from onnxq.timing.worker import main; main()"


def bench(
    *models: ModelSource | Sequence[ModelSource],
    provider: str = "cpu",
    threads: int | None = None,
    prompt_tokens: int = 128,
    new_tokens: int = 32,
    inputs: Arrays | None = None,
    rounds: int = 3,
    cache: str = "auto",
) -> dict[str, Any]:
    """Load time and memory of each model, with prefill and decode speed or else latency.

    Each figure is the median of the rounds. One that does not apply to a model is None.
    """
    listed = [m for item in models for m in (item if isinstance(item, list | tuple) else [item])]
    counts = {"prompt_tokens": prompt_tokens, "new_tokens": new_tokens, "rounds": rounds}
    for name, count in counts.items():
        if count < 1:
            raise InputError(f"{name.replace('_', '-')} must be at least 1; got {count}")
    if not listed:
        raise InputError("name at least one model")
    check_choice("provider", provider, ("cpu", "cuda"))
    check_choice("cache", cache, CACHES)
    require("onnxruntime", "gpu" if provider == "cuda" else "cpu")
    settings = {"provider": provider, "threads": threads, "cache": cache, **counts}
    with tempfile.TemporaryDirectory(prefix="onnxq-") as folder:
        paths = [_on_disk(model, Path(folder, f"{i}.onnx")) for i, model in enumerate(listed)]
        if isinstance(inputs, Mapping):
            arrays: dict[str, Any] = dict(inputs)
            np.savez(inputs := Path(folder, "inputs.npz"), **arrays)
        job = settings | {"inputs": inputs and os.fspath(inputs)}
        figures = take_turns([partial(measure, job | {"model": path}) for path in paths], rounds)
    names = [
        f"proto {i}" if isinstance(m, onnx.ModelProto) else paths[i] for i, m in enumerate(listed)
    ]
    rows = [{"model": name, **row} for name, row in zip(names, figures, strict=True)]
    return {**settings, "models": rows}


def take_turns(contenders: Sequence[Callable[[], Figures]], rounds: int) -> list[Figures]:
    """The median of each contender's figures."""
    taken: list[list[Figures]] = [[] for _ in contenders]
    with progress("Timing", rounds * len(contenders)) as advance:
        for _ in range(rounds):
            for contender, turns in zip(contenders, taken, strict=True):
                turns.append(contender())
                advance(1)
    return [{key: _median([turn[key] for turn in turns]) for key in turns[0]} for turns in taken]


def measure(job: dict[str, Any]) -> Figures:
    """One turn of one model."""
    command = [sys.executable, "-c", _WORKER.format(path=sys.path)]
    worker = subprocess.run(command, input=json.dumps(job), stdout=subprocess.PIPE, text=True)
    if worker.returncode:
        raise CheckFailed(f"timing {job['model']} ended with status {worker.returncode}")
    answer = json.loads(worker.stdout.splitlines()[-1])
    for message in answer["warnings"]:
        warn(message)
    if "error" in answer:
        raise InputError(answer["error"])
    return answer["figures"]


def _median(values: list[Any]) -> Any:
    return values[0] if len(set(values)) == 1 else statistics.median(values)


def _on_disk(model: Any, spare: Path) -> str:
    if not isinstance(model, onnx.ModelProto):
        return str(open_bundle(model, rewritten=True).path)
    spare.write_bytes(model.SerializeToString())
    return str(spare)

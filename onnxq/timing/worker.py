"""One turn of `onnxq bench`: a job as JSON on stdin, and its figures as JSON on stdout."""

import itertools
import json
import re
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from onnxq.data.arrays import array_samples, random_samples
from onnxq.errors import InputError, OnnxqWarning, require
from onnxq.graph import load
from onnxq.running import runtime
from onnxq.running.decoder import Decoder
from onnxq.running.interface import IDS, Interface, Sample

_SECONDS = 0.5  # spent repeating each measurement, after one run to warm up
_LEAST_REPEATS = 2
_SPEEDS = ("prefill_tokens_per_second", "decode_tokens_per_second", "latency_ms")


def main() -> None:
    job = json.load(sys.stdin)
    answer: dict[str, Any]
    with warnings.catch_warnings(record=True, action="always", category=OnnxqWarning) as caught:
        try:
            answer = {"figures": _figures(job)}
        except InputError as error:
            answer = {"error": str(error)}
        except KeyboardInterrupt:  # the parent has it too, and reports it
            return
    print(json.dumps(answer | {"warnings": [str(warning.message) for warning in caught]}))


def _private_bytes(since: int | None = 0) -> int | None:
    """Memory that only this process holds. Mapped weights are shared, and can be evicted."""
    status = Path("/proc/self/status")
    found = re.search(r"RssAnon:\s*(\d+) kB", status.read_text()) if status.exists() else None
    return int(found[1]) * 1024 - (since or 0) if found else None


def _typical_seconds(timed: Callable[[], float]) -> float:
    """The median of what `timed` returns, over a short while."""
    timed()
    seconds: list[float] = []
    end = time.perf_counter() + _SECONDS
    while len(seconds) < _LEAST_REPEATS or time.perf_counter() < end:
        seconds.append(timed())
    return statistics.median(seconds)


def seconds_of(work: Callable[..., object], *arguments: Any) -> float:
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def _figures(job: dict[str, Any]) -> dict[str, Any]:
    # These come first, so that they count as neither load time nor memory.
    require("onnxruntime", "cpu")
    interface = Interface(load(job["model"]).proto.graph)
    before, start = _private_bytes(), time.perf_counter()
    session = runtime.session(job["model"], job["provider"], threads=job["threads"])
    figures = {"load_seconds": time.perf_counter() - start, "private_bytes": _private_bytes(before)}
    speeds = dict.fromkeys(_SPEEDS) | _speeds(session, interface, job)
    return figures | {"running_private_bytes": _private_bytes(before)} | speeds


def _speeds(session: Any, interface: Interface, job: dict[str, Any]) -> dict[str, float]:
    if job["inputs"]:
        sample = array_samples(job["inputs"], interface)[0]
    else:
        sample = next(random_samples(interface, 1, job["prompt_tokens"], seed=0))
    feeds = interface.feeds(sample)
    try:
        if not job["inputs"] and interface.is_causal(partial(_run, session, interface)):
            return _token_speeds(Decoder(session, interface), sample[IDS], job["new_tokens"])
        return {"latency_ms": 1000 * _typical_seconds(lambda: seconds_of(session.run, None, feeds))}
    except Exception as error:  # ONNX Runtime's errors share no narrower base
        hint = "" if job["inputs"] else " Try --inputs, or fewer --prompt-tokens."
        cause = runtime.error_text(error).rstrip(".")
        raise InputError(f"{job['model']} did not run: {cause}.{hint}") from error


def _run(session: Any, interface: Interface, sample: Sample) -> dict[str, np.ndarray]:
    results = session.run(interface.results, interface.feeds(sample))
    return dict(zip(interface.results, results, strict=True))


def _token_speeds(decoder: Decoder, prompt: np.ndarray, new_tokens: int) -> dict[str, float]:
    # Without a cache every step rereads the text, and costs much the same.
    steps = new_tokens if decoder.inputs.cache else 1
    context = prompt[:, :-1] if decoder.inputs.fixed_length else prompt  # leave room for the step

    def prefill() -> float:
        decoder.reset()
        return seconds_of(decoder.step, prompt)

    def decode() -> float:
        decoder.reset()
        if context.size:
            decoder.step(context)
        columns = itertools.islice(itertools.cycle(prompt.T), steps)
        return statistics.median(seconds_of(decoder.step, column[:, None]) for column in columns)

    return {
        "prefill_tokens_per_second": prompt.size / _typical_seconds(prefill),
        "decode_tokens_per_second": len(prompt) / _typical_seconds(decode),
    }

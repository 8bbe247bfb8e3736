"""One turn of `onnxq bench`: a job as JSON on stdin, and its figures as JSON on stdout."""

import itertools
import json
import re
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from onnxq.data.arrays import array_samples, random_samples
from onnxq.decoding import Loop, loop_on, open_loop
from onnxq.errors import InputError, OnnxqWarning, require
from onnxq.model.bundle import open_bundle
from onnxq.model.interface import IDS, MASK, Interface, Sample
from onnxq.running import runtime

_SECONDS = 0.5  # spent repeating each measurement, after one run to warm up
_LEAST_REPEATS = 2
_SPEEDS = ("prefill_tokens_per_second", "decode_tokens_per_second", "latency_ms")


def main() -> None:
    job = json.load(sys.stdin)
    answer: dict[str, Any]
    with warnings.catch_warnings(record=True, action="always", category=OnnxqWarning) as caught:
        try:
            answer = {"figures": _figures(job)}
        except (InputError, MemoryError) as error:
            answer = {"error": str(error) or "out of memory"}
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
    bundle = open_bundle(job["model"], rewritten=True)
    interface = Interface(bundle.entry.proto.graph)
    if job["inputs"]:
        sample = array_samples(job["inputs"], interface)[0]
    else:
        sample = next(random_samples(interface, 1, job["prompt_tokens"], seed=0))

    before, start = _private_bytes(), time.perf_counter()
    measure: Callable[[], dict[str, float]]
    if not bundle.is_single or (interface.decodes_with_state and not job["inputs"]):
        loop = open_loop(bundle, job["provider"], threads=job["threads"], cache=job["cache"])
        if loop.source_port:
            source = sample[interface.sample_key(loop.source_port.name)]
            measure = partial(_answer_speeds, loop, source, sample.get(MASK), job["new_tokens"])
        else:
            measure = partial(_token_speeds, loop, sample[IDS], job["new_tokens"])
    else:
        session = runtime.session(job["model"], job["provider"], threads=job["threads"])
        measure = partial(_session_speeds, session, interface, sample, job)
    figures = {"load_seconds": time.perf_counter() - start, "private_bytes": _private_bytes(before)}
    try:
        speeds = dict.fromkeys(_SPEEDS) | measure()
    except InputError as error:
        hint = "" if job["inputs"] else " Try --inputs, or fewer --prompt-tokens."
        raise InputError(f"{job['model']} did not run: {str(error).rstrip('.')}.{hint}") from error
    return figures | {"running_private_bytes": _private_bytes(before)} | speeds


def _session_speeds(
    session: Any, interface: Interface, sample: Sample, job: dict[str, Any]
) -> dict[str, float]:
    def results(sample: Sample) -> dict[str, np.ndarray]:
        values = session.run(interface.results, interface.feeds(sample))
        return dict(zip(interface.results, values, strict=True))

    with runtime.ort_errors("it fails on this input"):
        if not job["inputs"] and interface.is_causal(results):
            return _token_speeds(loop_on(session), sample[IDS], job["new_tokens"])
        feeds = interface.feeds(sample)
        return {"latency_ms": 1000 * _typical_seconds(lambda: seconds_of(session.run, None, feeds))}


def _token_speeds(loop: Loop, rows: np.ndarray, new_tokens: int) -> dict[str, float]:
    """Both include picking the next token, as `generate` does. A fixed batch repeats one row."""
    prompt = rows[0].tolist()
    # Without a cache every step rereads the text, and costs much the same.
    steps = new_tokens if loop.has_state else 1
    context = prompt[:-1] if loop.inputs.fixed_length else prompt  # leave room for the step

    def prefill() -> None:
        loop.rewind()
        loop.begin(prompt, room=steps)
        loop.greedy()

    def decode() -> float:
        if context:
            loop.begin(context, room=steps)
        else:
            loop.rewind()
        return _step_seconds(loop, itertools.islice(itertools.cycle(prompt), steps))

    return {
        "prefill_tokens_per_second": rows.size / _typical_seconds(partial(seconds_of, prefill)),
        "decode_tokens_per_second": len(rows) / _typical_seconds(decode),
    }


def _answer_speeds(
    loop: Loop, inputs: np.ndarray, mask: np.ndarray | None, new_tokens: int
) -> dict[str, float]:
    """An encoder-decoder's latency is the time from its input to its first token."""

    encode = partial(loop.encode, inputs[:1], None if mask is None else mask[:1])
    encoded = encode()

    def start() -> None:
        loop.begin([0], room=new_tokens, source=encode())
        loop.greedy()

    def decode() -> float:
        loop.begin([0], room=new_tokens, source=encoded)
        return _step_seconds(loop, [0] * new_tokens)

    return {
        "latency_ms": 1000 * _typical_seconds(partial(seconds_of, start)),
        "decode_tokens_per_second": 1 / _typical_seconds(decode),
    }


def _step_seconds(loop: Loop, tokens: Iterable[int]) -> float:
    def step(token: int) -> None:
        loop.append([token])
        loop.greedy()

    return statistics.median(seconds_of(step, token) for token in tokens)

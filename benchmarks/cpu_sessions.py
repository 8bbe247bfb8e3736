"""What the CPU kernel benchmarks share: small graphs, run in turns through ONNX Runtime."""

import os
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import onnx
import onnxruntime
from onnx import helper

import onnxq

# Threads that sleep between turns are often woken on one core, unless each is pinned to its own.
CORES = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []


def pin_thread(index: int) -> None:
    """Keep the calling thread on the core of that position, where the system allows it."""
    if CORES:
        os.sched_setaffinity(0, {CORES[index % len(CORES)]})


def read_shares(shares: list[np.ndarray], pool: ThreadPoolExecutor) -> None:
    """Read each share on a thread of its own, the first on this one."""

    def read(i: int) -> None:
        pin_thread(i)
        shares[i].max()

    others = pool.map(read, range(1, len(shares)))
    read(0)
    list(others)


def open_session(
    nodes: Sequence[onnx.NodeProto],
    initializers: Sequence[onnx.TensorProto],
    outputs: Sequence[str],
    dtype: np.dtype,
    threads: int,
    path: str,
) -> onnxruntime.InferenceSession:
    """A session for nodes that read `x`. The model is saved at `path`, beside its external data."""
    element = helper.np_dtype_to_tensor_dtype(dtype)
    x, *results = (helper.make_tensor_value_info(name, element, None) for name in ("x", *outputs))
    graph = helper.make_graph(nodes, "benchmark", [x], results, initializers)
    return session_of(graph, threads, path)


def session_of(graph: onnx.GraphProto, threads: int, path: str) -> onnxruntime.InferenceSession:
    domains = {"": 21, "com.microsoft": 1, "ai.onnxq": 1}
    opsets = [helper.make_opsetid(*domain) for domain in domains.items()]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    onnx.save(model, path)
    return pinned_session(path, threads)


def pinned_options(threads: int) -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    # Otherwise one session's idle threads spin on the cores while the other is timed.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if CORES and threads > 1:
        workers = ";".join(str(CORES[i % len(CORES)] + 1) for i in range(1, threads))
        options.add_session_config_entry("session.intra_op_thread_affinities", workers)
    return options


def pinned_session(path: str, threads: int) -> onnxruntime.InferenceSession:
    return onnxq.session(path, threads=threads, options=pinned_options(threads))


def bound_run(
    session: onnxruntime.InferenceSession, x: np.ndarray, results: Sequence[np.ndarray]
) -> Callable[[], object]:
    """A run that copies and allocates no tensor. Outputs are written to `results`, in rotation."""
    binding = session.io_binding()
    binding.bind_cpu_input("x", x)
    for i, output in enumerate(session.get_outputs()):
        result = onnxruntime.OrtValue.ortvalue_from_numpy(results[i % len(results)])
        binding.bind_ortvalue_output(output.name, result)
    return partial(session.run_with_iobinding, binding)


def time_in_turns(runs: Sequence[Callable[[], object]], seconds: float) -> list[list[float]]:
    """Each run's time in each round, after one round to warm up."""
    times: list[list[float]] = [[] for _ in runs]
    pin_thread(0)
    deadline = time.perf_counter() + seconds
    while len(times[0]) < 4 or time.perf_counter() < deadline:
        for run, its_times in zip(runs, times, strict=True):
            start = time.perf_counter()
            run()
            its_times.append(time.perf_counter() - start)
    return [its_times[1:] for its_times in times]


def median_ratio(numerators: Sequence[float], denominators: Sequence[float]) -> float:
    """Pairing by round cancels the drift of a shared machine."""
    return statistics.median(a / b for a, b in zip(numerators, denominators, strict=True))

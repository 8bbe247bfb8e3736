"""`onnxq doctor`: what is installed, and whether each kernel is right on this hardware."""

import platform
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from functools import partial
from typing import Any

from onnxq import __version__
from onnxq.diagnosis.case import Case
from onnxq.diagnosis.cases import all_cases, session_cases
from onnxq.diagnosis.harness import Host, check_case
from onnxq.errors import CheckFailed, InputError, require
from onnxq.running import cuda_trial, cuda_verdict, runtime
from onnxq.running.binding import Library
from onnxq.running.cuda_trial import Result
from onnxq.running.driver import Gpu

_PACKAGES = ("numpy", "onnx", "onnxruntime", "onnxruntime-gpu", "torch", "transformers")


def doctor() -> dict[str, Any]:
    """Describe the installation, and check each kernel on the CPU and on any GPU. Needs no torch.

    `ok` is false if a check failed or there are `problems`. `notes` say what was not checked.
    """
    report: dict[str, Any] = {
        "ok": False,
        "versions": _versions(),
        "library": None,
        "instruction_set": None,
        "cuda_architectures": [],
        "providers": [],
        "gpu": None,
        "cuda_verdict": None,
        "checks": [],
        "problems": [],
        "notes": [],
    }
    try:
        report["library"] = runtime.library_path()
        library = Library(report["library"])
        report["cuda_architectures"] = library.cuda_architectures()
        report["instruction_set"] = library.instruction_set()
    except (InputError, CheckFailed) as error:
        report["problems"].append(str(error))
        return report
    gpu = _find_gpu()
    report["gpu"] = gpu and gpu.describe()
    devices = _session_devices(report)
    on_cpu = partial(check_case, library, memory=Host(), threads=2)
    report["checks"] += _tally("cpu", "kernel", _run_each(all_cases(), on_cpu))
    if "cpu" in devices:
        from onnxq.diagnosis.nodes import check_in_session  # it needs onnx

        in_session = partial(check_in_session, device="cpu")
        report["checks"] += _tally("cpu", "session", _run_each(session_cases(), in_session))
    if gpu and report["cuda_architectures"]:
        _check_gpu(report, gpu, sessions="cuda" in devices)
    report["ok"] = not report["problems"] and not any(row["failures"] for row in report["checks"])
    return report


def _versions() -> dict[str, str]:
    ours = {"onnxq": __version__, "python": platform.python_version()}
    return ours | runtime.installed_versions(*_PACKAGES)


def _find_gpu() -> Gpu | None:
    try:
        return Gpu()
    except InputError:
        return None


def _session_devices(report: dict[str, Any]) -> list[str]:
    try:
        onnxruntime = require("onnxruntime", "gpu" if report["gpu"] else "cpu")
    except InputError as error:
        report["notes"].append(f"sessions were not checked: {error}")
        return []
    report["providers"] = onnxruntime.get_available_providers()
    obstacles = runtime.cuda_obstacles()
    if obstacles and (report["gpu"] or "onnxruntime-gpu" in report["versions"]):
        report["notes"].append(f"CUDA cannot be used: {'; '.join(obstacles)}")
    return ["cpu"] if obstacles else ["cpu", "cuda"]


def _check_gpu(report: dict[str, Any], gpu: Gpu, sessions: bool) -> None:
    trials = {
        kernels: cuda_trial.run_trial(
            report["library"], 0, kernels, thorough=True, sessions=sessions
        )
        for kernels in cuda_trial.kernel_sets(gpu)
    }
    for kernels, results in trials.items():
        report["checks"] += _tally("cuda", kernels, results)
    if not sessions:  # a verdict covers the decoding loop too
        return
    try:
        verdict = cuda_verdict.keep_verdict(report["library"], 0, trials)
    except InputError as error:
        report["problems"].append(str(error))
        return
    report["cuda_verdict"] = asdict(verdict)
    if not verdict.kernels:
        report["notes"].append("no set of CUDA kernels passed, so CUDA will be refused")
    elif verdict.failures:
        report["notes"].append(f"CUDA stays usable: from Python, {verdict.cost()}")


def _run_each(cases: Iterable[Case], check: Callable[[Case], None]) -> Iterator[Result]:
    for case in cases:
        try:
            check(case)
        except CheckFailed as error:
            yield Result(case.op, case.name, str(error))
        else:
            yield Result(case.op, case.name)


def _tally(device: str, route: str, results: Iterable[Result]) -> list[dict[str, Any]]:
    rows: dict[str, dict[str, Any]] = defaultdict(lambda: {"cases": 0, "failures": []})
    for result in results:
        rows[result.subject]["cases"] += 1
        if result.failure:
            rows[result.subject]["failures"].append(result.failure)
    return [{"device": device, "route": route, "op": op, **rows[op]} for op in sorted(rows)]

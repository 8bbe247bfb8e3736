"""`onnxq doctor`: what is installed, and whether each kernel is right on this hardware."""

import os
import platform
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any
from unittest import mock

from onnxq import __version__
from onnxq.diagnosis.case import Case
from onnxq.diagnosis.cases import all_cases
from onnxq.diagnosis.checking import verify
from onnxq.diagnosis.harness import Host, Memory, check_case
from onnxq.errors import CheckFailed, InputError, require
from onnxq.running import runtime
from onnxq.running.binding import Library
from onnxq.running.driver import Gpu

_PACKAGES = ("numpy", "onnx", "onnxruntime", "onnxruntime-gpu", "torch", "transformers")
# Each route's name, and its value of ONNXQ_CUDA_KERNELS.
_KERNEL_SETS = {"cpu": {"kernel": ""}, "cuda": {"kernel": "", "basic kernel": "basic"}}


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
    for memory in _devices(report):
        check = partial(check_case, library, memory=memory, threads=2)
        for route, kernel_set in _KERNEL_SETS[memory.device].items():
            with mock.patch.dict(os.environ, ONNXQ_CUDA_KERNELS=kernel_set):
                report["checks"] += _tally(memory.device, route, all_cases(), check)
    for device in _session_devices(report):
        # The kernels were checked above. This is about the way to them, so one of each will do.
        cases = {(case.op, case.dtype): case for case in reversed(all_cases())}.values()
        report["checks"] += _tally(device, "session", cases, partial(_check_session, device=device))
    report["ok"] = not report["problems"] and not any(row["failures"] for row in report["checks"])
    return report


def _versions() -> dict[str, str]:
    ours = {"onnxq": __version__, "python": platform.python_version()}
    return ours | runtime.installed_versions(*_PACKAGES)


def _devices(report: dict[str, Any]) -> list[Memory]:
    try:
        gpu = Gpu()
    except InputError:
        return [Host()]
    report["gpu"] = gpu.describe()
    return [Host(), gpu] if report["cuda_architectures"] else [Host()]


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


def _check_session(case: Case, device: str) -> None:
    from onnxq.diagnosis.nodes import case_model

    model, feeds = case_model(case)
    try:
        outputs = runtime.session(model, device, threads=2).run(None, feeds)
    except Exception as error:  # whatever stops a session is a finding here
        raise CheckFailed(f"{case.name}: {runtime.error_text(error)}") from error
    verify(case, outputs, device=device)


def _tally(
    device: str, route: str, cases: Iterable[Case], check: Callable[[Case], None]
) -> list[dict[str, Any]]:
    rows: dict[str, dict[str, Any]] = defaultdict(lambda: {"cases": 0, "failures": []})
    for case in cases:
        rows[case.op]["cases"] += 1
        try:
            check(case)
        except CheckFailed as error:
            rows[case.op]["failures"].append(str(error))
    return [{"device": device, "route": route, "op": op, **rows[op]} for op in sorted(rows)]

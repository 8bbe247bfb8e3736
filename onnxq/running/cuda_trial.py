"""Check one set of CUDA kernels in a child process, so that a hang or a crash is a finding."""

import json
import os
import subprocess
import sys
from dataclasses import asdict, dataclass

from onnxq.running.driver import Gpu

# The library's kernel sets, fastest first, each with the oldest compute capability that it helps.
KERNEL_SETS = {"all": 9.0, "basic": 8.0, "general": 0.0}
# Two subjects of checks. A failure at the start says nothing about the kernels.
START, CAPTURE = "start", "graph capture"
OUT_OF_MEMORY = "out of memory"  # as the CUDA runtime words it
# For one check. The driver may first have to compile PTX, on a card newer than the library.
SECONDS_ALLOWED = 120.0

_WORKER = "import sys; sys.path[:] = {path!r}; from onnxq.diagnosis.cuda_worker import main; main()"


@dataclass(frozen=True)
class Trial:
    thorough: bool  # else a short form, which stops at its first failure
    sessions: bool  # whether to check through ONNX Runtime too
    seconds: float


@dataclass
class Result:
    subject: str
    name: str
    failure: str | None = None


def kernel_sets(gpu: Gpu) -> list[str]:
    """Those that differ on this card, fastest first."""
    capability = float(gpu.describe()["capability"])
    return [name for name, oldest in KERNEL_SETS.items() if capability >= oldest]


def run_trial(
    library: str, device: int, kernels: str, *, thorough: bool, sessions: bool = True
) -> list[Result]:
    """Each check that was begun. A hang or a crash is the failure of the last."""
    if getattr(sys, "frozen", False) or not sys.executable:
        return [Result(START, "finding Python", "this program has no Python to start the check in")]
    trial = Trial(thorough, sessions, SECONDS_ALLOWED)
    settings = {"ONNXQ_LIBRARY": library, "ONNXQ_CUDA_KERNELS": kernels, "ONNXQ_CUDA_CHECK": "off"}
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")  # the child sees that card alone
    settings["CUDA_VISIBLE_DEVICES"] = visible.split(",")[device] if visible else str(device)
    child = subprocess.run(
        [sys.executable, "-c", _WORKER.format(path=sys.path)],
        input=json.dumps(asdict(trial)),
        env=os.environ | settings,
        capture_output=True,
        text=True,
        errors="replace",
    )
    results: list[Result] = []
    for line in child.stdout.splitlines():  # Python's start-up hooks may print lines too
        if line.startswith('{"subject": '):
            results.append(Result(**json.loads(line)))
        elif line.startswith('{"failure": '):
            results[-1].failure = json.loads(line)["failure"]
    if child.returncode or not results:
        results = results or [Result(START, "the checking process")]
        results[-1].failure = f"{results[-1].name}: {_why_it_ended(child, trial)}"
    return results


def _why_it_ended(child: subprocess.CompletedProcess[str], trial: Trial) -> str:
    if "Timeout (" in child.stderr:  # faulthandler's words
        return f"it hung, and was stopped after {trial.seconds:g} s"
    last_words = child.stderr.strip().rpartition("\n")[2]
    return f"the process ended with status {child.returncode}. {last_words}".strip()

"""Which CUDA kernels may run on a card: those that have passed a check on it.

The first use runs a short trial of each kernel set, fastest first, until one passes. That verdict
is kept on disk for the card, the driver, the library and ONNX Runtime.
"""

import hashlib
import json
import os
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from onnxq import __version__
from onnxq.errors import CheckFailed, InputError, check_choice, require, warn
from onnxq.files import write_file
from onnxq.running import cuda_trial
from onnxq.running.binding import Library
from onnxq.running.cuda_trial import CAPTURE, KERNEL_SETS, OUT_OF_MEMORY, START, Result
from onnxq.running.driver import Gpu

_COSTS = {
    "basic": "only the basic kernels run, which are slower, above all on long prompts",
    "general": "only the general kernels run, whose MatMuls use no tensor cores and are far slower",
}
_COST_OF_NO_CAPTURE = "steps are not captured as CUDA graphs, so each token takes longer"
_REPORT = "Please report this to onnxq's maintainers, with the output of `onnxq doctor --json`"
_WAY_OUT = "`onnxq doctor` checks again, and ONNXQ_CUDA_CHECK=off runs unchecked"


@dataclass(frozen=True)
class Verdict:
    kernels: str | None  # None if no set passed
    capture: bool
    failures: list[str]  # the first of each trial that had any

    def cost(self) -> str:
        """What was turned off, if some set passed and something else failed."""
        kernels_failed = len(self.failures) > (0 if self.capture else 1)
        costs = [_COSTS[self.kernels]] if self.kernels and kernels_failed else []
        return ", and ".join(costs if self.capture else [*costs, _COST_OF_NO_CAPTURE])


_lock = threading.Lock()
_in_force: dict[tuple[str, int], Verdict] = {}  # by library and device


def enforce(library: str, device: int) -> None:
    """Hold the library to the card's verdict, which is first reached if need be."""
    check = os.environ.get("ONNXQ_CUDA_CHECK") or "on"
    check_choice("ONNXQ_CUDA_CHECK", check, ("on", "off"))
    if check == "off":
        return
    with _lock:
        is_news = (library, device) not in _in_force
        verdict = _kept_or_new(library, device) if is_news else _in_force[library, device]
        if not verdict.kernels:
            raise CheckFailed(
                f"no set of CUDA kernels passed its check on GPU {device} "
                f"({verdict.failures[-1]}). {_REPORT}. {_WAY_OUT}."
            )
        Library(library).trust_cuda_kernels(device, verdict.kernels)
        _in_force[library, device] = verdict
    if is_news and verdict.failures:
        warn(
            f"a check failed on GPU {device} ({verdict.failures[0]}). "
            f"To keep results right, {verdict.cost()}. {_REPORT}."
        )


def may_capture(device: int) -> bool:
    """Whether a step may be a CUDA graph. It is known once a session on that card is open."""
    return all(verdict.capture for (_, card), verdict in _in_force.copy().items() if card == device)


def keep_verdict(library: str, device: int, trials: Mapping[str, list[Result]]) -> Verdict:
    """Let thorough trials of every kernel set replace the verdict, for later processes."""
    gpu = Gpu(device)
    verdict = _judge(gpu, trials.__getitem__)
    _keep(verdict, _verdict_file(library, gpu))
    return verdict


def _kept_or_new(library: str, device: int) -> Verdict:
    gpu = Gpu(device)
    file = _verdict_file(library, gpu)
    with suppress(OSError, ValueError, TypeError):  # a file that is absent or damaged is made anew
        return Verdict(**json.loads(file.read_bytes()))
    verdict = _judge(gpu, lambda name: cuda_trial.run_trial(library, device, name, thorough=False))
    _keep(verdict, file)
    return verdict


def _judge(gpu: Gpu, results_of: Callable[[str], list[Result]]) -> Verdict:
    """Raises if a trial failed for a cause that lies outside the kernels, and may pass."""
    failures: list[str] = []
    for kernels in _allowed_sets(gpu):
        failed = [result for result in results_of(kernels) if result.failure]
        if not failed:
            return Verdict(kernels, True, failures)
        failure = str(failed[0].failure)
        if failed[0].subject == START or OUT_OF_MEMORY in failure:
            raise InputError(f"the CUDA kernels could not be checked ({failure}). {_WAY_OUT}.")
        failures.append(failure)
        if failed[0].subject == CAPTURE:
            return Verdict(kernels, False, failures)
    return Verdict(None, False, failures)


def _allowed_sets(gpu: Gpu) -> list[str]:
    asked = os.environ.get("ONNXQ_CUDA_KERNELS") or "all"
    check_choice("ONNXQ_CUDA_KERNELS", asked, KERNEL_SETS)
    sets = cuda_trial.kernel_sets(gpu)
    return sets[sets.index(asked) :] if asked in sets else sets


def _verdict_file(library: str, gpu: Gpu) -> Path:
    with open(library, "rb") as file:
        library_hash = hashlib.file_digest(file, "sha256").hexdigest()
    versions = (__version__, require("onnxruntime", "gpu").__version__, gpu.driver_build())
    facts = (gpu.describe(), gpu.multiprocessors, library_hash, versions, _allowed_sets(gpu))
    name = hashlib.sha256(repr(facts).encode()).hexdigest()[:32]
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(cache, "onnxq", "cuda", f"{name}.json")


def _keep(verdict: Verdict, file: Path) -> None:
    try:
        write_file(file, json.dumps(asdict(verdict)).encode())
    except (OSError, InputError) as error:
        warn(
            f"the check of the GPU could not be saved ({error}), so it may run again. "
            "XDG_CACHE_HOME chooses the folder."
        )

"""Check and time the CUDA kernels on a real GPU: `make gpu-check`.

It builds the library for this card. Its first two steps then say whether the kernels are right and
how fast a step is. It needs nvcc, CMake, numpy, filelock and a CUDA torch, and no network.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path

from onnxq.errors import InputError
from onnxq.quant.packing import KERNEL_BITS
from onnxq.running.cuda_trial import kernel_sets
from onnxq.running.driver import Gpu
from tests.cuda import builds, pretend
from tests.cuda.run_trial import why_no_sessions

# In order of worth, as a loan may end at any time. The steps of a stage run side by side, so each
# benchmark has a stage to itself.
STAGES = (
    ("quick",),
    ("speed",),
    ("model", "cases", "sessions"),
    ("products",),
    ("step",),
    ("commands",),
    ("sanitizer",),
    ("widths",),
    ("experts",),
)
# Each tool runs one case in this many. racecheck is the slowest by far.
SANITIZERS = {"memcheck": 7, "synccheck": 11, "initcheck": 13, "racecheck": 37}
SECONDS_ALLOWED = 240  # a command that takes longer has most likely hung the card
REHEARSAL = {"ONNXQ_EMULATED_CARD": "small-h100", "FAKE_CAPABILITY": "90", "PRETEND_EVERY": "150"}


class Skipped(Exception):
    """A step cannot run here."""


@dataclass
class Command:
    arguments: list
    has_figures: bool = False

    def run(self):
        with tempfile.TemporaryDirectory() as folder:
            figures = Path(folder, "figures.json")
            arguments = [*self.arguments, *["--json", figures] * self.has_figures]
            start = time.monotonic()
            done = subprocess.run(
                ["timeout", str(SECONDS_ALLOWED), *map(str, arguments)],
                cwd=builds.ROOT,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            return {
                "verdict": "FAILED" if done.returncode else "passed",
                "seconds": round(time.monotonic() - start),
                "output": done.stdout[-20000:],
                "figures": json.loads(figures.read_text()) if figures.exists() else None,
            }


def build_for(card):
    for tool in ("nvcc", "cmake"):
        if not shutil.which(tool):
            raise RuntimeError(f"needs {tool} on the PATH")
    capability = card["capability"].replace(".", "")
    architecture = os.environ.get("CUDAARCHS") or f"{capability}{'a' * (capability == '90')}-real"
    print(f"{card['name']}: building for {architecture}", flush=True)
    options = ("-DONNXQ_CUDA=ON", f"-DCMAKE_CUDA_ARCHITECTURES={architecture}")
    return builds.build("gpu-check", "onnxq", *options) / "libonnxq.so"


def compute_sanitizer():
    beside_nvcc = Path(shutil.which("nvcc") or ".").resolve().with_name("compute-sanitizer")
    if found := shutil.which("compute-sanitizer") or shutil.which(beside_nvcc):
        return found
    raise Skipped("compute-sanitizer was not found")


def require_cuda_sessions(*packages):
    if reason := why_no_sessions(*packages):
        raise Skipped(reason)


def commands(step, library, options):
    """The step's commands, by title."""
    python, emulate = sys.executable, options.emulate
    cases = [python, "-m", "tests.cuda.run_cases", library]
    trial, sets = [python, "-m", "tests.cuda.run_trial"], kernel_sets(Gpu())
    if step == "quick":
        return {step: Command([*trial, sets[0]])}
    if step == "model":
        require_cuda_sessions()
        model = options.model or ("tiny" if emulate else "1B")
        return {step: Command([python, "-m", "tests.cuda.run_model", model], has_figures=True)}
    if step == "cases":
        by_torch = Command([*cases, f"--every={300 if emulate else 7}", "--torch"])
        thorough = {f"{name} kernels": Command([*trial, name, "--thorough"]) for name in sets}
        return thorough | {"cases against torch": by_torch}
    if step == "sanitizer":
        if emulate:
            raise Skipped("compute-sanitizer needs a GPU")
        sanitizer = [compute_sanitizer(), "--error-exitcode=1"]
        return {
            tool: Command([*sanitizer, f"--tool={tool}", *cases, f"--every={every}", "--from=1"])
            for tool, every in SANITIZERS.items()
        }
    if step == "sessions":
        require_cuda_sessions("pytest", "transformers")
        files = ["tests/diagnosis/test_cuda_session.py", "tests/decoding/test_loop_cuda.py"]
        chosen = ["-k", "test_cuda_session or on_a_card", *["--collect-only"] * emulate]
        return {step: Command([python, "-m", "pytest", "-q", *files, *chosen])}
    if step == "products":
        sizes = ["--shapes", "256x64", "--rows", "1", "20"] * emulate
        script = ["benchmarks/cuda_matmul.py", library, "--sweep", "--rivals", "cuBLAS", *sizes]
    elif step == "widths":
        rows = ["1", "20"] if emulate else ["1", "8", "32", "256", "2048"]
        sizes = ["--shapes", "256x32" if emulate else "4096x12288", "--rows", *rows]
        script = ["benchmarks/cuda_matmul.py", library, "--rivals", "cuBLAS", *sizes]
        script += ["--bits", *KERNEL_BITS]
    elif step == "experts":
        sizes = ["--models", "tiny", "--tokens", "1", "20"] * emulate
        script = ["benchmarks/cuda_experts.py", library, *sizes]
    elif step in ("speed", "step"):
        script = ["benchmarks/cuda_step.py", library]
        script += ["--sweep"] if step == "step" else ["--models", "1B", "--contexts", "128"]
        script += ["--models", "tiny", "--contexts", "3"] * emulate
    else:
        require_cuda_sessions("onnxruntime_genai", "transformers")
        script = ["benchmarks/end_to_end.py", builds.FOLDER / "gpu-models", "--provider", "cuda"]
        if emulate:  # its parser is all that can run
            return {step: Command([python, *script, "--help"])}
    return {step: Command([python, *script], has_figures=True)}


def run_steps(steps, library, options):
    """Runs their commands at the same time, and yields each one's title and result as it ends."""
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        titles = {}
        for step in steps:
            try:
                for title, command in commands(step, library, options).items():
                    titles[pool.submit(command.run)] = title
            except Skipped as reason:
                yield step, {"verdict": f"skipped: {reason}"}
        for ended in as_completed(titles):
            yield titles[ended], ended.result()


def commit():
    describe = ["git", "describe", "--always", "--dirty"]
    if not shutil.which("git"):
        return None
    return subprocess.run(describe, cwd=builds.ROOT, capture_output=True, text=True).stdout.strip()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    steps = [step for stage in STAGES for step in stage]
    parser.add_argument("--steps", nargs="+", choices=steps, default=steps)
    parser.add_argument("--library", type=Path, help="check this one, and build none")
    parser.add_argument("--model", help="for the step of that name: a rewritten causal model")
    parser.add_argument("--json", type=Path, default=builds.FOLDER / "gpu-check.json")
    parser.add_argument("--emulate", action="store_true", help="rehearse under the emulator")
    options = parser.parse_args()
    start = time.monotonic()
    try:
        if options.emulate:
            os.environ.update(REHEARSAL)
            name, library = "emulated: nothing ran on a GPU", builds.emulated_library()
        else:
            card = Gpu().describe()
            name, library = card["name"], options.library or build_for(card)
    except (InputError, RuntimeError) as error:
        print(f"gpu-check: {error} (--emulate rehearses with no GPU)", file=sys.stderr)
        return 2
    library = str(library.resolve())
    paths = filter(None, [str(builds.ROOT), os.environ.get("PYTHONPATH")])
    os.environ["PYTHONPATH"] = os.pathsep.join(paths)  # onnxq need not be installed
    # Every step is to see the kernels as they are, with nothing turned off for it.
    os.environ.update(ONNXQ_LIBRARY=library, ONNXQ_CUDA_CHECK="off")
    os.environ.setdefault("ONNXQ_CUDA_KERNELS", "all")
    pretend.install()

    results, seconds = {}, 0
    report = {"card": name, "commit": commit(), "steps": results}
    options.json.parent.mkdir(parents=True, exist_ok=True)
    for stage in STAGES:
        for title, result in run_steps([s for s in stage if s in options.steps], library, options):
            seconds = round(time.monotonic() - start)
            results[title] = result
            options.json.write_text(json.dumps(report | {"seconds": seconds}, indent=1))
            print(f"\n== {title}, at {seconds} s: {result['verdict']}")
            print(result.get("output", ""), end="", flush=True)
    print(f"\n== summary ({name}; {seconds} s; all of it is in {options.json})")
    for title, result in results.items():
        took = f" in {result['seconds']} s" if "seconds" in result else ""
        print(f"{title:28} {result['verdict']}{took}")
    return int(any(result["verdict"] == "FAILED" for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())

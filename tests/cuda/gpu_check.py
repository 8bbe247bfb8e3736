"""Check and time the CUDA kernels on a real GPU: `make gpu-check`.

It builds the library for this card, runs the checks side by side, and then the benchmarks one at a
time. It needs nvcc, CMake, numpy, filelock and a CUDA torch, and no network.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

from onnxq.quant.packing import KERNEL_BITS
from tests.cuda import builds

CHECKS = ("cases", "sanitizer", "sessions")
BENCHMARKS = ("products", "widths", "experts", "step", "commands")
# Each tool runs one case in this many. racecheck is the slowest by far.
SANITIZERS = {"memcheck": 7, "synccheck": 11, "initcheck": 13, "racecheck": 37}
SHARDS = 4  # of the cases, which take their time on the CPU
SECONDS_ALLOWED = 240  # a command that takes longer has most likely hung the card


class Skipped(Exception):
    """A step cannot run here."""


@dataclass
class Command:
    arguments: list
    environment: dict = field(default_factory=dict)
    has_figures: bool = False

    def run(self):
        with tempfile.TemporaryDirectory() as folder:
            figures = Path(folder, "figures.json")
            arguments = [*self.arguments, *["--json", figures] * self.has_figures]
            start = time.monotonic()
            done = subprocess.run(
                ["timeout", str(SECONDS_ALLOWED), *map(str, arguments)],
                cwd=builds.ROOT,
                env=os.environ | self.environment,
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


def find_card():
    if not find_spec("torch"):
        raise RuntimeError("needs a CUDA build of torch")
    import torch

    if not torch.cuda.is_available():
        raise RuntimeError("torch finds no GPU (--emulate rehearses these steps without one)")
    return torch.cuda.get_device_properties(0)


def build_for(card):
    for tool in ("nvcc", "cmake"):
        if not shutil.which(tool):
            raise RuntimeError(f"needs {tool} on the PATH")
    capability = f"{card.major}{card.minor}"
    architecture = os.environ.get("CUDAARCHS") or f"{capability}{'a' * (capability == '90')}-real"
    print(f"{card.name}: building for {architecture}", flush=True)
    options = ("-DONNXQ_CUDA=ON", f"-DCMAKE_CUDA_ARCHITECTURES={architecture}")
    return builds.build("gpu-check", "onnxq", *options) / "libonnxq.so"


def compute_sanitizer():
    beside_nvcc = Path(shutil.which("nvcc") or ".").resolve().with_name("compute-sanitizer")
    if found := shutil.which("compute-sanitizer") or shutil.which(beside_nvcc):
        return found
    raise Skipped("compute-sanitizer was not found")


def require_cuda_sessions(*packages):
    if missing := [name for name in ("onnx", "onnxruntime", *packages) if not find_spec(name)]:
        raise Skipped(f"needs {', '.join(missing)}")
    from onnxq.running.runtime import cuda_obstacles

    if obstacles := cuda_obstacles():
        raise Skipped(obstacles[0])


def commands(step, library, emulate):
    """The step's commands, by title."""
    python = sys.executable
    cases = [python, "-m", "tests.cuda.run_cases", library]
    if step == "cases":
        shards = 1 if emulate else SHARDS
        every = f"--every={60 if emulate else shards}"
        return {
            f"{kernels or 'default'} kernels, cases {shard + 1}/{shards}": Command(
                [*cases, every, f"--from={shard}", *["--torch"] * (not kernels)],
                {"ONNXQ_CUDA_KERNELS": kernels, "OMP_NUM_THREADS": "1"},
            )
            for kernels in ("", "basic")
            for shard in range(shards)
        }
    if step == "sanitizer":
        if emulate:
            raise Skipped("compute-sanitizer needs a GPU")
        sanitizer = [compute_sanitizer(), "--error-exitcode=1"]
        return {
            tool: Command([*sanitizer, f"--tool={tool}", *cases, f"--every={every}", "--from=1"])
            for tool, every in SANITIZERS.items()
        }
    if step == "sessions":
        require_cuda_sessions("pytest")
        pytest = [python, "-m", "pytest", "-q"]
        return {
            "sessions": Command([*pytest, "tests/diagnosis/test_cuda_session.py"]),
            "loop": Command([*pytest, "tests/running/test_loop_cuda.py", "-k", "card"]),
        }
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
    elif step == "step":
        sizes = ["--models", "tiny", "--contexts", "3"] * emulate
        script = ["benchmarks/cuda_step.py", library, "--sweep", *sizes]
    else:
        require_cuda_sessions("onnxruntime_genai", "transformers")
        script = ["benchmarks/end_to_end.py", builds.FOLDER / "gpu-models", "--provider", "cuda"]
    return {step: Command([python, *script], has_figures=True)}


def run_steps(steps, library, emulate):
    """Runs their commands at the same time, and gives each one's result by its title."""
    results, chosen = {}, {}
    for step in steps:
        try:
            chosen |= commands(step, library, emulate)
        except Skipped as reason:
            results[step] = {"verdict": f"skipped: {reason}"}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for title, result in zip(chosen, pool.map(Command.run, chosen.values()), strict=True):
            print(f"\n== {title}\n{result['output']}", end="", flush=True)
            results[title] = result
    return results


def commit():
    describe = ["git", "describe", "--always", "--dirty"]
    if not shutil.which("git"):
        return None
    return subprocess.run(describe, cwd=builds.ROOT, capture_output=True, text=True).stdout.strip()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    steps = CHECKS + BENCHMARKS
    parser.add_argument("--steps", nargs="+", choices=steps, default=steps)
    parser.add_argument("--library", type=Path, help="check this one, and build none")
    parser.add_argument("--json", type=Path, default=builds.FOLDER / "gpu-check.json")
    parser.add_argument("--emulate", action="store_true", help="rehearse under the emulator")
    options = parser.parse_args()
    start = time.monotonic()
    try:
        if options.emulate:
            os.environ["ONNXQ_EMULATED_CARD"] = "small-h100"
            name, library = "emulated: nothing ran on a GPU", builds.emulated_library()
        else:
            card = find_card()
            name, library = card.name, options.library or build_for(card)
    except RuntimeError as error:
        print(f"gpu-check: {error}", file=sys.stderr)
        return 2
    os.environ["ONNXQ_LIBRARY"] = library = str(library.resolve())
    paths = filter(None, [str(builds.ROOT), os.environ.get("PYTHONPATH")])
    os.environ["PYTHONPATH"] = os.pathsep.join(paths)  # onnxq need not be installed

    results = {}
    options.json.parent.mkdir(parents=True, exist_ok=True)
    for group in (CHECKS, *([step] for step in BENCHMARKS)):
        results |= run_steps([s for s in group if s in options.steps], library, options.emulate)
        seconds = round(time.monotonic() - start)
        report = {"card": name, "commit": commit(), "seconds": seconds, "steps": results}
        options.json.write_text(json.dumps(report, indent=1))  # so an early end loses little
    print(f"\n== summary ({name}; {seconds} s; all of it is in {options.json})")
    for title, result in results.items():
        took = f" in {result['seconds']} s" if "seconds" in result else ""
        print(f"{title:28} {result['verdict']}{took}")
    return int(any(result["verdict"] == "FAILED" for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())

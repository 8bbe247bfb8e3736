"""Check and time the CUDA kernels on a real GPU: `make gpu-check`.

It builds the library for this card, then runs the cases, compute-sanitizer, the ONNX Runtime
session tests and the benchmark. It needs nvcc, CMake, numpy and a CUDA torch, and no network.
"""

import argparse
import os
import shutil
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

from tests.cuda import builds

STEPS = ("cases", "sanitizer", "sessions", "benchmark")
# Of the shared cases, each tool runs one in this many. racecheck is the slowest by far.
SANITIZERS = {"memcheck": 1, "synccheck": 4, "initcheck": 4, "racecheck": 8}


class Skipped(Exception):
    """A step cannot run here."""


def build_for_card():
    """The library, and the card's multiprocessors."""
    if not find_spec("torch"):
        raise RuntimeError("needs a CUDA build of torch")
    import torch

    if not torch.cuda.is_available():
        raise RuntimeError("torch finds no GPU (--emulate rehearses these steps without one)")
    for tool in ("nvcc", "cmake"):
        if not shutil.which(tool):
            raise RuntimeError(f"needs {tool} on the PATH")
    card = torch.cuda.get_device_properties(0)
    capability = f"{card.major}{card.minor}"
    architecture = os.environ.get("CUDAARCHS") or f"{capability}{'a' * (capability == '90')}-real"
    print(f"{card.name}: building for {architecture}", flush=True)
    options = ("-DONNXQ_CUDA=ON", f"-DCMAKE_CUDA_ARCHITECTURES={architecture}")
    return builds.build("gpu-check", "onnxq", *options) / "libonnxq.so", card.multi_processor_count


def compute_sanitizer():
    beside_nvcc = Path(shutil.which("nvcc") or ".").resolve().with_name("compute-sanitizer")
    if found := shutil.which("compute-sanitizer") or shutil.which(beside_nvcc):
        return found
    raise Skipped("compute-sanitizer was not found")


def session_tests():
    if missing := [name for name in ("pytest", "onnx", "onnxruntime") if not find_spec(name)]:
        raise Skipped(f"needs {', '.join(missing)}")
    from onnxq.running.runtime import cuda_obstacles

    if obstacles := cuda_obstacles():
        raise Skipped(obstacles[0])
    return [sys.executable, "-m", "pytest", "-q", "tests/diagnosis/test_cuda_session.py"]


def commands(step, library, multiprocessors, emulate):
    """The step's commands, by title."""
    cases = [sys.executable, "-m", "tests.cuda.run_cases", library]
    if step == "cases":
        share = ["--every=40", "--only=Int4MatMul-float16"] if emulate else []
        return {step: [*cases, "--torch", f"--multiprocessors={multiprocessors}", *share]}
    if step == "sanitizer":
        if emulate:
            raise Skipped("compute-sanitizer needs a GPU")
        # The cases for a card of this size are large, so only memcheck takes them all.
        return {
            tool: [
                *(compute_sanitizer(), f"--tool={tool}", "--error-exitcode=1", *cases),
                *(f"--every={every}", f"--multiprocessors={multiprocessors}"),
                f"--every-large={1 if every == 1 else 7}",
            ]
            for tool, every in SANITIZERS.items()
        }
    if step == "sessions":
        return {step: session_tests()}
    sizes = ["--shapes", "256x64", "--rows", "1", "16", "--blocks", "32"] if emulate else []
    return {step: [sys.executable, "benchmarks/cuda_matmul.py", library, *sizes]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=STEPS)
    parser.add_argument("--emulate", action="store_true", help="rehearse under the emulator")
    options = parser.parse_args()
    try:
        if options.emulate:
            os.environ["ONNXQ_EMULATED_CARD"] = "small-h100"
            library, multiprocessors = builds.emulated_library(), 1
        else:
            library, multiprocessors = build_for_card()
    except RuntimeError as error:
        print(f"gpu-check: {error}", file=sys.stderr)
        return 2
    os.environ["ONNXQ_LIBRARY"] = str(library)
    paths = filter(None, [str(builds.ROOT), os.environ.get("PYTHONPATH")])
    os.environ["PYTHONPATH"] = os.pathsep.join(paths)  # onnxq need not be installed

    results = {}
    for step in options.steps:
        try:
            for title, command in commands(step, library, multiprocessors, options.emulate).items():
                print(f"\n== {title}", flush=True)
                start = time.monotonic()
                status = subprocess.run(command, cwd=builds.ROOT).returncode
                verdict = "FAILED" if status else "passed"
                results[title] = f"{verdict} in {time.monotonic() - start:.0f} s"
        except Skipped as reason:
            results[step] = f"skipped: {reason}"
    print("\n== summary" + " (emulated: nothing ran on a GPU)" * options.emulate)
    for title, result in results.items():
        print(f"{title:10} {result}")
    return int(any(result.startswith("FAILED") for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())

"""Builds of the op library for the CUDA checks. They are incremental, and take a lock."""

import os
import subprocess
from functools import cache
from pathlib import Path

from filelock import FileLock

ROOT = Path(__file__).resolve().parents[2]
KERNELS = ROOT / "custom_ops" / "cuda"
EMULATOR = ROOT / "tests" / "cuda" / "emulator"
FOLDER = Path(os.environ.get("ONNXQ_BUILD", ROOT / "build"))

_EMULATED = (f"-DONNXQ_CUDA_SOURCE_DIR={EMULATOR}", "-DONNXQ_WERROR=ON")


def run(*command, **options):
    """The command's output. A failure shows it."""
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{done.stdout[-4000:]}\n{done.stderr[-4000:]}")
    return done.stdout


def build(name, target, *options):
    """Builds a target in a folder of that name, which is returned."""
    folder = FOLDER / name
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        run("cmake", "-S", ROOT / "custom_ops", "-B", folder, *options)
        cores = len(os.sched_getaffinity(0))
        run("cmake", "--build", folder, "--target", target, "--parallel", cores)
    return folder


@cache
def emulated_library():
    """The whole library, with the CUDA glue and the emulated kernels on the CPU provider."""
    options = (*_EMULATED, "-DCMAKE_CXX_FLAGS_RELEASE=-O1")
    return build("emulated", "onnxq", *options) / "libonnxq.so"


@cache
def sanitized_library():
    """The C entry point and the emulated kernels under AddressSanitizer."""
    options = (*_EMULATED, "-DCMAKE_CXX_FLAGS_RELEASE=-O1", "-DONNXQ_SANITIZE=ON")
    folder = build("emulated-sanitized", "onnxq_without_cpu", *options)
    return folder / "emulated_cuda" / "libonnxq_without_cpu.so"


def fake_driver():
    source, library = ROOT / "tests" / "running" / "fake_driver.c", FOLDER / "libfake_driver.so"
    with FileLock(FOLDER / "fake_driver.lock"):
        if not library.exists() or library.stat().st_mtime < source.stat().st_mtime:
            run("cc", "-shared", "-fPIC", source, "-o", library)
    return library


def sanitizer_environment():
    """Python is not instrumented, so the runtimes go in first."""
    runtimes = [
        run("c++", f"-print-file-name={lib}.so").strip() for lib in ("libasan", "libstdc++")
    ]
    return os.environ | {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0"}

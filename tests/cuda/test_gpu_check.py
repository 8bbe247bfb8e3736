"""`make gpu-check`, as far as it can be rehearsed without a GPU."""

import os
import subprocess
import sys

import pytest
import torch

from tests.cuda import builds

# A machine that only runs gpu-check has none of these.
ABSENT = (
    "onnx",
    "onnx_graphsurgeon",
    "onnxruntime",
    "pytest",
    "scipy",
    "rich",
    "typer",
    "ml_dtypes",
)


def gpu_check(*arguments, **settings):
    command = [sys.executable, "-m", "tests.cuda.gpu_check", *arguments]
    return subprocess.run(
        command, cwd=builds.ROOT, env=os.environ | settings, capture_output=True, text=True
    )


def test_the_rehearsal_needs_only_numpy_and_torch(emulated_path, tmp_path):
    hide = f"import sys; sys.modules.update(dict.fromkeys({ABSENT}))"
    (tmp_path / "sitecustomize.py").write_text(hide)
    done = gpu_check("--emulate", PYTHONPATH=str(tmp_path))
    assert done.returncode == 0, done.stdout + done.stderr
    summary = done.stdout.split("== summary")[1]
    assert "nothing ran on a GPU" in summary
    assert summary.count("passed") == summary.count("skipped") == 2
    assert "MatMulNBits was left out" in done.stdout
    assert done.stdout.count("was left out") == 1


def test_the_benchmark_agrees_with_every_rival(emulated_path):
    script = builds.ROOT / "benchmarks" / "cuda_matmul.py"
    sizes = ("--shapes", "96x32", "--rows", "3", "--blocks", "32")
    output = builds.run(sys.executable, script, emulated_path, *sizes)
    assert "left out" not in output
    assert output.splitlines()[-1].count("×") == 4


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_without_a_gpu_it_says_so():
    done = gpu_check()
    assert done.returncode == 2
    assert "finds no GPU" in done.stderr

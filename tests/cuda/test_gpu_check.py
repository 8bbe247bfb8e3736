"""`make gpu-check`, as far as it can be rehearsed without a GPU."""

import json
import os
import subprocess
import sys

import pytest
import torch

from onnxq.quant.packing import KERNEL_BITS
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


def rehearse(folder, *arguments, **settings):
    done = gpu_check("--emulate", "--json", folder / "out.json", *arguments, **settings)
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads((folder / "out.json").read_text())
    assert "nothing ran on a GPU" in report["card"]
    return report["steps"]


def test_the_steps_that_need_onnxruntime_are_rehearsed(emulated_path, tmp_path):
    steps = rehearse(tmp_path, "--steps", "model", "sessions", "commands")
    assert steps["model"]["verdict"] == steps["sessions"]["verdict"] == "passed"
    assert 0 < max(steps["model"]["figures"]["errors"].values()) < 0.01
    assert "on_a_card" in steps["sessions"]["output"]


def test_a_failure_is_written_down_and_the_rest_still_runs(emulated_path, tmp_path):
    arguments = ("--emulate", "--json", tmp_path / "out.json", "--steps", "quick", "sanitizer")
    assert gpu_check(*arguments, ONNXQ_EMULATED_ORDER="none").returncode == 1
    steps = json.loads((tmp_path / "out.json").read_text())["steps"]
    assert list(steps) == ["quick", "sanitizer"]
    assert steps["quick"]["verdict"] == "FAILED" and "thread order" in steps["quick"]["output"]


def test_the_rehearsal_needs_no_onnx_package_and_writes_one_report(emulated_path, tmp_path):
    hide = f"import sys; sys.modules.update(dict.fromkeys({ABSENT}))"
    (tmp_path / "sitecustomize.py").write_text(hide)
    steps = rehearse(tmp_path, PYTHONPATH=str(tmp_path))
    assert list(steps)[:2] == ["quick", "speed"]
    assert "CrossAttention" in steps["quick"]["output"]
    skipped = [title for title, step in steps.items() if step["verdict"].startswith("skipped")]
    assert skipped == ["model", "sessions", "commands", "sanitizer"]
    assert steps.keys() >= {"all kernels", "basic kernels", "general kernels"}
    assert all(len(row["plans"]) > 1 for row in steps["products"]["figures"]["microseconds"])
    widths = {row["bits"] for row in steps["widths"]["figures"]["microseconds"]}
    assert widths == set(KERNEL_BITS)
    assert [row["error"] < 0.002 for row in steps["experts"]["figures"]["layers"]] == [True] * 2
    [step] = steps["step"]["figures"]["steps"]
    assert set(step["sweep"]) == {"qkv", "out", "gate_up", "down", "head"}
    assert step["step_error"] < 0.005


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
    assert "NVIDIA driver" in done.stderr

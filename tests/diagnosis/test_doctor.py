import json
import os
import subprocess
import sys

import pytest

import onnxq
from onnxq.cli import main
from onnxq.diagnosis import doctor as diagnosis
from onnxq.diagnosis.cases import all_cases
from onnxq.diagnosis.harness import check_case
from onnxq.running import binding
from onnxq.running.driver import Gpu

OPS = {"Int4MatMul", "Int8MatMul", "QuantGather", "Dequantize", "QuantizeDequantize"}
OPS |= {"QuantMatMul", "Attention", "CrossAttention", "Greedy", "ExpertMatMul"}


def doctor_without(modules, **environment):
    code = f"import sys; sys.modules |= dict.fromkeys({modules}); import onnxq.__main__"
    command = [sys.executable, "-c", code, "doctor", "--json"]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    return done.returncode, json.loads(done.stdout)


@pytest.fixture
def few_cases(monkeypatch):
    monkeypatch.setattr(diagnosis, "all_cases", lambda: all_cases()[::15])


def test_every_kernel_is_checked_without_torch():
    status, report = doctor_without(["torch"], ONNXQ_ISA="portable")
    assert (status, report["ok"], report["instruction_set"]) == (0, True, "portable")
    assert report["library"] == onnxq.library_path()
    for route, count in (("kernel", len(all_cases())), ("session", 3 * len(OPS))):
        rows = [row for row in report["checks"] if (row["device"], row["route"]) == ("cpu", route)]
        assert {row["op"] for row in rows} == OPS
        assert sum(row["cases"] for row in rows) == count


def test_an_unusable_instruction_set_is_a_problem():
    status, report = doctor_without([], ONNXQ_ISA="mmx")
    assert (status, report["ok"]) == (1, False)
    assert "ONNXQ_ISA" in report["problems"][0]


def test_without_onnxruntime_the_extra_is_named(few_cases, no_driver, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    report = onnxq.doctor()
    assert {row["route"] for row in report["checks"]} == {"kernel"}
    assert "'cpu' extra" in report["notes"][0]


def test_a_wrong_kernel_fails(few_cases, no_driver, monkeypatch, capsys):
    monkeypatch.setattr(binding, "FORMATS", ("int", "e5m2", "e4m3"))
    with pytest.raises(SystemExit) as stop:
        main(["doctor"])
    assert stop.value.code == 1
    assert "First failure, cpu kernel: QuantizeDequantize" in capsys.readouterr().out


def test_a_gpu_that_cannot_be_used_is_explained(few_cases, fake_driver, monkeypatch):
    monkeypatch.setattr(binding.Library, "cuda_architectures", lambda _: [])
    report = onnxq.doctor()
    assert report["gpu"] == {"name": "Fake", "capability": "8.6", "driver": "13.2"}
    assert "built without CUDA" in report["notes"][0]


def test_a_card_whose_kernels_cannot_run_is_a_failure(few_cases, fake_driver, monkeypatch, capsys):
    """The child process finds no driver. tests/cuda has doctor on an emulated card."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    monkeypatch.setattr(binding.Library, "cuda_architectures", lambda _: ["80"])
    with pytest.raises(SystemExit) as stop:
        main(["doctor"])
    assert stop.value.code == 1
    printed = capsys.readouterr().out
    assert "cuda basic  cuda general" in printed
    assert "First failure, cuda basic:" in printed and "NVIDIA driver" in printed


def test_tensors_travel_through_the_driver(fake_driver):
    gpu = Gpu()
    gpu.device = "cpu"  # the fake card's memory is the host's
    for case in all_cases()[::50]:
        check_case(binding.Library(onnxq.library_path()), case, gpu)

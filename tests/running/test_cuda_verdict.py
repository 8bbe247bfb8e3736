"""How trials become a verdict, and when it is kept. tests/cuda runs real trials."""

import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from onnxq import CheckFailed, InputError, OnnxqWarning
from onnxq.running import cuda_trial, cuda_verdict
from onnxq.running.cuda_trial import CAPTURE, START, Result, run_trial


@pytest.fixture
def machine(fake_driver, monkeypatch, tmp_path):
    """`faults` has the subject and the failure, for each kernel set that is to fail."""
    library = tmp_path / "libonnxq.so"
    library.write_bytes(b"one build")
    machine = SimpleNamespace(faults={}, tried=[], trusted=[], library=library)

    def trial(library, device, kernels, thorough):
        machine.tried.append(kernels)
        subject, failure = machine.faults.get(kernels, ("plans", None))
        return [Result(subject, "a check", failure)]

    def new_process():
        monkeypatch.setattr(cuda_verdict, "_in_force", {})
        cuda_verdict.enforce(str(library), 0)

    trust = SimpleNamespace(trust_cuda_kernels=lambda _, kernels: machine.trusted.append(kernels))
    monkeypatch.setattr(cuda_trial, "run_trial", trial)
    monkeypatch.setattr(cuda_verdict, "Library", lambda _: trust)
    monkeypatch.setattr(cuda_verdict, "_in_force", {})
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("FAKE_CAPABILITY", "120")
    machine.new_process = new_process
    return machine


def test_a_verdict_is_kept_for_one_card_and_library(machine, monkeypatch):
    machine.new_process()
    machine.new_process()
    assert (machine.tried, machine.trusted) == (["all"], ["all", "all"])
    machine.library.write_bytes(b"another build")
    machine.new_process()
    monkeypatch.setenv("FAKE_CAPABILITY", "89")
    machine.new_process()
    monkeypatch.setenv("ONNXQ_CUDA_KERNELS", "general")
    machine.new_process()
    assert machine.tried == ["all", "all", "basic", "general"]


def test_threads_share_one_trial(machine):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(cuda_verdict.enforce, [str(machine.library)] * 4, [0] * 4))
    assert machine.tried == ["all"]


def test_the_last_resort_is_the_general_kernels_with_no_capture(machine):
    machine.faults = {
        "all": ("plans", "1st"),
        "basic": ("plans", "2nd"),
        "general": (CAPTURE, "3rd"),
    }
    for _ in range(2):  # every process is told
        with pytest.warns(OnnxqWarning, match=r"\(1st\).*general kernels.*, and steps are not"):
            machine.new_process()
        assert not cuda_verdict.may_capture(0) and cuda_verdict.may_capture(1)
    assert (machine.tried, machine.trusted) == (["all", "basic", "general"], ["general"] * 2)


def test_cuda_is_refused_if_no_set_passes(machine):
    machine.faults = dict.fromkeys(cuda_trial.KERNEL_SETS, ("Attention", "wrong values"))
    for _ in range(2):
        with pytest.raises(CheckFailed, match=r"no set of CUDA kernels passed.*wrong values"):
            cuda_verdict.enforce(str(machine.library), 0)
    assert machine.trusted == []


@pytest.mark.parametrize("fault", [(START, "the card is busy"), ("plans", "CUDA: out of memory")])
def test_a_passing_trouble_is_no_verdict(machine, fault):
    machine.faults = {"all": fault}
    with pytest.raises(InputError, match=f"could not be checked .{fault[1]}"):
        machine.new_process()
    machine.faults = {}
    machine.new_process()
    assert machine.trusted == ["all"]


@pytest.mark.parametrize("damage", [b"", b"\xff{", b"[]", b'{"kernels": "all"}'])
def test_a_damaged_verdict_is_made_anew(machine, tmp_path, damage):
    machine.new_process()
    [file] = (tmp_path / "cache").rglob("*.json")
    file.write_bytes(damage)
    machine.new_process()
    assert machine.tried == ["all", "all"]


def test_a_verdict_that_cannot_be_saved_still_holds(machine, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(machine.library))
    with pytest.warns(OnnxqWarning, match="could not be saved"):
        machine.new_process()
    assert machine.trusted == ["all"]


@pytest.mark.parametrize("name", ["ONNXQ_CUDA_CHECK", "ONNXQ_CUDA_KERNELS"])
def test_a_wrong_setting_is_named(machine, monkeypatch, name):
    monkeypatch.setenv(name, "0")
    with pytest.raises(InputError, match=f"{name} must be one of"):
        machine.new_process()


@pytest.mark.parametrize(("visible", "seen"), [("", "1"), ("5,GPU-a", "GPU-a")])
def test_a_crash_is_the_failure_of_the_check_that_was_running(monkeypatch, visible, seen):
    begin = "print('hello'); print(json.dumps(dict(subject='plans', name='a plan')), flush=True)"
    crash = "sys.exit(os.environ['CUDA_VISIBLE_DEVICES'])"
    monkeypatch.setattr(cuda_trial, "_WORKER", f"import json, os, sys; {begin}; {crash}")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    [result] = run_trial(sys.executable, 1, "all", thorough=False)
    assert result.failure == f"a plan: the process ended with status 1. {seen}"


def test_a_frozen_program_is_not_started_again(monkeypatch):
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    [result] = run_trial("", 0, "all", thorough=False)
    assert result.subject == START and "no Python" in result.failure

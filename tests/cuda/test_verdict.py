"""The check at the first use of CUDA, and doctor, on an emulated card with planted faults."""

import warnings

import pytest

import onnxq
from onnxq.diagnosis import doctor, tiny_decoder
from onnxq.diagnosis.cases import all_cases
from onnxq.running import cuda_trial, cuda_verdict
from onnxq.running.binding import Library
from tests.cuda import pretend
from tests.cuda.test_faults import line_of

WRONG_SUMS = line_of("row_gemv.cu", "every part of the sums is there")
NO_RELEASE = line_of("ring.cuh", "arrive_if")


@pytest.fixture(autouse=True)
def card(emulated_path, monkeypatch, tmp_path):
    settings = {"ONNXQ_LIBRARY": emulated_path, "XDG_CACHE_HOME": tmp_path}
    for name, value in (settings | {"FAKE_CAPABILITY": 90, "PRETEND_EVERY": 40}).items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(cuda_verdict, "_in_force", {})
    pretend.install(monkeypatch.setattr)
    yield
    Library(emulated_path).trust_cuda_kernels(0, "all")


def assert_right_answers():
    tiny_decoder.check(capture=True)


def test_a_wrong_result_ends_in_right_answers(emulate, monkeypatch):
    emulate(omit=WRONG_SUMS)
    monkeypatch.setenv("ONNXQ_CUDA_CHECK", "off")
    with pytest.raises(onnxq.CheckFailed, match="after a prompt"):
        assert_right_answers()
    monkeypatch.delenv("ONNXQ_CUDA_CHECK")
    with pytest.warns(onnxq.OnnxqWarning, match="only the basic kernels run.*doctor --json"):
        assert_right_answers()


def test_a_hang_ends_in_right_answers(emulate, monkeypatch):
    emulate(omit=NO_RELEASE, hangs=1)
    run_trial = cuda_trial.run_trial

    def impatient_with_the_hang(library, device, kernels, **options):
        monkeypatch.setattr(cuda_trial, "SECONDS_ALLOWED", 15 if kernels == "all" else 120)
        # Only a kernel that comes round its ring again hangs, and a thinned trial may have none.
        monkeypatch.setenv("PRETEND_EVERY", "1" if kernels == "all" else "40")
        return run_trial(library, device, kernels, **options)

    monkeypatch.setattr(cuda_trial, "run_trial", impatient_with_the_hang)
    with pytest.warns(onnxq.OnnxqWarning, match="it hung.*only the basic kernels run"):
        assert_right_answers()


def test_a_wrong_replay_turns_off_capture_alone(monkeypatch):
    monkeypatch.setenv("PRETEND_STALE", "1")
    with pytest.warns(onnxq.OnnxqWarning, match="To keep results right, steps are not captured"):
        assert_right_answers()


def test_doctor_checks_each_set_and_its_verdict_holds(emulate, monkeypatch):
    emulate(card="a100", omit=line_of("tensor_gemv.cu", "__syncthreads"))
    monkeypatch.setenv("FAKE_CAPABILITY", "80")
    monkeypatch.setenv("PRETEND_EVERY", "97")
    monkeypatch.setattr(doctor, "all_cases", lambda: all_cases()[:0])  # these are for the CPU
    report = onnxq.doctor()
    rows = {(row["route"], row["op"]): row for row in report["checks"] if row["device"] == "cuda"}
    assert {route for (route, _), row in rows.items() if row["failures"]} == {"basic"}
    assert rows.keys() >= {("general", op) for op in ("plans", "decoding loop", "graph capture")}
    assert (report["ok"], report["cuda_verdict"]["kernels"]) == (False, "general")
    monkeypatch.setattr(cuda_trial, "run_trial", None)  # no trial is needed now
    with warnings.catch_warnings(record=True, action="always") as caught:
        cuda_verdict.enforce(onnxq.library_path(), 0)
    assert "only the general kernels run" in str(caught[0].message)

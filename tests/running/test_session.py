"""Finding the library, opening sessions, and refusing CUDA when it cannot be had."""

import os
import subprocess
import sys
import traceback
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import onnxq
from onnxq import InputError
from onnxq.diagnosis.cases import Case
from onnxq.diagnosis.checking import verify
from onnxq.diagnosis.nodes import case_model
from onnxq.running import driver, runtime
from onnxq.running.binding import Library
from tests.graphs import square_product

CASE = Case("Int4MatMul", "float32", (2,), {"K": 40, "N": 6, "block_size": 32, "compute": "int8"})
MODEL, FEEDS = case_model(CASE)


@pytest.mark.parametrize("form", ["proto", "bytes", "path", "text", "folder"])
def test_a_model_comes_in_any_form(form, tmp_path):
    path = tmp_path / "a módel.onnx"
    path.write_bytes(data := MODEL.SerializeToString())
    model = {"proto": MODEL, "bytes": data, "path": path, "text": str(path), "folder": tmp_path}
    verify(CASE, onnxq.session(model[form]).run(None, FEEDS))


@pytest.mark.parametrize("providers", ["cpu", "CPU", [runtime.CPU], ("cpu", {}), [("cpu", {})], []])
def test_providers_come_in_any_form(providers):
    session = onnxq.session(MODEL, providers, threads=3)
    assert session.get_providers() == [runtime.CPU]
    assert session.get_session_options().intra_op_num_threads == 3


def test_plain_registration_works_and_may_be_repeated():
    with pytest.raises(Exception, match="not a registered function/op"):
        onnxruntime.InferenceSession(MODEL.SerializeToString())
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(onnxq.library_path())
    verify(CASE, onnxruntime.InferenceSession(MODEL.SerializeToString(), options).run(None, FEEDS))
    for _ in range(2):
        verify(CASE, onnxq.session(MODEL, options=options).run(None, FEEDS))


def test_session_options_carry_the_library():
    session = onnxruntime.InferenceSession(MODEL.SerializeToString(), onnxq.session_options())
    verify(CASE, session.run(None, FEEDS))


def test_a_folder_means_its_rewritten_model(tmp_path):
    onnx.save(square_product(), tmp_path / "model.onnx")
    onnx.save(MODEL, tmp_path / "model.int4.onnx")
    verify(CASE, onnxq.session(tmp_path).run(None, FEEDS))


def hostile_model(fault):
    """One that ONNX Runtime has something to say about, with an escape sequence in every name."""
    x, y, unused, shape = (f"{name}\x1b]0;title\x07\x9b" for name in "xyus")
    op = x if fault == "load" else "Reshape"
    sizes = np.array([7 if fault == "run" else -1])
    graph = helper.make_graph(
        [helper.make_node(op, [x, shape], [y], x)],
        x,
        [helper.make_tensor_value_info(x, onnx.TensorProto.FLOAT, [x])],
        [
            helper.make_tensor_value_info(
                y, onnx.TensorProto.FLOAT, [3, 3] if fault == "shape" else None
            )
        ],
        [numpy_helper.from_array(sizes, name) for name in (unused, shape)],
    )
    return helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 18)])


@pytest.mark.parametrize("fault", ["unused", "shape", "load", "run"])
def test_no_control_character_of_a_model_is_printed(capfd, fault):
    model, shown = hostile_model(fault), ""
    try:
        with runtime.ort_errors("failed"):
            onnxq.session(model).run(None, {model.graph.input[0].name: np.ones(4, np.float32)})
    except InputError as error:
        shown = "".join(traceback.format_exception(error))
    assert ("]0;title" in shown) == (fault in ("load", "run"))
    assert not set("".join([shown, *capfd.readouterr()])) & set("\x1b\x07\x9b")


def test_the_log_is_there_for_those_who_ask(capfd):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 2
    onnxq.session(hostile_model("unused"), options=options)
    assert "Removing initializer" in capfd.readouterr().err


def test_the_library_exports_only_its_own_names():
    listing = subprocess.check_output(
        ["nm", "-D", "--defined-only", onnxq.library_path()], text=True
    )
    names = {line.split()[-1] for line in listing.splitlines()}
    assert {name for name in names if not name.startswith("onnxq_")} == {"RegisterCustomOps"}


def test_bad_input_is_named(tmp_path):
    (tmp_path / "junk.onnx").write_text("not a model")
    with pytest.raises(InputError, match=r"cannot load .*junk.onnx: Protobuf parsing failed"):
        onnxq.session(tmp_path / "junk.onnx")
    with pytest.raises(InputError, match="no such file"):
        onnxq.session(tmp_path / "absent.onnx")
    with pytest.raises(InputError, match=r"no provider 'cdua'\. Did you mean 'cuda'"):
        onnxq.session(MODEL, "cdua")
    with pytest.raises(InputError, match="threads must be"):
        onnxq.session(MODEL, threads=-1)


def test_a_refused_node_is_reported_without_source_locations():
    model, _ = case_model(CASE)
    next(a for a in model.graph.node[1].attribute if a.name == "block_size").i = 3
    with pytest.raises(InputError, match="Int4MatMul: block_size must be") as refusal:
        onnxq.session(model)
    assert ".cc:" not in str(refusal.value)


def test_the_library_is_found_beside_an_editable_install(monkeypatch, tmp_path):
    monkeypatch.delenv("ONNXQ_LIBRARY", raising=False)
    monkeypatch.setattr(onnxq, "__path__", [str(tmp_path / "checkout")])
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    with pytest.raises(InputError, match="not built"):
        runtime.library_path()
    built = tmp_path / "onnxq" / "lib" / "libonnxq.so"
    built.parent.mkdir(parents=True)
    built.touch()
    assert runtime.library_path() == str(built)


def test_the_environment_chooses_the_library(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ONNXQ_LIBRARY", "other.so")
    with pytest.raises(InputError, match=r"ONNXQ_LIBRARY names other\.so"):
        onnxq.library_path()
    (tmp_path / "other.so").touch()
    assert onnxq.library_path() == os.path.abspath("other.so")
    with pytest.raises(InputError, match="Failed to load library"):
        onnxq.session(MODEL)


@pytest.fixture
def cuda_machine(fake_driver, monkeypatch):
    """All looks ready for CUDA, but the provider is not really there."""
    monkeypatch.setattr(runtime, "installed_versions", lambda *_: {"onnxruntime-gpu": "1"})
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [runtime.CUDA, runtime.CPU])
    monkeypatch.setattr(Library, "cuda_architectures", lambda _: ["80"])
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: print("preloaded"))
    monkeypatch.setenv("ONNXQ_CUDA_CHECK", "off")
    assert runtime.cuda_obstacles() == []


@pytest.mark.parametrize(
    ("owner", "name", "value", "cause"),
    [
        (driver, "DRIVER", "libabsent.so", "no NVIDIA driver"),
        (onnxruntime, "get_available_providers", lambda: [runtime.CPU], "is the CPU wheel"),
        (
            runtime,
            "installed_versions",
            lambda *names: dict.fromkeys(names),
            "both onnxruntime and",
        ),
        (Library, "cuda_architectures", lambda _: [], "built without CUDA"),
    ],
)
def test_each_obstacle_to_cuda_is_named(cuda_machine, monkeypatch, owner, name, value, cause):
    monkeypatch.setattr(owner, name, value)
    assert len(runtime.cuda_obstacles()) == 1
    with pytest.raises(InputError, match=cause):
        onnxq.session(MODEL, ["cuda", "cpu"])


def test_a_card_that_is_not_there_is_named(cuda_machine):
    with pytest.raises(InputError, match=r"no GPU 1 .*CUDA_ERROR_INVALID_DEVICE"):
        onnxq.session(MODEL, ("cuda", {"device_id": 1}))


@pytest.mark.skipif(runtime.CUDA in onnxruntime.get_available_providers(), reason="it may start")
def test_a_provider_that_does_not_start_is_never_a_run_on_the_cpu(cuda_machine, capsys):
    with (
        warnings.catch_warnings(action="ignore"),
        pytest.raises(InputError, match="CUDAExecutionProvider did not start"),
    ):
        onnxq.session(MODEL, ["cuda", "cpu"])
    printed = capsys.readouterr()
    assert (printed.out, "preloaded" in printed.err) == ("", True)

"""The examples of docs/library.md, and our ABI header against ONNX Runtime's own.

The C++ tests need ONNXRUNTIME_ROOT, a prefix with its headers and library, and the JavaScript one
needs NODE_PATH to hold onnxruntime-node. .ci/checks/languages.sh sets both.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxq
from tests.hub_models import save_tiny_model
from tests.needs import need

ROOT = Path(__file__).parents[2]
INCLUDE = f"-I{ROOT}/custom_ops/include"
MODEL = "smol/model.int4.onnx"
PROMPT = [504, 3575, 282, 4649, 314]


def examples(language):
    page = (ROOT / "docs" / "library.md").read_text()
    return re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL)


def output_of(*command, **options):
    return subprocess.check_output(command, text=True, **options).strip()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Where the README's commands were run, on a tiny Llama."""
    folder = tmp_path_factory.mktemp("examples")
    save_tiny_model(folder / "checkpoint", "llama", vocab_size=max(PROMPT) + 1)
    onnxq.export(folder / "checkpoint", folder / "smol")
    onnxq.rewrite(folder / "smol" / "model.onnx")
    return folder


@pytest.fixture(scope="module")
def folder_without_bodies(folder, tmp_path_factory):
    """The same, with no function bodies to fall back on if the library is not registered."""
    copy = tmp_path_factory.mktemp("examples")
    shutil.copytree(folder / "smol", copy / "smol")
    model = onnx.load(copy / MODEL, load_external_data=False)
    assert model.functions
    del model.functions[:]
    (copy / MODEL).write_bytes(model.SerializeToString())
    return copy


@pytest.fixture(scope="module")
def reply(folder):
    """The eight greedy tokens after PROMPT, each from the whole text and an empty cache."""
    session, tokens = onnxq.session(folder / MODEL), list(PROMPT)
    inputs = {
        port.name: np.zeros((1, port.shape[1], 0, port.shape[3]), np.float32)
        for port in session.get_inputs()[3:]
    }
    for _ in range(8):
        ids = np.array([tokens])
        inputs["input_ids"], inputs["attention_mask"] = ids, np.ones_like(ids)
        inputs["position_ids"] = np.arange(len(tokens))[None]
        tokens.append(int(session.run(["logits"], inputs)[0][0, -1].argmax()))
    return tokens[len(PROMPT) :]


@pytest.fixture
def onnxruntime_flags():
    if not (root := os.environ.get("ONNXRUNTIME_ROOT")):
        pytest.skip("ONNXRUNTIME_ROOT is not set")
    headers = next(Path(root, "include").rglob("onnxruntime_c_api.h")).parent
    return ["-std=c++17", "-isystem", headers, f"-L{root}/lib", f"-Wl,-rpath,{root}/lib"]


def test_the_python_loop(folder_without_bodies, reply):
    loop, _ = examples("python")
    assert output_of(sys.executable, "-c", loop, cwd=folder_without_bodies) == str(reply)


def test_a_python_session_of_ones_own(folder_without_bodies):
    _, own_session = examples("python")
    code = own_session + "print(session.get_outputs()[0].name)"
    assert output_of(sys.executable, "-c", code, cwd=folder_without_bodies) == "logits"


def test_c_with_the_cmake_package(tmp_path):
    prefix = Path(onnxq.library_path()).parents[1]
    if not (prefix / "include").is_dir() and "ONNXQ_LIBRARY" in os.environ:
        pytest.skip("ONNXQ_LIBRARY is not part of an installation")
    need(shutil.which("cmake"), "CMake")
    [code], [project] = examples("c"), examples("cmake")
    (tmp_path / "round.c").write_text(code)
    (tmp_path / "CMakeLists.txt").write_text(project)
    options = [f"-DCMAKE_PREFIX_PATH={prefix}", "-DCMAKE_C_FLAGS=-Wall -Wextra -Werror"]
    output_of("cmake", "-B", "build", *options, cwd=tmp_path)
    output_of("cmake", "--build", "build", cwd=tmp_path)
    assert output_of(tmp_path / "build" / "round") == "7 1 -2 4"


def test_the_library_and_the_package_have_one_version():
    project = (ROOT / "custom_ops" / "CMakeLists.txt").read_text()
    assert f"project(onnxq VERSION {onnxq.__version__} " in project


def test_javascript(folder, reply):
    if not Path(os.environ.get("NODE_PATH", ""), "onnxruntime-node").is_dir():
        pytest.skip("NODE_PATH does not hold onnxruntime-node")
    [code] = examples("js")
    assert output_of("node", "--eval", code, cwd=folder) == str(reply[0])


def test_cpp(onnxruntime_flags, folder_without_bodies, reply, tmp_path):
    [code] = examples("cpp")
    (tmp_path / "next.cc").write_text(code)
    output_of("c++", "next.cc", *onnxruntime_flags, "-lonnxruntime", "-o", "next", cwd=tmp_path)
    model = folder_without_bodies / MODEL
    assert output_of(tmp_path / "next", onnxq.library_path(), model) == str(reply[0])


def test_our_abi_header_matches_the_official_one(onnxruntime_flags):
    source = Path(__file__).with_name("ort_abi.cc")
    flags = [INCLUDE, "-fsyntax-only", "-Wno-ignored-attributes", *onnxruntime_flags]
    compiled = subprocess.run(["c++", source, *flags], capture_output=True, text=True)
    assert compiled.returncode == 0, compiled.stderr

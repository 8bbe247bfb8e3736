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
from onnx import numpy_helper

import onnxq
from tests.needs import need

ROOT = Path(__file__).parents[2]
INCLUDE = f"-I{ROOT}/custom_ops/include"
FLOAT_MODEL = """
<ir_version: 9, opset_import: ["" : 19]>
tiny (int64[batch, length] input_ids) => (float[batch, length, 100] logits) {
    embedded = Gather(table, input_ids)
    mixed = MatMul(embedded, mix)
    logits = MatMul(mixed, head)
}
"""
NEXT_TOKEN = 42


def examples(language):
    page = (ROOT / "docs" / "library.md").read_text()
    return re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL)


def output_of(*command, **options):
    return subprocess.check_output(command, text=True, **options).strip()


@pytest.fixture(scope="module")
def whole_model(tmp_path_factory):
    """A model in which NEXT_TOKEN follows 3."""
    table = np.random.default_rng(0).normal(size=(100, 64)).astype(np.float32)
    head = np.roll(table, NEXT_TOKEN - 3, axis=0).T
    weights = {"table": table, "mix": np.eye(64, dtype=np.float32), "head": head}
    source = onnx.parser.parse_model(FLOAT_MODEL)
    source.graph.initializer.extend(numpy_helper.from_array(w, name) for name, w in weights.items())
    path = tmp_path_factory.mktemp("example") / "model.int4.onnx"
    onnxq.rewrite(source, path)
    return path


@pytest.fixture(scope="module")
def model(whole_model, tmp_path_factory):
    """The same, with no function bodies to fall back on."""
    path = tmp_path_factory.mktemp("example") / whole_model.name
    rewritten = onnx.load(whole_model)
    assert "Int4MatMul" in {node.op_type for node in rewritten.graph.node}
    del rewritten.functions[:]
    path.write_bytes(rewritten.SerializeToString())
    return path


@pytest.fixture
def onnxruntime_flags():
    if not (root := os.environ.get("ONNXRUNTIME_ROOT")):
        pytest.skip("ONNXRUNTIME_ROOT is not set")
    headers = next(Path(root, "include").rglob("onnxruntime_c_api.h")).parent
    return ["-std=c++17", "-isystem", headers, f"-L{root}/lib", f"-Wl,-rpath,{root}/lib"]


@pytest.mark.parametrize("index", [0, 1])
def test_python(index, model):
    code = examples("python")[index]
    assert output_of(sys.executable, "-c", code, cwd=model.parent) == str(NEXT_TOKEN)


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


def test_javascript(whole_model):
    if not Path(os.environ.get("NODE_PATH", ""), "onnxruntime-node").is_dir():
        pytest.skip("NODE_PATH does not hold onnxruntime-node")
    [code] = examples("js")
    assert output_of("node", "--eval", code, cwd=whole_model.parent) == str(NEXT_TOKEN)


def test_cpp(onnxruntime_flags, model, tmp_path):
    [code] = examples("cpp")
    (tmp_path / "next.cc").write_text(code)
    output_of("c++", "next.cc", *onnxruntime_flags, "-lonnxruntime", "-o", "next", cwd=tmp_path)
    assert output_of(tmp_path / "next", onnxq.library_path(), model) == str(NEXT_TOKEN)


def test_our_abi_header_matches_the_official_one(onnxruntime_flags):
    source = Path(__file__).with_name("ort_abi.cc")
    flags = [INCLUDE, "-fsyntax-only", "-Wno-ignored-attributes", *onnxruntime_flags]
    compiled = subprocess.run(["c++", source, *flags], capture_output=True, text=True)
    assert compiled.returncode == 0, compiled.stderr

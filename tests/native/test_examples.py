"""The examples of docs/library.md, and our ABI header against ONNX Runtime's own.

The C++ tests need ONNXRUNTIME_ROOT, a prefix with its headers and library: see .ci/native-cpp.sh.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import onnxq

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
def model(tmp_path_factory):
    """A model in which NEXT_TOKEN follows 3. It has no function bodies to fall back on."""
    table = np.random.default_rng(0).normal(size=(100, 64)).astype(np.float32)
    head = np.roll(table, NEXT_TOKEN - 3, axis=0).T
    weights = {"table": table, "mix": np.eye(64, dtype=np.float32), "head": head}
    source = onnx.parser.parse_model(FLOAT_MODEL)
    source.graph.initializer.extend(numpy_helper.from_array(w, name) for name, w in weights.items())
    path = tmp_path_factory.mktemp("example") / "model.int4.onnx"
    onnxq.rewrite(source, path)
    rewritten = onnx.load(path, load_external_data=False)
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


def test_c(tmp_path):
    [code] = examples("c")
    (tmp_path / "round.c").write_text(code)
    library = Path(onnxq.library_path())
    flags = ["-Wall", "-Wextra", "-Werror", INCLUDE, library, f"-Wl,-rpath,{library.parent}"]
    output_of("cc", "round.c", *flags, "-o", "round", cwd=tmp_path)
    assert output_of(tmp_path / "round") == "7 1 -2 4"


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

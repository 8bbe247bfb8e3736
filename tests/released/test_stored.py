"""Models and recipes that any release wrote still open. `record.py` wrote the folders."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxq
from tests.released import running, sources

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/promised.json"))
MODELS = [(release, name) for release in RELEASES for name in running.stored_models(release)]
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)


def promised(release):
    return json.loads((release / "promised.json").read_text())


@pytest.mark.parametrize(("release", "model"), MODELS, ids=lambda part: Path(part).name)
def test_a_model_gives_the_same_outputs(release, model):
    feeds = running.stored_arrays(release / "inputs.npz", model)
    expected = running.stored_arrays(release / "outputs.npz", model)
    actual = running.outputs_of(release / f"{model}.onnx", feeds)
    assert actual.keys() == expected.keys()
    # In a whole model a last bit can tip the rounding of a later activation.
    allowed = {".float32": 2e-5, ".float16": 2e-3}.get(Path(model).suffix, 1e-2)
    for name, values in expected.items():
        assert actual[name].dtype == values.dtype
        error = np.linalg.norm(actual[name].astype(float) - values)
        exact = name in sources.ROUNDINGS
        assert error <= (0 if exact else allowed * np.linalg.norm(values.astype(float))), name


def test_the_newest_release_holds_every_op_that_a_rewrite_writes():
    paths = running.stored_models(RELEASES[-1]).values()
    graphs = (onnx.load(path, load_external_data=False).graph for path in paths)
    ours = [node for graph in graphs for node in graph.node if node.domain == "ai.onnxq"]
    assert {node.op_type for node in ours} == {
        *("Int4MatMul", "Int8MatMul", "QuantMatMul", "ExpertMatMul", "Attention"),
        *("QuantGather", "Dequantize", "QuantizeDequantize"),
    }
    widths = {
        a.i for node in ours if "MatMul" in node.op_type for a in node.attribute if a.name == "bits"
    }
    assert widths == set(sources.WIDTHS)


@each_release
def test_the_commands_open_a_released_model(release, tmp_path):
    model = release / "llama.onnxq.onnx"
    assert running.answer(model)["text"] == promised(release)["text"]
    assert onnxq.compare(release / "float.onnx", model, windows=1, min_cosine=0.8)["passed"]
    with pytest.warns(onnxq.OnnxqWarning):  # there is nothing left to quantize
        onnxq.rewrite(model, tmp_path / "again.onnx")
    assert onnxq.compare(model, tmp_path / "again.onnx", windows=1, min_cosine=0.999)["passed"]
    for folder, tokens in promised(release).get("folders", {}).items():
        assert running.answer(release / folder)["token_ids"] == tokens


@each_release
@pytest.mark.parametrize("recipe", ["by_hand.toml", "written.toml"])
def test_a_recipe_makes_the_same_choices(release, recipe):
    summary = onnxq.rewrite(release / "float.onnx", recipe=release / recipe, dry_run=True)
    assert running.choices(summary) == promised(release)["recipe"]

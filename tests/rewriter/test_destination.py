"""A rewrite harms no file of the user's, and writes none that cannot be read back."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import onnxq
from onnxq import files
from onnxq.rewriter import rewrite_ready
from onnxq.rewriter.plan import ReadyWeight
from tests import graphs

MODEL, FEEDS = graphs.linear(128, 128)


@pytest.mark.parametrize("keep", [os.rename, shutil.copy, os.link])
@pytest.mark.parametrize("kept_name", ["best.onnx", "q.onnx.bak"])
def test_a_renamed_or_copied_output_keeps_its_weights(keep, kept_name, tmp_path):
    output, kept = tmp_path / "q.onnx", tmp_path / kept_name
    onnxq.rewrite(MODEL, output)
    keep(output, kept)
    before = graphs.run(kept, FEEDS)
    for _ in range(2):
        with pytest.warns(onnxq.OnnxqWarning, match=f"holds the weights of {kept_name}"):
            onnxq.rewrite(MODEL, output, bits=8)
    np.testing.assert_array_equal(graphs.run(kept, FEEDS), before)
    graphs.assert_close(graphs.run(output, FEEDS), graphs.run(MODEL, FEEDS), 0.02)

    kept.unlink()
    onnxq.rewrite(MODEL, output)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["q.onnx", "q.onnx.data"]


def test_an_output_renamed_during_the_next_run_keeps_its_weights(tmp_path):
    output, kept = tmp_path / "q.onnx", tmp_path / "best.onnx"
    before = graphs.run(onnxq.rewrite(MODEL, output)["output"], FEEDS)

    def load():
        output.rename(kept)
        return onnxq.quantize(graphs.normal(128, 128), bits=8)

    with pytest.warns(onnxq.OnnxqWarning, match="holds the weights of best"):
        rewrite_ready(MODEL, output, {"w": ReadyWeight(8, 32, False, load)})
    np.testing.assert_array_equal(graphs.run(kept, FEEDS), before)
    graphs.assert_close(graphs.run(output, FEEDS), graphs.run(MODEL, FEEDS), 0.02)


def test_a_file_that_only_has_a_data_files_name_is_kept(tmp_path):
    (tmp_path / "train.pb.data").write_text("mine")
    for _ in range(2):
        with pytest.warns(onnxq.OnnxqWarning, match="a file of your own"):
            onnxq.rewrite(MODEL, tmp_path / "train.pb")
    assert (tmp_path / "train.pb.data").read_text() == "mine" and len(list(tmp_path.iterdir())) == 3


def test_only_an_unedited_recipe_of_ours_is_replaced(tmp_path):
    np.savez(tmp_path / "data.npz", x=graphs.normal(3, 128))
    options = {"max_size": "1MB", "calibration": tmp_path / "data.npz"}
    recipe = tmp_path / "q.recipe.toml"
    for _ in range(2):
        assert graphs.rewrite(MODEL, tmp_path / "q.onnx", **options)["recipe"] == str(recipe)
    for text in (recipe.read_text() + "# a note\n", "bits = 8\n"):
        recipe.write_text(text)
        with pytest.warns(onnxq.OnnxqWarning) as caught:
            summary = onnxq.rewrite(MODEL, tmp_path / "q.onnx", **options)
        assert any(f"kept {recipe}" in str(warning.message) for warning in caught)
        assert recipe.read_text() == text and summary["recipe"].endswith("q.recipe.2.toml")


REFUSED = ["q.ort", "q.ORT", "q.json", "q.textproto", "q.onnxtxt", "a\\b.onnx", "a..onnx"]
REFUSED += ["#q.onnx", "c:q.onnx", "q\udcff.onnx", "nul\0.onnx", "\udcff/q.onnx"]
ACCEPTED = [
    "q",
    "q.",
    ".onnx",
    " q .onnx",
    "q\n.onnx",
    "%41 *?[a].onnx",
    "q.pb",
    "q.data",
    "q.JSON",
]
ACCEPTED += ["~q.onnx", "a.ort/q.onnx", "a..b/q.onnx", "a\\b/q.onnx", "q" * 230 + ".onnx"]


@pytest.mark.parametrize("name", REFUSED, ids=ascii)
def test_a_name_that_could_not_be_read_is_refused(name, tmp_path):
    with pytest.raises(onnxq.InputError, match=r"output's (name|path)"):
        onnxq.rewrite(MODEL, f"{tmp_path}/{name}")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ACCEPTED, ids=lambda name: ascii(name[:20]))
def test_any_other_name_is_read_back(name, tmp_path):
    summary = onnxq.rewrite(MODEL, tmp_path / name)
    expected = graphs.run(summary.model, FEEDS, library=True)
    graphs.assert_close(onnxq.session(tmp_path / name).run(None, FEEDS), expected)
    assert onnxq.sites(tmp_path / name)["sites"]


@pytest.mark.parametrize("name", ["int4", "qwen2.5", "smol-1.7B", "model.int4", "new/deeper"])
def test_a_new_name_without_a_models_suffix_is_a_folder(name, tmp_path):
    source = tmp_path / "source" / "model.onnx"
    (source.parent / "1_Pooling").mkdir(parents=True)
    onnx.save(MODEL, source)
    own = {
        "README.md": "Its card",
        "config.json": "{}",
        "modules.json": '[{"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}]',
        "1_Pooling/config.json": '{"pooling_mode_cls_token": true}',
    }
    for file, content in own.items():
        (source.parent / file).write_text(content)
    summary = onnxq.rewrite(source, tmp_path / name)
    assert summary["output"] == str(tmp_path / name / "model.int4.onnx")
    assert {file: (tmp_path / name / file).read_text() for file in summary["copied"]} == own
    assert not [path for path in tmp_path.iterdir() if path.is_file()]


def test_racing_writers_leave_one_writers_whole_result(tmp_path):
    main, inside = tmp_path / "main", []

    def write(number):
        try:
            with files.staged(main) as scratch:
                inside.append(number)
                for name in ("main", "data"):
                    (scratch / name).write_text(str(number))
                assert inside == [number]
                inside.clear()
        except onnxq.InputError:
            return False
        return True

    with ThreadPoolExecutor(6) as pool:
        succeeded = list(pool.map(write, range(120)))
    assert succeeded[int(main.read_text())] and main.read_text() == (tmp_path / "data").read_text()
    assert len(list(tmp_path.iterdir())) == 2

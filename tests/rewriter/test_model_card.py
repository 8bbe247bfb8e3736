"""The README.md that a rewrite adds where there is none."""

import shutil

import numpy as np
import onnx
import pytest
from markdown_it import MarkdownIt

import onnxq
from onnxq.errors import OnnxqWarning
from onnxq.model.config_files import own_files
from tests.graphs import normal, parsed


def save_model(folder, name="model.onnx", **metadata):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text("{}")
    model = parsed("(float[n, 64] x) => (float[n, 64] y) { y = MatMul(x, w) }", w=(64, 64))
    onnx.helper.set_model_props(model, metadata)
    onnx.save(model, folder / name)
    return folder / name


def card_in(folder):
    return (folder / "README.md").read_text("utf-8")


@pytest.mark.usefixtures("checked")
def test_it_names_the_source_the_settings_and_the_loss_but_no_folder(tmp_path):
    source = save_model(tmp_path / "private", **{"onnxq.source": "owner/name"})
    np.savez(data := tmp_path / "private" / "inputs.npz", x=normal(40, 8, 64))
    summary = onnxq.rewrite(source, tmp_path / "out", bits=8, symmetric=False, calibration=data)
    card = card_in(tmp_path / "out")
    assert "README.md" in summary["copied"]
    assert "`model.onnx`, exported from `owner/name`" in card
    assert "`onnxq rewrite --bits 8 --asymmetric --calibration inputs.npz`" in card
    assert f"on {summary['check']['data']}: cosine {summary['check']['cosine']:.4g}" in card
    assert "private" not in card and tmp_path.name not in card


@pytest.mark.parametrize(
    "text", ["<img src=x>", "a`b``<b>", "`", "[a](b) *c*", "a\n\n## b\r# c", "\x1b[2J\u202e\u2028"]
)
def test_the_users_text_stays_text(text, tmp_path):
    def structure(folder, name):
        source = save_model(tmp_path / folder, f"{name}.onnx", **{"onnxq.source": name})
        for _ in range(2):
            onnxq.rewrite(source)
        card = card_in(source.parent)
        assert all(line.isprintable() for line in card.split("\n"))
        blocks = MarkdownIt().parse(card)
        return [(block.type, [part.type for part in block.children or ()]) for block in blocks]

    assert structure("odd", text) == structure("plain", "name")


def test_it_stays_true_as_models_come_and_go(tmp_path):
    source, out = save_model(tmp_path / "source"), tmp_path / "out"
    for name, bits in (("a", 2), ("b", 3), ("c", 5), ("a", 6)):
        onnxq.rewrite(source, out / f"{name}.onnx", bits=bits)
    assert [bits for bits in range(9) if f"--bits {bits}" in card_in(out)] == [3, 5, 6]
    assert "not measured" in card_in(out)

    (out / "b.onnx").unlink()
    (source.parent / "config.json").unlink()  # so that a new folder would get no card
    onnxq.rewrite(source, out / "c.onnx", bits=8)
    assert [bits for bits in range(9) if f"--bits {bits}" in card_in(out)] == [6, 8]


def test_it_does_not_travel_to_another_folder(tmp_path):
    source = save_model(tmp_path / "source")
    onnxq.rewrite(source, bits=2)
    assert "README.md" not in own_files(source)
    onnxq.rewrite(source, tmp_path / "out", bits=8)
    assert "--bits 2" not in card_in(tmp_path / "out")


def test_the_models_own_card_wins_and_an_edited_one_is_kept(tmp_path):
    source, out = save_model(tmp_path / "source"), tmp_path / "out"
    onnxq.rewrite(source, out)
    edited = shutil.copytree(out, tmp_path / "edited")
    (edited / "README.md").write_text(mine := card_in(out) + "My notes\n")
    onnxq.rewrite(source, edited, bits=8)

    (source.parent / "README.md").write_text("Its own")
    onnxq.rewrite(source, out)
    with pytest.warns(OnnxqWarning, match="kept"):
        onnxq.rewrite(source, edited)
    assert (card_in(out), card_in(edited)) == ("Its own", mine)


@pytest.mark.parametrize("other", ["readme.md", "../README.md", None])
def test_none_is_added_beside_another_card_or_a_lone_file(other, tmp_path):
    source = save_model(tmp_path / "onnx")  # as in a hub repository
    if other:
        (source.parent / other).write_text("Theirs")
    else:
        (source.parent / "config.json").unlink()
    onnxq.rewrite(source)
    assert "README.md" not in [file.name for file in source.parent.iterdir()]

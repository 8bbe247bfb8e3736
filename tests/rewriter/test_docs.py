"""The examples on the rewrite's pages work as written."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

import onnxq
from onnxq import cli

DOCS = Path(__file__).parents[2] / "docs"


def example(page, language):
    return re.search(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)[1]


def test_the_quantizers_example(capsys):
    exec(example("quantizer.md", "python"), {})
    assert capsys.readouterr().out == "4.625\n"


def test_the_recipe(tied_llama, tmp_path):
    (tmp_path / "recipe.toml").write_text(example("recipes.md", "toml"))
    summary = onnxq.rewrite(tied_llama, recipe=tmp_path / "recipe.toml", dry_run=True)
    assert [entry["sites"] for entry in summary["weights"] if entry["bits"] == 8] == [
        ["mlp_down@0"]
    ]
    rounded = {entry["site"] for entry in summary["activations"]}
    assert "attn_q_out" in rounded and "attn_k_out" not in rounded


@pytest.mark.parametrize("line", example("rewrite.md", "sh").splitlines())
def test_the_commands(line, tied_llama, tmp_path, monkeypatch, capsys):
    shutil.copytree(tied_llama.parent, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit) as exit:
        cli.main(shlex.split(line, comments=True)[1:])
    assert exit.value.code == 0 and "Wrote " in capsys.readouterr().out

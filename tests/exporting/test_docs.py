"""Run the examples of the pages on exporting, with tiny local models in place of the real ones."""

import re
import shlex
from pathlib import Path

import pytest

from onnxq.cli import main
from tests.exporting.checkpoints.build import save_checkpoint
from tests.hub_models import TEXT, save_tiny_model

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize(("page", "examples"), [("export", 3), ("ci", 3), ("layouts", 1)])
def test_the_examples_run(page, examples, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # A folder with the name of a hub id is taken in its place.
    save_tiny_model("HuggingFaceTB/SmolLM2-135M-Instruct", "llama", num_hidden_layers=1)
    save_tiny_model("sentence-transformers/all-MiniLM-L6-v2", "bert", num_hidden_layers=1)
    save_checkpoint(tmp_path / "llama-awq", "awq")
    Path("eval.txt").write_text(TEXT * 20)

    ran = 0
    text = (DOCS / f"{page}.md").read_text("utf-8")
    for language, code in re.findall(r"^```(\w+)\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        if language == "python":
            exec(code, {})
            ran += 1
        for line in re.findall(r"^(?: *- run: )?onnxq (.*)", code, re.MULTILINE):
            with pytest.raises(SystemExit) as stop:
                main(shlex.split(line))
            assert stop.value.code == 0, line
            ran += 1
    assert ran == examples

"""Follow the README and the first pages as written, with tiny models in place of the real ones."""

import io
import re
import shlex
import shutil
from itertools import chain
from pathlib import Path

import pytest

from onnxq.cli import main
from tests.exporting.test_sentences import save_steps
from tests.hub_models import save_tiny_model
from tests.manual.pages import README, ROOT, blocks, name_of
from tests.samples import prose

DOCS = ROOT / "docs"
START = [page for page in sorted(DOCS.glob("start/*.md")) if blocks(page)]
# Each list is followed in one folder: generate.md uses the model that the README makes.
ROUTES = [[README, DOCS / "generate.md"], *([page] for page in START)]


@pytest.mark.parametrize("pages", ROUTES, ids=lambda pages: name_of(pages[0]))
def test_the_steps_work_in_order(pages, llama, tmp_path, monkeypatch):
    shutil.copytree(llama.parent, tmp_path, dirs_exist_ok=True)  # the reader's own model.onnx
    monkeypatch.chdir(tmp_path)
    # A folder with the name of a hub id is taken in its place.
    save_tiny_model("HuggingFaceTB/SmolLM2-135M-Instruct", "llama", num_hidden_layers=1)
    save_tiny_model("sentence-transformers/all-MiniLM-L6-v2", "bert", num_hidden_layers=1)
    save_steps(Path("sentence-transformers/all-MiniLM-L6-v2"), ("Pooling", {}), ("Normalize", None))
    Path("sample.txt").write_text(prose(60))
    Path("test.txt").write_text(prose(20, seed=1))
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"Hello\n/exit\n")))  # for chat

    commands = 0
    for language, code in chain.from_iterable(map(blocks, pages)):
        if language == "python":
            exec(code, {})
        for line in re.findall(r"^onnxq (.*)", code, re.MULTILINE):
            with pytest.raises(SystemExit) as stop:
                main(shlex.split(line, comments=True))
            assert stop.value.code == 0, line
            commands += 1
    assert commands

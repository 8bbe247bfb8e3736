"""Follow the README and the first pages as written, with tiny models in place of the real ones."""

import io
import json
import re
import shlex
import shutil
from functools import partial
from itertools import chain
from pathlib import Path

import pytest
import torch
import transformers

from onnxq.cli import main
from tests.encoder_decoders.models import chirp, save_sound, save_source
from tests.exporting.test_sentences import save_steps
from tests.hub_models import save_tiny_model
from tests.manual.pages import README, ROOT, blocks, name_of
from tests.samples import prose
from tests.vision_language import picture, save_tiny

DOCS = ROOT / "docs"
START = [page for page in sorted(DOCS.glob("start/*.md")) if blocks(page)]
# Each list is followed in one folder: generate.md uses the model that the README makes.
ROUTES = [[README, DOCS / "generate.md"], [DOCS / "convolutions.md"], *([page] for page in START)]


def save_embedder(folder):
    save_tiny_model(folder, "bert", num_hidden_layers=1)
    save_steps(folder, ("Pooling", {}), ("Normalize", None))


def save_resnet(folder):
    config = transformers.ResNetConfig(embedding_size=32, hidden_sizes=[128], depths=[1])
    torch.manual_seed(0)
    transformers.ResNetForImageClassification(config).save_pretrained(folder)
    processor = {"image_processor_type": "ConvNextImageProcessor", "size": {"shortest_edge": 64}}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))


# A folder with the name of a hub id is taken in its place.
STAND_INS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": partial(
        save_tiny_model, family="llama", num_hidden_layers=1
    ),
    "sentence-transformers/all-MiniLM-L6-v2": save_embedder,
    "HuggingFaceTB/SmolVLM-256M-Instruct": partial(save_tiny, "idefics3"),
    "microsoft/resnet-50": save_resnet,
    "openai/whisper-tiny": partial(save_source, "whisper"),
}


def save_the_readers_data():
    Path("sample.txt").write_text(prose(60))
    Path("test.txt").write_text(prose(20, seed=1))
    save_sound(Path("speech.wav"), chirp(0.8))
    picture(70, 50).save("photo.jpg")
    for height, folder in enumerate((Path("photos"), Path("other-photos")), 50):
        folder.mkdir()
        for width in range(60, 68):
            picture(width, height).save(folder / f"{width}.jpg")


@pytest.mark.parametrize("pages", ROUTES, ids=lambda pages: name_of(pages[0]))
def test_the_steps_work_in_order(pages, llama, tmp_path, monkeypatch):
    shutil.copytree(llama.parent, tmp_path, dirs_exist_ok=True)  # the reader's own model.onnx
    monkeypatch.chdir(tmp_path)
    steps = list(chain.from_iterable(map(blocks, pages)))
    for _, code in steps:
        for hub_id in re.findall(r"^onnxq export (\S+/\S+)", code, re.MULTILINE):
            STAND_INS[hub_id](Path(hub_id))
    save_the_readers_data()
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"Hello\n/exit\n")))  # for chat

    commands = 0
    for language, code in steps:
        if language == "python":
            exec(code, {})
        for line in re.findall(r"^onnxq (.*)", code, re.MULTILINE):
            with pytest.raises(SystemExit) as stop:
                main(shlex.split(line, comments=True))
            assert stop.value.code == 0, line
            commands += 1
    assert commands

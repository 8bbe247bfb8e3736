"""The recipes of docs/hosts.md, followed in the real hosts. .ci/checks/hosts.sh installs those."""

import json
import os
import shutil
from pathlib import Path

import pytest
import transformers

from tests.encoder_decoders import models as speech
from tests.hosts.outside.recipes import Recipe
from tests.hub_models import END, randomize, save_tiny_model, tiny_model, tiny_tokenizer
from tests.needs import need

WHISPER_TOKENIZER = {
    "tokenizer_class": "WhisperTokenizerFast",
    "unk_token": END,
    "additional_special_tokens": [
        f"<|{name}|>" for name in ("en", "de", "translate", "transcribe", "notimestamps")
    ],
}


@pytest.fixture(scope="session")
def installed():
    """Holds the second environment, `venv`, and `node_modules`."""
    return Path(need(os.environ.get("ONNXQ_HOSTS"), "ONNXQ_HOSTS: run .ci/checks/hosts.sh"))


@pytest.fixture(scope="session")
def site(installed, exported, tmp_path_factory):
    """The reader's folder, with a tiny model in place of each that the recipes export."""
    folder = tmp_path_factory.mktemp("hosts")
    (folder / "node_modules").symlink_to(installed / "node_modules")
    shutil.copytree(exported[1], folder / "minilm")
    speech.exported("whisper", folder / "whisper")

    save_tiny_model(folder / "HuggingFaceTB/SmolLM2-135M-Instruct", "llama")
    classifier = folder / "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    config = tiny_model("bert", num_hidden_layers=1).config
    randomize(transformers.BertForSequenceClassification(config)).save_pretrained(classifier)
    tiny_tokenizer().save_pretrained(classifier)

    # The hub's models name tokenizer classes that transformers 4 has too.
    for path in folder.glob("**/tokenizer_config.json"):
        older = {"tokenizer_class": "PreTrainedTokenizerFast"}
        changes = WHISPER_TOKENIZER if path.parent.name == "whisper" else older
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return folder


@pytest.fixture
def recipe(site, installed, monkeypatch):
    """By its heading."""
    monkeypatch.chdir(site)
    return lambda heading: Recipe(heading, installed / "venv/bin/python")

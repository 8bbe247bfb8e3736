"""Sources that cannot be exported, and code that a source brings."""

import json
import os

import pytest
import safetensors.torch
import torch
import transformers
from transformers import dynamic_module_utils

import onnxq
from onnxq import InputError, OnnxqWarning
from onnxq.exporting import folder
from onnxq.model.tokenizer import load_tokenizer
from tests.exporting.helpers import assert_close
from tests.exporting.mock_hub import files_in
from tests.hub_models import save_tiny_model

REMOTE_CODE = """
import pathlib, torch, transformers
pathlib.Path({marker!r}).touch()

class ToyConfig(transformers.PreTrainedConfig):
    model_type = "toy"
    vocab_size = 10

class ToyModel(transformers.PreTrainedModel):
    config_class = ToyConfig

    def __init__(self, config):
        super().__init__(config)
        self.table = torch.nn.Embedding(10, 4)
        self.post_init()

    def forward(self, input_ids, **options):
        return {{"last_hidden_state": self.table(input_ids)}}
"""


def edit_config(source, **changes):
    path = source / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "unheard_of"}, "unsupported architecture 'unheard_of'"),
        ({"architectures": ["UnheardOfModel"]}, "unsupported architecture 'UnheardOfModel'"),
        ({"architectures": ["Wav2Vec2Model"]}, "reads input_values"),
        ({"model_type": "deepseek_v32", "num_key_value_heads": 4}, "indexed_attention layers"),
        ({"model_type": None}, "no model_type"),
        ({"num_hidden_layers": 3}, "lacks 9 of its weights"),
        ({"intermediate_size": 96}, "the config says"),
    ],
)
def test_a_bad_config_is_named(tmp_path, changes, message):
    save_tiny_model(tmp_path / "in", "llama")
    edit_config(tmp_path / "in", **changes)
    with pytest.raises(InputError, match=message):
        onnxq.export(tmp_path / "in", tmp_path / "out")
    assert os.listdir(tmp_path) == ["in"]


def test_bad_paths_are_named(tmp_path):
    source, output = tmp_path / "in", tmp_path / "out"
    save_tiny_model(source, "llama")
    (source / "model.safetensors").write_bytes(b"cut short")
    for arguments, message in (
        ((tmp_path / "nowhere", output), "no such file or folder"),
        ((tmp_path, output), "no config.json"),
        ((source / "config.json", output), "is a file"),
        ((source, source / "config.json" / "out"), "not a folder"),
        ((source, output), "cannot load the weights"),
    ):
        with pytest.raises(InputError, match=message):
            onnxq.export(*arguments)


def test_remote_code_runs_only_on_request(tmp_path, monkeypatch):
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    marker, source = tmp_path / "ran", tmp_path / "in"
    source.mkdir()
    (source / "toy.py").write_text(REMOTE_CODE.format(marker=str(marker)))
    classes = {"AutoConfig": "toy.ToyConfig", "AutoModel": "toy.ToyModel"}
    (source / "config.json").write_text(json.dumps({"model_type": "toy", "auto_map": classes}))
    safetensors.torch.save_file({"table.weight": torch.randn(10, 4)}, source / "model.safetensors")

    with pytest.raises(InputError, match="--trust-remote-code"):
        onnxq.export(source, tmp_path / "out")
    assert not marker.exists()
    result = onnxq.export(source, tmp_path / "out", trust_remote_code=True)
    assert marker.exists() and result["architecture"] == "ToyModel"


def test_a_renamed_export_keeps_its_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(folder, "_EXTERNAL_FROM", 0)
    x = torch.ones(2, 32)
    layers = {name: torch.nn.Linear(32, 32) for name in ("first.onnx", "model.onnx")}
    onnxq.export(layers["first.onnx"], tmp_path, x)
    (tmp_path / "model.onnx").rename(tmp_path / "first.onnx")
    with pytest.warns(OnnxqWarning, match="holds the weights of first.onnx"):
        result = onnxq.export(layers["model.onnx"], tmp_path, x)
    assert result["files"] == ["model.onnx", "model.onnx.2.data"]
    for name, layer in layers.items():
        (actual,) = onnxq.session(tmp_path / name).run(None, {"input": x.numpy()})
        assert_close(actual, layer(x).detach(), "float32")


def test_the_sources_own_files_arrive_byte_for_byte_and_nothing_else(tmp_path):
    source, output = tmp_path / "in", tmp_path / "out"
    (source / "1_Pooling").mkdir(parents=True)
    transformers.BertConfig(vocab_size=6).save_pretrained(source)
    modules = [{"type": "Transformer", "path": ""}, {"type": "Pooling", "path": "1_Pooling"}]
    own = {
        "vocab.txt": b"[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nword\n",
        "tokenizer_config.json": b'{ "chat_template":"{{ messages }}"}\r\n',
        "modules.json": json.dumps(modules).encode(),
        "1_Pooling/config.json": b"{}",
        "LICENSE": b"\xa9 terms",
    }
    for name, content in (own | {".env": b"", "model.safetensors": b"", "README.md": b""}).items():
        (source / name).write_bytes(content)
    output.mkdir()
    (output / "README.md").write_text("the user's notes")
    (output / "chat_template.jinja").write_text("another model's")
    (scratch := tmp_path / "scratch").mkdir()

    with pytest.warns(OnnxqWarning) as caught:
        folder.copy_own_files(str(source), None, scratch, output, False)
    kept, stale = (str(warning.message) for warning in caught.list)
    assert "README.md" in kept and "chat_template.jinja" in stale
    staged = files_in(scratch)
    assert set(staged) == {*own, "config.json", "tokenizer.json"}
    assert {name: staged[name] for name in own} == own
    assert load_tokenizer(scratch).encode("Word").ids == [2, 5, 3]


def test_what_is_left_out_is_named(tmp_path):
    source = tmp_path / "in"
    save_tiny_model(source, "llama", num_hidden_layers=2)
    edit_config(source, num_hidden_layers=0)
    with pytest.warns(OnnxqWarning, match=r"leaves out .*model\.layers\.0, model\.layers\.1"):
        onnxq.export(source, tmp_path / "out", cache=False)

    both = torch.nn.ModuleDict({"text": torch.nn.Linear(2, 2), "vision": torch.nn.Linear(2, 2)})
    both.forward = lambda x: both["text"](x)
    with pytest.warns(OnnxqWarning, match="leaves out vision,"):
        assert onnxq.export(both, tmp_path / "both", torch.ones(3, 2))["left_out"] == ["vision"]

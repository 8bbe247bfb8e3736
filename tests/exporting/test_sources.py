"""Sources that cannot be exported, and code that a source brings."""

import http.server
import json
import os
import subprocess
import sys
import threading

import pytest
import safetensors.torch
import torch
from transformers import dynamic_module_utils

import onnxq
from onnxq import InputError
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


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "unheard_of"}, "unsupported architecture 'unheard_of'"),
        ({"architectures": ["UnheardOfModel"]}, "unsupported architecture 'UnheardOfModel'"),
        ({"model_type": "t5", "is_encoder_decoder": True}, "encoder-decoder"),
        ({"architectures": ["Wav2Vec2Model"]}, "reads input_values"),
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
        ((source, source / "config.json" / "out"), "must be a folder"),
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


class EmptyHub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(401)
        self.send_header("X-Error-Code", "RepoNotFound")
        self.end_headers()


@pytest.mark.parametrize(("offline", "message"), [("0", "Check the id"), ("1", "be reached")])
def test_an_unknown_id_and_no_network_are_told_apart(tmp_path, offline, message):
    with http.server.HTTPServer(("127.0.0.1", 0), EmptyHub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        environment = os.environ | {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HOME": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": offline,
            "no_proxy": "127.0.0.1",
        }
        command = [sys.executable, "-m", "onnxq", "export", "no/model", "-o", tmp_path / "out"]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        hub.shutdown()
    assert done.returncode == 2
    assert message in done.stderr and "Traceback" not in done.stderr

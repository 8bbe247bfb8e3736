"""Hub ids, against a stand-in for the hub on this machine."""

import json
import os
import socket
import subprocess
import sys

import pytest

import onnxq
from onnxq import InputError
from tests.exporting.checkpoints.build import save_checkpoint
from tests.exporting.helpers import assert_same_logits
from tests.exporting.mock_hub import files_in, serving


def export(port, folder, *arguments, offline="0"):
    environment = os.environ | {
        "HF_ENDPOINT": f"http://127.0.0.1:{port}",
        "HF_HOME": str(folder / "cache"),
        "HF_HUB_OFFLINE": offline,
        "no_proxy": "127.0.0.1",
    }
    command = [sys.executable, "-m", "onnxq", "export", *arguments, "-o", folder / "out", "--json"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert "Traceback" not in done.stderr
    return done.returncode, json.loads(done.stdout)


def test_a_revision_whose_weights_have_autogptqs_name(tmp_path):
    model, _ = save_checkpoint(tmp_path / "in", "gptq")
    files = files_in(tmp_path / "in")
    files["gptq_model-4bit-32g.safetensors"] = files.pop("model.safetensors")
    with serving({"a/b": files}, "v2") as hub:
        code, result = export(hub.server_port, tmp_path, "a/b", "--revision", "v2")
    assert code == 0, result
    assert_same_logits(onnxq.session(result["output"]), model, "float32")


@pytest.mark.parametrize(
    ("arguments", "offline", "message"),
    [
        (["no/model"], "0", "Check the id"),
        (["a/b", "--revision", "v3"], "0", "has no revision 'v3'"),
        (["a/b"], "1", "cannot be reached"),
    ],
)
def test_what_is_missing_is_named(tmp_path, arguments, offline, message):
    with serving({"a/b": {}}, "v2") as hub:
        code, result = export(hub.server_port, tmp_path, *arguments, offline=offline)
    assert code == 2 and message in result["error"]


def test_a_hub_that_never_answers_is_asked_once(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        code, result = export(silent.getsockname()[1], tmp_path, "a/b")
        assert code == 2 and "cannot be reached" in result["error"]
        silent.setblocking(False)
        silent.accept()[0].close()
        with pytest.raises(BlockingIOError):
            silent.accept()


def test_a_folder_has_no_revisions(tmp_path):
    with pytest.raises(InputError, match="goes with a plain hub id"):
        onnxq.export(tmp_path, tmp_path / "out", revision="v2")

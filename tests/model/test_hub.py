"""A file of a hub repository counts as absent only if the hub has said so."""

import time

import huggingface_hub
import pytest
from huggingface_hub import constants
from huggingface_hub.utils import _cache_assets

from onnxq import InputError
from onnxq.model import hub
from onnxq.model.config_files import find_file, own_files
from tests.exporting.mock_hub import COMMIT, CUT_SHORT, HANG_UP, NO_HEADERS, serving

TEMPLATE = "chat_template.jinja"
FILES = {"config.json": b"{}", TEMPLATE: b"{{ messages }}", "model.safetensors": b"weights"}
FILES |= {"additional_chat_templates/tools.jinja": b"{{ tools }}", "LICENSE": b"terms"}


@pytest.fixture(params=["hub", "mirror"])
def server(request, tmp_path, monkeypatch):
    with serving({"a/b": FILES}, is_mirror=request.param == "mirror") as server:
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        for name, value in {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(_cache_assets, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
        monkeypatch.setattr(time, "sleep", lambda _: None)  # the client's pauses between tries
        hub._answers.cache_clear()
        yield server
    hub._answers.cache_clear()


def go_offline(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub._answers.cache_clear()


def test_no_failure_passes_for_absence(server):
    find_file("a/b", "config.json")
    for fault in (400, 401, 403, 408, 429, 500, 502, 503, 504, HANG_UP, NO_HEADERS, CUT_SHORT):
        server.faults[TEMPLATE] = fault
        with pytest.raises(InputError, match=f"cannot get {TEMPLATE} of a/b"):
            find_file("a/b", TEMPLATE)
    server.faults.clear()
    assert find_file("a/b", TEMPLATE).read_bytes() == FILES[TEMPLATE]


def test_a_404_is_absence_but_a_wrong_id_is_named(server):
    assert find_file("a/b", "modules.json") is None
    with pytest.raises(InputError, match="Check the id"):
        find_file("a/c", "modules.json")
    with pytest.raises(InputError, match="nor a valid hub id"):
        find_file("a/b--c", "modules.json")


def test_offline_the_cache_answers_only_what_it_knows(server, monkeypatch):
    snapshot = find_file("a/b", "config.json").parent
    assert find_file("a/b", "modules.json") is None
    go_offline(monkeypatch)
    assert find_file("a/b", "config.json") and find_file("a/b", "modules.json") is None
    with pytest.raises(InputError, match=f"{TEMPLATE}.*cannot be reached") as refusal:
        find_file("a/b", TEMPLATE)
    advised = str(refusal.value).rpartition("give its folder ")[2]
    assert own_files(advised) == {"config.json": snapshot / "config.json"}


def test_the_models_own_files_are_the_same_offline(server, monkeypatch):
    unlisted = {"additional_chat_templates/tools.jinja"} if server.is_mirror else set()
    online = own_files("a/b")
    assert set(online) == set(FILES) - {"model.safetensors"} - unlisted
    go_offline(monkeypatch)
    assert own_files("a/b") == online


@pytest.mark.parametrize("server", ["hub"], indirect=True)
def test_a_whole_download_knows_what_it_skipped(server, monkeypatch):
    huggingface_hub.snapshot_download("a/b", revision=COMMIT, allow_patterns="*.json")
    go_offline(monkeypatch)
    assert find_file(f"a/b@{COMMIT}", "modules.json") is None
    with pytest.raises(InputError, match=TEMPLATE):
        find_file(f"a/b@{COMMIT}", TEMPLATE)


def test_a_failed_listing_is_not_an_empty_one(server):
    server.faults["listing"] = 503
    with pytest.raises(InputError, match=r"cannot list.*503"):
        own_files("a/b")

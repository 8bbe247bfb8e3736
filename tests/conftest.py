"""Fixtures that several folders share. torch and onnx load only for the tests that ask for them."""

import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from onnxq.running import driver


def _export_llama(folder, **config):
    from models.export import export
    from models.llama import Config, Llama

    return export(Llama(Config(**config)), folder)


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """The small Llama's file. Tests must not write beside it."""
    return _export_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def tied_llama(tmp_path_factory):
    """The same, with one matrix for the embedding and the head."""
    return _export_llama(tmp_path_factory.mktemp("llama"), tied=True)


@pytest.fixture(scope="session")
def texts(tmp_path_factory):
    """One text to calibrate on, and another to measure on."""
    from tests.samples import prose

    folder = tmp_path_factory.mktemp("texts")
    (folder / "train.txt").write_text(prose(60))
    (folder / "test.txt").write_text(prose(20, seed=1))
    return folder / "train.txt", folder / "test.txt"


@pytest.fixture(scope="session")
def fake_driver_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("driver") / "libfake.so"
    source = Path(__file__).parent / "running" / "fake_driver.c"
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", path], check=True)
    return path


@pytest.fixture
def fake_driver(fake_driver_file, monkeypatch):
    monkeypatch.setattr(driver, "DRIVER", str(fake_driver_file))


@pytest.fixture
def no_driver(monkeypatch, tmp_path):
    monkeypatch.setattr(driver, "DRIVER", str(tmp_path / "libcuda.so.1"))


@pytest.fixture(scope="session", autouse=True)
def _plain_int4():
    """A rewrite in a test is plain INT4 and unchecked, unless it has a limit or asks for `checked`.

    Otherwise the check would mend the very faults that tests of the passes look for.
    """
    from onnxq.rewriter import rewriting

    real = rewriting._rewrite

    def plain(source, output, settings, *rest, dry_run, check):
        settings = replace(settings, chooses_widths=False)
        return real(source, output, settings, *rest, dry_run=dry_run, check=bool(settings.limits))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rewriting, "_rewrite", plain)
        yield real


@pytest.fixture
def checked(_plain_int4, monkeypatch):
    """`rewrite` as users have it: it checks its result, and chooses widths."""
    monkeypatch.setattr("onnxq.rewriter.rewriting._rewrite", _plain_int4)

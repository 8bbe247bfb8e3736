import pytest

from models.export import export
from models.llama import Llama
from tests.accuracy.graphs import prose


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return export(Llama(), tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def texts(tmp_path_factory):
    """One text to calibrate on, and another to measure on."""
    folder = tmp_path_factory.mktemp("texts")
    (folder / "train.txt").write_text(prose(60))
    (folder / "test.txt").write_text(prose(20, seed=1))
    return folder / "train.txt", folder / "test.txt"

import pytest

from models.export import export
from models.llama import Config, Llama


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """The small Llama's file. Tests must not write beside it."""
    return export(Llama(Config(tied=True)), tmp_path_factory.mktemp("llama"))

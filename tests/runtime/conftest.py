import subprocess
from pathlib import Path

import pytest

from onnxq.kernels import driver


@pytest.fixture(scope="session")
def fake_driver_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("driver") / "libfake.so"
    source = Path(__file__).with_name("fake_driver.c")
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", path], check=True)
    return path


@pytest.fixture
def fake_driver(fake_driver_file, monkeypatch):
    monkeypatch.setattr(driver, "DRIVER", str(fake_driver_file))


@pytest.fixture
def no_driver(monkeypatch, tmp_path):
    monkeypatch.setattr(driver, "DRIVER", str(tmp_path / "libcuda.so.1"))

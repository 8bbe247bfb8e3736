"""The build asks pip for nvcc only on a machine that wants CUDA and has no toolkit."""

import os
import sys

import pytest

from custom_ops.backend import onnxq_build


@pytest.fixture
def machine(monkeypatch, tmp_path):
    def prepare(*, driver, nvcc=None, mode=None):
        for name in ("ONNXQ_CUDA", "CUDACXX", "CUDAFLAGS", "CUDA_HOME", "CUDA_PATH"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("PATH", str(tmp_path))
        monkeypatch.setattr(sys, "path", [str(tmp_path)])
        monkeypatch.setattr(onnxq_build, "_has_driver", lambda: driver)
        monkeypatch.setattr(onnxq_build.scikit_build, "get_requires_for_build_wheel", lambda _: [])
        if mode:
            monkeypatch.setenv("ONNXQ_CUDA", mode)
        if nvcc:
            (tmp_path / "nvcc").write_text(f"#!/bin/sh\necho 'Cuda tools, release {nvcc}, V1'")
            os.chmod(tmp_path / "nvcc", 0o755)

    return prepare


@pytest.mark.parametrize(
    ("found", "builds"),
    [
        ({"driver": False}, "OFF"),
        ({"driver": False, "nvcc": "11.5"}, "OFF"),
        ({"driver": True, "nvcc": "13.0", "mode": "off"}, "OFF"),
        ({"driver": False, "nvcc": "12.4"}, "ON"),
        ({"driver": True, "nvcc": "13.0"}, "ON"),
    ],
)
def test_nothing_is_downloaded(machine, found, builds):
    machine(**found)
    assert onnxq_build.get_requires_for_build_wheel() == []
    assert onnxq_build.cuda_environment(None)["ONNXQ_CUDA"] == builds


@pytest.mark.parametrize(
    "found", [{"driver": True}, {"driver": True, "nvcc": "11.5"}, {"driver": False, "mode": "ON"}]
)
def test_nvcc_comes_from_pip(machine, found, tmp_path):
    machine(**found)
    assert onnxq_build.get_requires_for_build_wheel() == [onnxq_build.NVCC_FROM_PIP]
    assert onnxq_build.get_requires_for_build_wheel({"cmake.define.ONNXQ_CUDA": "OFF"}) == []
    with pytest.raises(SystemExit, match="need nvcc"):
        onnxq_build.cuda_environment(None)
    root = tmp_path / "nvidia" / "cu13"
    (root / "bin").mkdir(parents=True)
    (root / "bin" / "nvcc").touch()
    assert onnxq_build.cuda_environment(None) == {
        "ONNXQ_CUDA": "ON",
        "CUDACXX": f"{root}/bin/nvcc",
        "CUDAFLAGS": f"-L{root}/lib",
    }

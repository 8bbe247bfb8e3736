"""scikit-build-core's backend, taught to bring nvcc to a machine with a GPU and no toolkit.

ONNXQ_CUDA is ON, OFF or AUTO. With AUTO, the default, the CUDA kernels are built where there is a
toolkit or a driver. A machine with neither downloads nothing.
"""

import ctypes
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from scikit_build_core import build as scikit_build
from scikit_build_core.build import (  # noqa: F401 (the hooks that need no change)
    build_sdist,
    get_requires_for_build_sdist,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

# The oldest CUDA 13, so that any driver which runs onnxruntime-gpu can also compile our PTX.
NVCC_FROM_PIP = "cuda-toolkit[nvcc,cudart,cccl,crt,nvvm]==13.0.*"
_OLDEST_TOOLKIT = 12

Settings = dict[str, Any] | None


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:
    return scikit_build.get_requires_for_build_wheel(config_settings) + _nvcc(config_settings)


def get_requires_for_build_editable(config_settings: Settings = None) -> list[str]:
    return scikit_build.get_requires_for_build_editable(config_settings) + _nvcc(config_settings)


def build_wheel(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    os.environ.update(cuda_environment(config_settings))
    return scikit_build.build_wheel(wheel_directory, config_settings, metadata_directory)


def build_editable(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    os.environ.update(cuda_environment(config_settings))
    return scikit_build.build_editable(wheel_directory, config_settings, metadata_directory)


def cuda_environment(settings: Settings) -> dict[str, str]:
    """What tells CMake whether to build for CUDA, and with which compiler."""
    if not _wants_cuda(settings):
        return {"ONNXQ_CUDA": "OFF"}
    if nvcc := _toolkit():
        return {"ONNXQ_CUDA": "ON", "CUDACXX": nvcc}
    for root in (Path(folder, "nvidia", "cu13") for folder in sys.path):
        if (root / "bin" / "nvcc").is_file():
            # nvcc looks for its libraries in lib64, and the wheels put them in lib.
            flags = f"{os.environ.get('CUDAFLAGS', '')} {shlex.quote(f'-L{root}/lib')}"
            return {"ONNXQ_CUDA": "ON", "CUDACXX": f"{root}/bin/nvcc", "CUDAFLAGS": flags.strip()}
    raise SystemExit(
        f"onnxq: the CUDA kernels need nvcc. Install '{NVCC_FROM_PIP}', or set ONNXQ_CUDA=OFF."
    )


def _nvcc(settings: Settings) -> list[str]:
    return [NVCC_FROM_PIP] if _wants_cuda(settings) and not _toolkit() else []


def _wants_cuda(settings: Settings) -> bool:
    defined = (settings or {}).get("cmake.define.ONNXQ_CUDA")
    mode = str(defined or os.environ.get("ONNXQ_CUDA") or "AUTO").upper()
    if mode == "AUTO":
        return _has_driver() or _toolkit() is not None
    if mode not in ("ON", "1", "OFF", "0"):
        raise SystemExit(f"onnxq: ONNXQ_CUDA must be ON, OFF or AUTO; got {mode}")
    return mode in ("ON", "1")


def _has_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def _toolkit() -> str | None:
    """An installed nvcc that is new enough."""
    homes = [os.environ[name] for name in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(name)]
    for name in (os.environ.get("CUDACXX"), "nvcc", *(f"{home}/bin/nvcc" for home in homes)):
        if name and (nvcc := shutil.which(name)):
            banner = subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout
            release = re.search(r"release (\d+)", banner)
            if release and int(release[1]) >= _OLDEST_TOOLKIT:
                return nvcc
    return None

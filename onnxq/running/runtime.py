"""Find the op library, and open ONNX Runtime sessions that have it."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakKeyDictionary

import onnxq
from onnxq.errors import CheckFailed, InputError, plain, require, suggestion

if TYPE_CHECKING:
    import numpy as np
    import onnx
    import onnxruntime

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_SHORT_NAMES = {"cpu": CPU, "cuda": CUDA}
_LIBRARY = {"darwin": "libonnxq.dylib", "win32": "onnxq.dll"}.get(sys.platform, "libonnxq.so")
_NO_MEMORY = re.compile(r"bad_alloc|Failed to allocate memory|out of memory")
_FATAL, _UNSET = 4, -1  # levels of ONNX Runtime's log
_OUR_ERRORS = (InputError, CheckFailed, MemoryError)
_files: WeakKeyDictionary[Any, str] = WeakKeyDictionary()

Provider = str | tuple[str, Mapping[str, Any]]


class Device(NamedTuple):
    kind: str  # "cpu" or "cuda"
    number: int


def library_path() -> str:
    """The path to give `SessionOptions.register_custom_ops_library`; ONNXQ_LIBRARY overrides it."""
    if chosen := os.environ.get("ONNXQ_LIBRARY"):
        if not os.path.isfile(chosen):
            raise InputError(f"ONNXQ_LIBRARY names {chosen}, which is not a file")
        return os.path.abspath(chosen)
    # An editable install, or a checkout that hides the installed package, has it in site-packages.
    for package in (*onnxq.__path__, *(os.path.join(folder, "onnxq") for folder in sys.path)):
        if os.path.isfile(path := Path(package, "lib", _LIBRARY)):
            return os.path.abspath(path)
    raise InputError('the op library is not built. In the checkout, run: pip install ".[cpu]"')


def session(
    model: str | os.PathLike[str] | onnx.ModelProto | bytes,
    providers: Provider | Sequence[Provider] | None = None,
    *,
    threads: int | None = None,
    options: onnxruntime.SessionOptions | None = None,
) -> onnxruntime.InferenceSession:
    """An ONNX Runtime session with the op library registered.

    `providers` takes ONNX Runtime's names, or "cpu" (the default) and "cuda", each alone or paired
    with its options. A provider that cannot be had is an error, never a silent run on the CPU.
    """
    wanted = provider_options(providers)
    ort = require("onnxruntime", "gpu" if CUDA in wanted else "cpu")
    if CUDA in wanted:
        _prepare_cuda(ort, int(wanted[CUDA].get("device_id", 0)))
    for name in wanted:
        if name not in (available := ort.get_available_providers()):
            hint = suggestion(name, [*_SHORT_NAMES, *available])
            raise InputError(f"this ONNX Runtime has no provider '{name}'.{hint}")
    options = options or ort.SessionOptions()
    if options.log_severity_level == _UNSET:
        # The log prints a model's names raw, control characters and all. Errors are raised anyway.
        options.log_severity_level = _FATAL
    if threads is not None:
        options.intra_op_num_threads = checked_threads(threads)
    source, library = _source(model), library_path()
    name = source if isinstance(source, str) else "the model"
    with ort_errors(f"ONNX Runtime cannot load {name}"):
        options.register_custom_ops_library(library)
        opened = ort.InferenceSession(source, options, list(wanted.items()), enable_fallback=False)
    opened.disable_fallback()
    if lost := [name for name in wanted if name not in opened.get_providers()]:
        raise InputError(f"{lost[0]} did not start; ONNX Runtime's log, above, has the cause")
    if isinstance(source, str):
        _files[opened] = os.path.abspath(source)
    return opened


def session_options() -> onnxruntime.SessionOptions:
    """New options with the op library registered, for a library that opens its own session."""
    options, library = require("onnxruntime", "cpu").SessionOptions(), library_path()
    with ort_errors(f"ONNX Runtime cannot load {library}"):
        options.register_custom_ops_library(library)
    return options


def checked_threads(threads: int) -> int:
    if not 0 <= threads <= 4096:
        raise InputError(f"threads must be from 1 to 4096, or 0 for every core; got {threads}")
    return threads


def is_session(model: object) -> bool:
    ort = sys.modules.get("onnxruntime")  # there is no session before that is imported
    return ort is not None and isinstance(model, ort.InferenceSession)


def file_of(opened: onnxruntime.InferenceSession) -> str | None:
    """The file that `session` opened it from. A session itself has no public way back to that."""
    return _files.get(opened)


def device_of(opened: onnxruntime.InferenceSession) -> Device:
    """Where the session's tensors can stay between runs."""
    if CUDA not in opened.get_providers():
        return Device("cpu", 0)
    return Device("cuda", int(opened.get_provider_options()[CUDA].get("device_id", 0)))


def is_native(dtype: np.dtype) -> bool:
    """ONNX Runtime does not recognise bfloat16 and the like in an array."""
    return dtype.isbuiltin == 1


def host_value(array: np.ndarray) -> onnxruntime.OrtValue:
    """An OrtValue that shares the array's memory."""
    from onnx.helper import np_dtype_to_tensor_dtype

    value = require("onnxruntime", "cpu").OrtValue
    if is_native(array.dtype):
        return value.ortvalue_from_numpy(array)
    raw = array.view(f"u{array.itemsize}")
    return value.ortvalue_from_numpy_with_onnx_type(raw, np_dtype_to_tensor_dtype(array.dtype))


class ort_errors:
    """Turn an error of ONNX Runtime into an InputError that reads "`what`: the cause".

    A class, since a generator costs several times as much, and this surrounds each decoding step.
    """

    def __init__(self, what: str) -> None:
        self._what = what

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        # ONNX Runtime's errors share no narrower base than Exception.
        if isinstance(error, Exception) and not isinstance(error, _OUR_ERRORS):
            # Not chained, as a traceback would print the raw text.
            message = f"{plain(self._what)}: {error_text(error)}"
            raise (MemoryError if _NO_MEMORY.search(message) else InputError)(message) from None


def quiet_run_options(graph_id: int = -1) -> onnxruntime.RunOptions:
    """A run's failure is then reported once, as an exception, and not in the log as well.

    In a session that captures CUDA graphs, runs with one `graph_id` share a capture; -1 has none.
    """
    options = require("onnxruntime", "cpu").RunOptions()
    options.log_severity_level = _FATAL
    options.add_run_config_entry("gpu_graph_id", str(graph_id))
    return options


def error_text(error: Exception) -> str:
    """An error of ONNX Runtime as one printable line, without codes and C++ source locations."""
    text = re.sub(
        r"\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from .*? failed:", "", str(error)
    )
    text = re.sub(r"/\S+\.(?:cc|h):\d+ .*?\)(?: const)?(?: \[with .*?\])? ", "", text)
    return plain(" ".join(text.split()))


def installed_versions(*packages: str) -> dict[str, str]:
    """The versions of those packages that are installed, without importing any."""
    return {name: wheel.version for name in packages for wheel in metadata.distributions(name=name)}


def cuda_obstacles(device: int = 0) -> list[str]:
    """Each reason why a session could not run our ops on CUDA here."""
    from onnxq.running.binding import Library
    from onnxq.running.driver import Gpu

    obstacles = []
    try:
        Gpu(device)
    except InputError as error:
        obstacles.append(str(error))
    if len(installed_versions("onnxruntime", "onnxruntime-gpu")) > 1:
        obstacles.append(
            "both onnxruntime and onnxruntime-gpu are installed, and they overwrite each other "
            "(uninstall both, then install onnxq's 'gpu' extra)"
        )
    elif CUDA not in require("onnxruntime", "gpu").get_available_providers():
        obstacles.append(
            "onnxruntime is the CPU wheel (uninstall it, then install onnxq's 'gpu' extra)"
        )
    if not Library(library_path()).cuda_architectures():
        obstacles.append(
            "the op library was built without CUDA (reinstall onnxq with ONNXQ_CUDA=ON)"
        )
    return obstacles


def _prepare_cuda(ort: Any, device: int) -> None:
    from onnxq.running import cuda_verdict  # which a session on the CPU need not wait for

    if obstacles := cuda_obstacles(device):
        raise InputError(f"CUDA cannot be used: {'; '.join(obstacles)}")
    if hasattr(ort, "preload_dlls"):  # pip puts cuBLAS and cuDNN where the loader does not look
        with redirect_stdout(sys.stderr):
            ort.preload_dlls()
    cuda_verdict.enforce(library_path(), device)


def provider_options(providers: Any) -> dict[str, dict[str, Any]]:
    """Each provider's options by its full name, from any form that `session` takes."""
    one_pair = (
        isinstance(providers, tuple) and len(providers) == 2 and isinstance(providers[1], Mapping)
    )
    listed = [providers] if isinstance(providers, str) or one_pair else providers or [CPU]
    pairs: Any = ((entry, {}) if isinstance(entry, str) else entry for entry in listed)
    return {_SHORT_NAMES.get(name.lower(), name): dict(options) for name, options in pairs}


def _source(model: Any) -> str | bytes:
    if isinstance(model, bytes):
        return model
    if not isinstance(model, str | os.PathLike):
        return model.SerializeToString()
    if os.path.isfile(model):
        return os.fspath(model)
    from onnxq.graph.locate import find_model_file

    return str(find_model_file(model, rewritten=True))

"""Open a session of an edited graph, whose weights stay in their files."""

import os
from pathlib import Path
from typing import Any

import onnx

from onnxq.decoding.capture import SLICE_FUSION
from onnxq.decoding.chains import chain_nodes
from onnxq.decoding.memory import turn_at
from onnxq.errors import require
from onnxq.graph import storage
from onnxq.running import runtime


def open_session(
    proto: onnx.ModelProto, provider: runtime.Provider, threads: int | None, *, once: bool = False
) -> Any:
    """A session of a loaded model's proto, which is changed to find its weights and to chain.

    `once` is for a graph that runs once a text, such as an encoder. Each session has threads of its
    own, which would go on spinning after its run, on the cores that the next session needs.
    """
    options = require("onnxruntime", "cpu").SessionOptions()
    if once:
        options.add_session_config_entry("session.force_spinning_stop", "1")
    if folder := _locate_weights(proto):
        key = "session.model_external_initializers_file_folder_path"
        options.add_session_config_entry(key, str(folder))
    providers = list(runtime.provider_options(provider))
    if providers == [runtime.CPU]:
        chain_nodes(proto.graph)
    is_cuda = runtime.CUDA in providers
    if is_cuda:
        options.add_session_config_entry("optimization.disable_specified_optimizers", SLICE_FUSION)
    with turn_at("cuda" if is_cuda else "cpu"):
        return runtime.session(proto, provider, threads=threads, options=options)


def _locate_weights(model: onnx.ModelProto) -> Path | None:
    """Turn a loaded model's absolute data locations into ones relative to the folder returned.

    ONNX Runtime refuses a link that leads out of that folder, as those of a hub's cache do.
    """
    files: dict[str, list[onnx.TensorProto]] = {}
    for tensor, may_be_external in storage.stored_tensors(model):
        if storage.is_external(tensor) and not may_be_external:
            storage.hold_inline(tensor)
        elif storage.is_external(tensor):
            files.setdefault(storage.extent(tensor).location, []).append(tensor)
    paths = {
        location: Path(os.fsdecode(location.encode("latin-1"))).resolve() for location in files
    }
    if not paths:
        return None
    folder = Path(os.path.commonpath([path.parent for path in paths.values()]))
    for location, tensors in files.items():
        relative = paths[location].relative_to(folder).as_posix()
        for tensor in tensors:
            storage.point_at(tensor, storage.extent(tensor)._replace(location=relative))
    return folder

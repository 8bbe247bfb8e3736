"""`onnxq export`: load → trace → write → check against torch. See docs/export.md."""

import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from onnxq.errors import InputError, check_choice, require
from onnxq.exporting.adapters import find_adapter
from onnxq.model.config_files import read_config
from onnxq.model.hub import is_hub_id
from onnxq.rewriter.targets import TARGETS


def export(
    source: Any,
    output: str | os.PathLike[str],
    example_inputs: Any = None,
    *,
    dtype: str = "float32",
    cache: bool = True,
    text_only: bool = False,
    dynamic_axes: Mapping[str, Mapping[int, str]] | None = None,
    target: str | None = None,
    compute: str | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> dict[str, Any]:
    """Write a model into the folder `output`, check it against torch, and return what was written.

    `source` is a Hugging Face id, folder or loaded model, or any torch module with
    `example_inputs` (a tensor, a tuple or a dict). A LoRA adapter is merged into its base model.
    `text_only` applies to vision-language models, `target` and `compute` to 4-bit checkpoints, and
    `revision` to a hub id. If the check fails, `CheckFailed` is raised and nothing is written.
    """
    started = time.perf_counter()
    check_choice("dtype", dtype, ("float32", "float16"))
    check_choice("target", target or "onnxq", TARGETS)
    check_choice("compute", compute or "float", ("float", "int8"))
    if target and compute and not TARGETS[target].HAS_MATMUL:
        raise InputError(f"--compute does not go with --target {target}, where the runtime decides")
    if dynamic_axes is not None and example_inputs is None:
        raise InputError("dynamic_axes goes with example_inputs")
    if revision is not None:
        source = _at_revision(source, revision)
    adapter = None
    if isinstance(source, str | os.PathLike):
        if example_inputs is not None:
            raise InputError("example_inputs goes with a torch module, not with a folder or id")
        # A Path is never a hub id.
        source = source if isinstance(source, str) else os.path.abspath(source)
        # A wrong id or a missing network shows here, before the slow import of torch.
        if os.path.isfile(source):
            raise InputError(f"{source} is a file; give a model's folder or its hub id")
        read_config(source, "config.json")  # brings the hub's cache up to date
        if adapter := find_adapter(source):
            source = adapter.base
        _check_config(source)

    require("onnxruntime", "cpu")
    for module in ("torch", "transformers", "onnxscript", "safetensors"):
        require(module, "export")
    from onnxq.exporting.pipeline import Request, run

    axes = None if dynamic_axes is None else dict(dynamic_axes)
    request = Request(
        source,
        adapter,
        Path(output),
        example_inputs,
        dtype,
        cache,
        text_only,
        axes,
        target,
        compute,
        trust_remote_code,
    )
    return run(request) | {"seconds": time.perf_counter() - started}


def _at_revision(source: Any, revision: str) -> str:
    if not is_hub_id(source) or "@" in source:
        raise InputError("--revision goes with a plain hub id, not with a folder or a module")
    if not is_hub_id(f"{source}@{revision}"):
        raise InputError(f"--revision must name a branch, tag or commit; got {revision!r}")
    return f"{source}@{revision}"


def _check_config(source: str) -> None:
    config = read_config(source, "config.json")
    if not isinstance(config.get("model_type"), str):
        lack = "model_type in its config.json" if config else "config.json"
        raise InputError(f"{source} has no {lack}, so it is not a Hugging Face model")

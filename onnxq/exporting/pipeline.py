"""The steps of an export, in order."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir
import onnxruntime
import torch
import transformers

from onnxq.errors import InputError, warn
from onnxq.exporting import checking, folder, modules, pretrained, source
from onnxq.exporting.quiet import no_library_warnings
from onnxq.exporting.subject import Subject
from onnxq.exporting.substitutes import FUSED_OPSET, substituted
from onnxq.exporting.tracing import PLAIN_OPSET, trace
from onnxq.terminal import progress

_FUSED_RUNTIME = (1, 24)


@dataclass(frozen=True)
class Request:
    """The arguments of `export`."""

    source: Any
    output: Path
    example_inputs: Any
    dtype: str
    cache: bool
    dynamic_axes: Any
    target: str | None
    compute: str | None
    trust_remote_code: bool


def run(request: Request) -> dict[str, Any]:
    with folder.staged(request.output) as scratch, no_library_warnings(), torch.no_grad():
        model = _load(request)
        folder.save_companions(request.source, scratch, request.output, request.trust_remote_code)
        path = scratch / folder.MODEL
        with _evaluating(model), progress("Exporting", 3) as advance:
            subject, graph = _trace(model, request)
            advance(1)
            folder.save_model(graph, path)
            advance(1)
            checks = checking.check(path, subject, checking.TOLERANCE[request.dtype])
        files = {path.name: path.stat().st_size for path in sorted(scratch.iterdir())}
    return {
        "output": str(request.output / folder.MODEL),
        "files": list(files),
        "bytes": files[folder.MODEL] + files.get(folder.DATA, 0),
        "architecture": type(model).__name__,
        "dtype": request.dtype,
        "opset": graph.opset_imports[""],
        "cache": "past_key_values.0.key" in subject.inputs,
        "inputs": list(subject.inputs),
        "outputs": subject.outputs,
        "checks": checks,
    }


def _load(request: Request) -> torch.nn.Module:
    dtype, name = getattr(torch, request.dtype), request.source
    if not isinstance(name, str):
        if not isinstance(name, torch.nn.Module):
            kind = type(name).__name__
            raise InputError(f"the source must be a hub id, a folder or a torch module; got {kind}")
        if request.example_inputs is None:
            if not isinstance(name, transformers.PreTrainedModel):
                raise InputError("a torch module needs example_inputs")
            source.check_supported(name.config, name)
        return modules.in_dtype(name, dtype)
    config = source.load_config(name, source.read_config(name), request.trust_remote_code)
    cls = source.model_class(name, config, request.trust_remote_code)
    return source.load_model(cls, name, config, dtype)


@contextmanager
def _evaluating(model: torch.nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training


def _trace(
    model: torch.nn.Module, request: Request, placeholders: Collection[str] = ()
) -> tuple[Subject, ir.Model]:
    if request.example_inputs is not None:
        dtype = getattr(torch, request.dtype)
        subject = modules.module_subject(model, request.example_inputs, request.dynamic_axes, dtype)
        return subject, trace(subject, PLAIN_OPSET)

    fused = False
    if not source.is_causal(model):
        subject = pretrained.encoder_subject(model)
    elif request.cache:
        subject, fused = pretrained.cached_subject(model), _runtime_has_attention()
    else:
        subject = pretrained.causal_subject(model)
    with substituted(model, lambda: subject.call(list(subject.inputs.values())), fused=fused):
        return subject, trace(subject, FUSED_OPSET if fused else PLAIN_OPSET, placeholders)


def _runtime_has_attention() -> bool:
    version = onnxruntime.__version__
    if tuple(map(int, version.split(".")[:2])) >= _FUSED_RUNTIME:
        return True
    warn(f"ONNX Runtime {version} is too old for fused attention, so decoding will be slower")
    return False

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

from onnxq.data.companions import companion_json
from onnxq.errors import InputError, warn
from onnxq.exporting import checking, folder, modules, pretrained, source, support
from onnxq.exporting.checkpoints import Checkpoint, recognise
from onnxq.exporting.packed import (
    PackedModel,
    dequantizing,
    load_packed,
    save_packed,
    with_float_compute,
)
from onnxq.exporting.quiet import no_library_warnings
from onnxq.exporting.subject import Subject
from onnxq.exporting.substitutes import FUSED_OPSET, substituted
from onnxq.exporting.tracing import PLAIN_OPSET, trace
from onnxq.files import staged
from onnxq.graph.output import choose_data_path, outdated_data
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
    output = request.output / folder.MODEL
    outdated: list[Path] = []
    with staged(output, outdated) as scratch, no_library_warnings(), torch.no_grad():
        model, checkpoint = _load(request)
        if not checkpoint and (request.target or request.compute):
            raise InputError(
                "--target and --compute are for 4-bit checkpoints, and this model is float. "
                "Export it, then quantize it with onnxq rewrite"
            )
        folder.save_companions(request.source, scratch, request.output, request.trust_remote_code)
        with _evaluating(model), progress("Exporting", 2) as advance:
            subject, graph = _trace(model, request, checkpoint.weights if checkpoint else ())
            advance(1)
            result = _write_and_check(graph, scratch / folder.MODEL, subject, checkpoint, request)
        # Chosen only now, as the user may have renamed the old export meanwhile.
        data = choose_data_path(output).name
        folder.name_data(scratch / folder.MODEL, data)
        outdated += outdated_data(output)
        files = {path.name: path.stat().st_size for path in sorted(scratch.iterdir())}
    return {
        "output": str(output),
        "files": list(files),
        "bytes": files[folder.MODEL] + files.get(data, 0),
        "architecture": type(model).__name__,
        "dtype": request.dtype,
        "opset": graph.opset_imports[""],
        "cache": any(name.startswith("past_key_values.") for name in subject.inputs),
        "inputs": list(subject.inputs),
        "outputs": subject.outputs,
    } | result


def _write_and_check(
    graph: ir.Model, path: Path, subject: Subject, checkpoint: PackedModel | None, request: Request
) -> dict[str, Any]:
    if checkpoint is None:
        folder.save_model(graph, path)
        return {"checkpoint": None, "checks": checking.check(path, subject, request.dtype)}
    target, compute = request.target or "onnxq", request.compute or "float"
    save_packed(graph, path, checkpoint.weights, target, compute)
    with dequantizing(checkpoint), with_float_compute(path, compute) as exact:
        checks = checking.check(exact, subject, request.dtype)
    facts = {"format": checkpoint.format, "weights": len(checkpoint.weights)}
    return {"checkpoint": facts | {"target": target, "compute": compute}, "checks": checks}


def _load(request: Request) -> tuple[torch.nn.Module, PackedModel | None]:
    dtype, name = getattr(torch, request.dtype), request.source
    if not isinstance(name, str):
        _check_module(name, request.example_inputs)
        return modules.in_dtype(name, dtype), None
    raw = companion_json(name, "config.json")
    format = recognise(name, raw)
    config = source.load_config(name, raw, request.trust_remote_code)
    cls = source.model_class(name, config, request.trust_remote_code)
    if format is None:
        return source.load_model(cls, name, config, dtype)[0], None
    checkpoint = load_packed(cls, name, config, dtype, Checkpoint(name, format))
    return checkpoint.model, checkpoint


def _check_module(module: Any, example_inputs: Any) -> None:
    if not isinstance(module, torch.nn.Module):
        kind = type(module).__name__
        raise InputError(f"the source must be a hub id, a folder or a torch module; got {kind}")
    if isinstance(module, torch.jit.ScriptModule):
        raise InputError("torch cannot export TorchScript; give the module that it was made from")
    if example_inputs is None:
        if not isinstance(module, transformers.PreTrainedModel):
            raise InputError("a torch module needs example_inputs")
        support.check_config(module.config)
        support.check_class(module.config, module)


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
    model: torch.nn.Module, request: Request, hollow: Collection[str] = ()
) -> tuple[Subject, ir.Model]:
    if request.example_inputs is not None:
        dtype = getattr(torch, request.dtype)
        subject = modules.module_subject(model, request.example_inputs, request.dynamic_axes, dtype)
        return subject, trace(subject, PLAIN_OPSET)

    fused = False
    if not source.is_causal(model):
        named = isinstance(request.source, str)
        preprocessor = companion_json(request.source, "preprocessor_config.json") if named else {}
        subject = pretrained.encoder_subject(model, preprocessor)
    else:
        pretrained.check_causal(model)
        fused = request.cache and _runtime_has_attention()
        subject = (pretrained.cached_subject if request.cache else pretrained.causal_subject)(model)
    with substituted(model, lambda: subject.call(list(subject.inputs.values())), fused=fused):
        return subject, trace(subject, FUSED_OPSET if fused else PLAIN_OPSET, hollow)


def _runtime_has_attention() -> bool:
    version = onnxruntime.__version__
    if tuple(map(int, version.split(".")[:2])) >= _FUSED_RUNTIME:
        return True
    warn(f"ONNX Runtime {version} is too old for fused attention, so decoding will be slower")
    return False

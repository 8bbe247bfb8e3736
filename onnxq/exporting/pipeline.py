"""The steps of an export, in order."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import onnx_ir as ir
import onnxruntime
import torch
import transformers

from onnxq.errors import InputError, warn
from onnxq.exporting import (
    checking,
    encoder_decoder,
    folder,
    modules,
    pretrained,
    sentences,
    source,
    support,
)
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
from onnxq.model.bundle import DECODER, ENCODER, WITH_PAST, check_no_other_graphs
from onnxq.model.config_files import preprocessor_config, read_config
from onnxq.model.shared_data import DATA, save_graphs, staged_graphs
from onnxq.terminal import progress

_FUSED_RUNTIME = (1, 24)

Load = Callable[[], tuple[torch.nn.Module, PackedModel | None]]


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
    with no_library_warnings(), torch.no_grad():
        config, cls, format = _describe(request)
        if not format and (request.target or request.compute):
            raise InputError(
                "--target and --compute are for 4-bit checkpoints, and this model is float. "
                "Export it, then quantize it with onnxq rewrite"
            )
        load = partial(_load, request, config, cls, format)
        if request.example_inputs is not None or not support.is_encoder_decoder(config, cls):
            return _export_graph(request, load)
        if format:
            advice = "Export the float model, then quantize it with onnxq rewrite"
            support.refuse(config, "it is a 4-bit checkpoint of an encoder-decoder", advice)
        return _export_encoder_decoder(request, load)


def _export_graph(request: Request, load: Load) -> dict[str, Any]:
    output = request.output / folder.MODEL
    outdated: list[Path] = []
    with staged(output, outdated) as scratch:
        model, checkpoint = load()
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


def _export_encoder_decoder(request: Request, load: Load) -> dict[str, Any]:
    names = [f"{role}.onnx" for role in (ENCODER, DECODER, WITH_PAST)[: 2 + bool(request.cache)]]
    check_no_other_graphs(request.output, names)
    with staged_graphs(request.output, names) as (scratch, store):
        model, _ = load()
        folder.save_companions(request.source, scratch, request.output, request.trust_remote_code)
        with _evaluating(model), progress("Exporting", len(names) + 1) as advance:
            with substituted(model, lambda: None, fused=False):
                parts = encoder_decoder.subjects(model, _preprocessor(request), request.cache)
                subjects = dict(zip(names, parts.values(), strict=True))
                for name, subject in subjects.items():
                    folder.add_graph(trace(subject, PLAIN_OPSET), scratch / name, store)
                    advance(1)
            save_graphs(store, scratch)
            checks = [
                check | {"graph": name}
                for name, subject in subjects.items()
                for check in checking.check(scratch / name, subject, request.dtype)
            ]
        files = sorted(path.name for path in scratch.iterdir() if path.name != DATA)
    return {
        "output": str(request.output),
        "files": [*files, store.name],
        "bytes": store.total_size,
        "architecture": type(model).__name__,
        "dtype": request.dtype,
        "opset": PLAIN_OPSET,
        "cache": bool(request.cache),
        "inputs": list(parts[ENCODER].inputs),
        "outputs": parts[DECODER].outputs,
        "graphs": {
            name: {"inputs": list(subject.inputs), "outputs": subject.outputs}
            for name, subject in subjects.items()
        },
        "checkpoint": None,
        "checks": checks,
    }


def _write_and_check(
    graph: ir.Model, path: Path, subject: Subject, checkpoint: PackedModel | None, request: Request
) -> dict[str, Any]:
    if checkpoint is None:
        folder.save_model(graph, path)
        return {"checkpoint": None, "checks": checking.check(path, subject, request.dtype)}
    target, compute = request.target or "onnxq", request.compute or "float"
    save_packed(graph, path, checkpoint.weights, target, compute)
    with dequantizing(checkpoint), with_float_compute(path, compute) as exact:
        checks = checking.check(exact, subject, request.dtype, library=checkpoint.needs_library)
    facts = {"format": checkpoint.format, "weights": len(checkpoint.weights)}
    return {"checkpoint": facts | {"target": target, "compute": compute}, "checks": checks}


def _describe(request: Request) -> tuple[Any, Any, Any]:
    """The config, the class and the 4-bit format, of which a plain module has only the class."""
    name = request.source
    if not isinstance(name, str):
        _check_module(name, request.example_inputs)
        return getattr(name, "config", None), type(name), None
    raw = read_config(name, "config.json")
    format = recognise(name, raw)
    config = source.load_config(name, raw, request.trust_remote_code)
    cls = source.model_class(name, config, request.trust_remote_code)
    return config, sentences.headless_class(name, config, cls), format


def _load(
    request: Request, config: Any, cls: Any, format: Any
) -> tuple[torch.nn.Module, PackedModel | None]:
    dtype, name = getattr(torch, request.dtype), request.source
    if not isinstance(name, str):
        return modules.in_dtype(name, dtype), None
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
        subject = pretrained.encoder_subject(model, _preprocessor(request))
        subject = sentences.with_sentence_embedding(subject, request.source)
    else:
        pretrained.check_causal(model)
        fused = request.cache and _runtime_has_attention()
        subject = (pretrained.cached_subject if request.cache else pretrained.causal_subject)(model)
    with substituted(model, lambda: subject.call(list(subject.inputs.values())), fused=fused):
        return subject, trace(subject, FUSED_OPSET if fused else PLAIN_OPSET, hollow)


def _preprocessor(request: Request) -> dict[str, Any]:
    named = isinstance(request.source, str)
    return preprocessor_config(request.source, "image_processor") if named else {}


def _runtime_has_attention() -> bool:
    version = onnxruntime.__version__
    if tuple(map(int, version.split(".")[:2])) >= _FUSED_RUNTIME:
        return True
    warn(f"ONNX Runtime {version} is too old for fused attention, so decoding will be slower")
    return False

"""The steps of an export, in order."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import onnxruntime
import torch
import transformers

from onnxq.errors import InputError, warn
from onnxq.exporting import (
    causal,
    encoder_decoder,
    folder,
    lengths,
    lora,
    modules,
    pretrained,
    sentences,
    source,
    support,
    vision_language,
)
from onnxq.exporting.adapters import Adapter
from onnxq.exporting.checkpoints import Checkpoint, recognise
from onnxq.exporting.left_out import report_left_out
from onnxq.exporting.one_graph import export_graph
from onnxq.exporting.packed import (
    PackedModel,
    load_packed,
)
from onnxq.exporting.quiet import no_library_warnings
from onnxq.exporting.subject import FUSED_OPSET, PLAIN_OPSET, Subject
from onnxq.exporting.substitutes import with_stand_ins
from onnxq.exporting.tracing import weights_read
from onnxq.hosts import genai
from onnxq.model.bundle import (
    DECODER,
    EMBED,
    ENCODER,
    MERGED,
    MODEL,
    VISION,
    WITH_PAST,
    check_no_other_graphs,
    graphs_beside,
    open_bundle,
)
from onnxq.model.config_files import find_file, read_config
from onnxq.model.hub import is_hub_id
from onnxq.model.shared_data import staged_graphs
from onnxq.terminal import progress

_FUSED_RUNTIME = (1, 24)


@dataclass(frozen=True)
class Request:
    """The arguments of `export`."""

    source: Any  # with an adapter, its base model
    adapter: Adapter | None
    output: Path
    example_inputs: Any
    dtype: str
    cache: bool
    text_only: bool
    dynamic_axes: Any
    target: str | None
    compute: str | None
    trust_remote_code: bool

    def holder_of(self, *names: str) -> Any:
        """The adapter's folder or id if it has one of these files, or else `source`."""
        if self.adapter and any(find_file(self.adapter.source, name) for name in names):
            return self.adapter.source
        return self.source

    @property
    def metadata(self) -> dict[str, str]:
        """The source's hub id or its folder's name, for the model card. It is never a path."""
        given = self.adapter.source if self.adapter else self.source
        if not isinstance(given, str):
            return {}
        return {"onnxq.source": given if is_hub_id(given) else Path(os.path.abspath(given)).name}


def run(request: Request) -> dict[str, Any]:
    with no_library_warnings(), torch.no_grad():
        config, cls, format = _describe(request)
        roles = _roles(request, config, cls, format)
        names = [f"{role}.onnx" for role in roles]
        _check_output(request.output, names)
        with staged_graphs(request.output, names) as (scratch, store):
            _stage_files(request, scratch)
            model, checkpoint, unused = _load(request, config, cls, format)
            checks, read = [], set()
            with _evaluating(model), progress("Exporting", len(names)) as advance:
                subjects = dict(zip(names, _subjects(model, request, roles), strict=True))
                for name, subject in subjects.items():
                    path = scratch / name
                    results, program = export_graph(subject, path, store, checkpoint, request.dtype)
                    checks += [check | {"graph": name} for check in results]
                    read |= weights_read(subject, program)
                    advance(1)
            staged = [
                path.relative_to(scratch).as_posix()
                for path in scratch.rglob("*")
                if path.is_file() and path.suffix != ".data"
            ]
        left_out = report_left_out(model, read, unused)

    first_file = request.output / names[0]
    bundle = open_bundle(first_file, whole=True)
    if bundle.is_single and genai.update_config(bundle.entry.proto.graph, first_file):
        staged.append(genai.CONFIG)
    first, last = subjects[names[0]], subjects[names[-1]]
    return {
        "output": str(bundle.path),
        "files": sorted({*staged, *(file.name for file in bundle.files)}),
        "bytes": bundle.size,
        "architecture": type(model).__name__,
        "dtype": request.dtype,
        "opset": last.opset,
        "cache": any(name.startswith("past_key_values.") for name in last.inputs),
        "inputs": list(first.inputs),
        "outputs": subjects.get(f"{DECODER}.onnx", last).outputs,
        "graphs": {
            name: {"inputs": list(subject.inputs), "outputs": subject.outputs}
            for name, subject in subjects.items()
        },
        "checkpoint": checkpoint and checkpoint.facts,
        "adapter": request.adapter and {"source": request.adapter.source, "base": request.source},
        "left_out": left_out,
        "checks": checks,
    }


def _roles(request: Request, config: Any, cls: Any, format: Any) -> list[str]:
    """The graphs to write. Options that do not suit the model are refused before it is loaded."""
    if not format and (request.target or request.compute):
        raise InputError(
            "--target and --compute are for 4-bit checkpoints, and this model is float. "
            "Export it, then quantize it with onnxq rewrite"
        )
    if format and request.adapter:
        raise InputError(
            f"cannot merge the adapter in {request.adapter.source} into the 4-bit weights of "
            f"{request.source}. Export it with the float model as its base, then use onnxq rewrite"
        )
    if request.example_inputs is not None:
        return [MODEL]
    if support.is_encoder_decoder(config, cls):
        if format:
            advice = "Export the float model, then quantize it with onnxq rewrite"
            support.refuse(config, "it is a 4-bit checkpoint of an encoder-decoder", advice)
        return [ENCODER, DECODER, WITH_PAST] if request.cache else [ENCODER, DECODER]
    if vision_language.reads_images(config, cls) and not request.text_only:
        vision_language.check_family(config)
        return [VISION, EMBED, MERGED]
    return [MODEL]


def _check_output(output: Path, names: list[str]) -> None:
    if len(names) > 1:
        check_no_other_graphs(output, names)
    elif graphs_beside(output / f"{VISION}.onnx"):  # the folder would go on opening as that model
        raise InputError(
            f"{output} holds a vision-language model: remove its graphs, or choose another folder"
        )


def _subjects(model: Any, request: Request, roles: list[str]) -> list[Subject]:
    """One for each role."""
    if request.example_inputs is not None:
        dtype = getattr(torch, request.dtype)
        return [modules.module_subject(model, request.example_inputs, request.dynamic_axes, dtype)]
    processor_source = None
    if isinstance(request.source, str):
        processor_source = request.holder_of("preprocessor_config.json", "processor_config.json")
    opsets = [PLAIN_OPSET] * len(roles)
    if ENCODER in roles:
        subjects = encoder_decoder.subjects(model, processor_source, request.cache)
    elif source.is_causal(model):
        if VISION in roles:
            subjects = vision_language.subjects(model, request.cache)
        else:
            subjects = [causal.decoder_subject(causal.Decoder(model), request.cache)]
        if request.cache and _runtime_has_attention():
            opsets[-1] = FUSED_OPSET
    else:
        encoder = pretrained.encoder_subject(model, processor_source)
        subjects = [sentences.with_sentence_embedding(encoder, request.holder_of("modules.json"))]
    longest = pretrained.context_length(model) or lengths.LONGEST_CHECKED
    return [
        with_stand_ins(replace(subject, longest=longest, metadata=request.metadata), opset)
        for subject, opset in zip(subjects, opsets, strict=True)
    ]


def _stage_files(request: Request, scratch: Path) -> None:
    if isinstance(request.source, str):
        trust = request.trust_remote_code
        folder.copy_own_files(request.source, request.adapter, scratch, request.output, trust)
    else:
        folder.save_configs(request.source, scratch)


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
    return config, sentences.headless_class(request.holder_of("modules.json"), config, cls), format


def _load(
    request: Request, config: Any, cls: Any, format: Any
) -> tuple[torch.nn.Module, PackedModel | None, list[str]]:
    """The model, its 4-bit weights if it has any, and the stored tensors that it has no use for."""
    dtype, name = getattr(torch, request.dtype), request.source
    if not isinstance(name, str):
        return modules.in_dtype(name, dtype), None, []
    if format:
        target, compute = request.target or "onnxq", request.compute or "float"
        checkpoint = load_packed(
            cls, name, config, dtype, Checkpoint(name, format), target, compute
        )
        return checkpoint.model, checkpoint, checkpoint.unused
    model, unused = source.load_model(cls, name, config, dtype)
    if request.adapter:
        lora.merge(model, request.adapter)
    return model, None, unused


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
        support.check_class(module.config, type(module))


@contextmanager
def _evaluating(model: torch.nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training


def _runtime_has_attention() -> bool:
    version = onnxruntime.__version__
    if tuple(map(int, version.split(".")[:2])) >= _FUSED_RUNTIME:
        return True
    warn(f"ONNX Runtime {version} is too old for fused attention, so decoding will be slower")
    return False

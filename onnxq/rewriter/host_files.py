"""The files that go beside a rewritten model: its own, and those that a host needs to open it."""

import json
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import onnx

from onnxq.errors import InputError, check_choice, warn
from onnxq.graph import Model, ops
from onnxq.hosts import genai
from onnxq.model.bundle import Bundle
from onnxq.model.config_files import find_file, own_files, read_config
from onnxq.rewriter.destination import Destination
from onnxq.rewriter.settings import Settings
from onnxq.running.runtime import library_path


def for_host(settings: Settings, host: str) -> Settings:
    """genai pads on the right, so ONNX Runtime's own attention op is safe there."""
    check_choice("--for", host, ("genai",))
    has_only_gqa = settings.target.ATTENTION_OPS == ("GroupQueryAttention",)
    defaults = {"attention": "gqa"} if has_only_gqa and settings.fuse else {}
    return replace(settings, given={**defaults, **settings.given}, host=host)


def check_suits_genai(bundle: Bundle, destination: Destination, settings: Settings) -> None:
    """Refuse `--for genai` before the work."""
    try:
        if not bundle.is_single or not bundle.path:
            raise InputError("it is not one file with its tokenizer beside it")
        if settings.cache:
            raise InputError("genai allocates the KV cache itself, so leave --cache out")
        _genai_config(bundle.entry, bundle.path, destination.main.name)
    except InputError as reason:
        raise InputError(f"--for genai cannot take this model: {reason}") from None
    existing = destination.main.with_name(genai.CONFIG)
    if not _is_free(existing):
        raise InputError(f"{existing} may hold your own work: remove it, or choose another folder")


def stage_files(
    source: Path, graph: onnx.ModelProto, destination: Destination, scratch: Path, for_genai: bool
) -> list[str]:
    """Stage those that the output's folder lacks. Returns the names of those that it will have."""
    output, names = destination.main, []
    brought = _brought_genai_config(source, output.name)
    if not output.parent.samefile(source.parent):
        for name, file in own_files(source).items():
            if name == genai.CONFIG and (for_genai or not brought):
                continue
            content = brought if name == genai.CONFIG else file.read_bytes()
            if _stage_copy(content, file, output.parent / name, scratch / name):
                names.append(name)
    if for_genai:
        names += _stage_tuned(source, Model(graph), output, scratch)
    elif not brought and _is_free(output.with_name(genai.CONFIG)):
        with suppress(InputError):  # most models are not for genai, and nobody asked
            config = genai.make_config(graph.graph, output.name, source)
            (scratch / genai.CONFIG).write_bytes(genai.stamped(config))
            names.append(genai.CONFIG)
    return names


def _stage_copy(content: bytes, origin: Path, place: Path, staged: Path) -> bool:
    if not place.exists() or (place.name == genai.CONFIG and _is_free(place)):
        staged.parent.mkdir(parents=True, exist_ok=True)
        staged.write_bytes(content)
    elif not place.is_file() or place.read_bytes() != content:
        warn(f"kept {place}, which differs from the model's own {origin}")
        return False
    return True


def _stage_tuned(source: Path, model: Model, output: Path, scratch: Path) -> list[str]:
    library = Path(library_path()).name if ops.DOMAIN in model.opsets else None
    config = genai.tuned(_genai_config(model, source, output.name), model, library)
    (scratch / genai.CONFIG).write_bytes(genai.stamped(config))
    if library is None:
        return [genai.CONFIG]
    shutil.copyfile(library_path(), scratch / library)
    return [genai.CONFIG, library]


def _is_free(config: Path) -> bool:
    return not config.exists() or genai.is_untouched(config)


def _brought_genai_config(source: Path, file_name: str) -> bytes:
    """One that came with the model, as from genai's builder, naming the new file; or nothing."""
    own = find_file(source, genai.CONFIG)
    if own is None or genai.is_untouched(own):
        return b""
    old, new = (json.dumps(name).encode() for name in (source.name, file_name))
    return own.read_bytes().replace(old, new)


def _genai_config(model: Model, source: Path, file_name: str) -> genai.Config:
    if not _brought_genai_config(source, file_name):
        return genai.make_config(model.proto.graph, file_name, source)
    config = read_config(source, genai.CONFIG)
    try:
        config["model"]["decoder"]["filename"] = file_name
    except (KeyError, TypeError):
        raise InputError(f"its {genai.CONFIG} describes no decoder") from None
    return config

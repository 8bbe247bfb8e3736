"""The files that go beside a rewritten model: its own, and those that a host needs to open it."""

import json
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import onnx

from onnxq.errors import InputError, check_choice, warn
from onnxq.files import is_untouched
from onnxq.graph import Model, ops
from onnxq.hosts import genai, web
from onnxq.model.bundle import Bundle
from onnxq.model.config_files import CARD, CARD_COMMENT, find_file, own_files, read_config
from onnxq.rewriter.destination import Destination
from onnxq.rewriter.settings import Settings
from onnxq.running.runtime import library_path

HOSTS = ("genai", "web")


def for_host(settings: Settings, host: str) -> Settings:
    """The settings, with the host's defaults."""
    check_choice("--for", host, HOSTS)
    defaults = {}
    if host == "web":  # a browser loads no op library, and has no memory to unpack narrow widths in
        defaults["target"] = "ort"
        if (target := settings.given.get("target", "ort")) != "ort":
            raise InputError(f"--for web needs ONNX Runtime's own ops, and not --target {target}")
    elif settings.fuse and settings.target.ATTENTION_OPS == ("GroupQueryAttention",):
        defaults["attention"] = "gqa"  # which is safe here, since genai pads on the right
    return replace(settings, given={**defaults, **settings.given}, host=host)


def prepare_for_host(bundle: Bundle, destination: Destination, settings: Settings) -> None:
    """Refuse, before the work, what the host could not run. This may rename the model's axes."""
    host, source, graph = settings.host, bundle.path, bundle.entry.proto.graph
    try:
        if not bundle.is_single or not source:
            raise InputError("it is not one file with its config beside it")
        if settings.cache:
            raise InputError("the host makes the KV cache itself, so leave --cache out")
        if host == "web":
            web.check_inputs(graph, source)
            web.changed_files(source)
            web.name_batch_axis(graph)
        else:
            _genai_config(bundle.entry, source, destination.main.name)
    except InputError as reason:
        raise InputError(f"--for {host} cannot take this model: {reason}") from None

    config = destination.root / (web.CONFIG if host == "web" else genai.CONFIG)
    is_usable = web.is_usable(config) if host == "web" else genai.is_free(config)
    if not is_usable:
        raise InputError(f"{config} may hold your own work: choose another folder, or remove it")


def stage_files(
    source: Path, graph: onnx.ModelProto, destination: Destination, scratch: Path, host: str | None
) -> list[str]:
    """Stage those that the output's folder lacks. Returns the names of those that it will have."""
    output, folder, names = destination.main, destination.root, []
    brought = _brought_genai_config(source, output.name)
    changed = web.changed_files(source) if host == "web" else {genai.CONFIG: brought}
    if not folder.samefile(source.parent):
        for name, file in own_files(source).items():
            if name == genai.CONFIG and (host or not brought):
                continue
            content = changed.get(name) or file.read_bytes()
            if _stage_copy(content, file, folder / name, destination.staged_root(scratch) / name):
                names.append(name)
    if host == "genai":
        names += _stage_tuned(source, Model(graph), output, scratch)
    elif not host and not brought and genai.is_free(folder / genai.CONFIG):
        with suppress(InputError):  # most models are not for genai, and nobody asked
            config = genai.make_config(graph.graph, output.name, source)
            config = genai.tuned(config, Model(graph), library=None)
            (scratch / genai.CONFIG).write_bytes(genai.stamped(config))
            names.append(genai.CONFIG)
    return names


def _stage_copy(content: bytes, origin: Path, place: Path, staged: Path) -> bool:
    if not place.exists() or _is_our_writing(place):
        staged.parent.mkdir(parents=True, exist_ok=True)
        staged.write_bytes(content)
    elif not place.is_file() or place.read_bytes() != content:
        warn(f"kept {place}, which differs from the model's own {origin}")
        return False
    return True


def _is_our_writing(file: Path) -> bool:
    if file.name == CARD:
        return is_untouched(file, CARD_COMMENT)
    return file.name == genai.CONFIG and genai.is_untouched(file)


def _stage_tuned(source: Path, model: Model, output: Path, scratch: Path) -> list[str]:
    library = Path(library_path()).name if ops.DOMAIN in model.opsets else None
    config = genai.tuned(_genai_config(model, source, output.name), model, library)
    (scratch / genai.CONFIG).write_bytes(genai.stamped(config))
    if library is None:
        return [genai.CONFIG]
    shutil.copyfile(library_path(), scratch / library)
    return [genai.CONFIG, library]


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

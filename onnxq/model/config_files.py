"""The files that come with a model's weights: its configs, tokenizer, chat template and so on."""

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from onnxq.errors import InputError, warn
from onnxq.files import is_untouched
from onnxq.model import hub
from onnxq.model.hub import Source

VOCABULARIES = (
    "merges.txt",
    "sentencepiece.bpe.model",
    "sentencepiece.model",
    "source.spm",
    "spiece.model",
    "spm.model",
    "target.spm",
    "target_vocab.json",
    "tekken.json",
    "tiktoken.model",
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
    "vocab.txt",
)
TOKENIZER_CONFIGS = ("added_tokens.json", "special_tokens_map.json", "tokenizer_config.json")
CHAT_TEMPLATES = ("chat_template.jinja", "chat_template.json")
NAMED_TEMPLATES = "additional_chat_templates"  # a folder
CARD, CARD_COMMENT = "README.md", "<!-- {} -->"

_CONFIGS = (
    "config.json",
    "config_sentence_transformers.json",
    "genai_config.json",
    "generation_config.json",
    "modules.json",
    "normalizer.json",
    "preprocessor_config.json",
    "processor_config.json",
    "sentence_bert_config.json",
    "video_preprocessor_config.json",
)
_USUAL = (*_CONFIGS, *VOCABULARIES, *TOKENIZER_CONFIGS, *CHAT_TEMPLATES)
_RARE = re.compile(
    rf"{NAMED_TEMPLATES}/\w[\w.-]*\.jinja"
    r"|\w+\.tiktoken|bpe\.codes|(entity_vocab|vocab-src|vocab-tgt)\.json|sentence_[\w-]+_config\.json"
    r"|(configuration|tokenization|processing|image_processing|feature_extraction)_\w+\.py"
)
_USUAL_DOCUMENTS = (CARD, "LICENSE", "LICENSE.md", "LICENSE.txt", "NOTICE")
_DOCUMENTS = re.compile(
    r"README\.md|((MODEL_)?LICEN[CS]E([-_.](MODEL|CODE|MIT|APACHE))?|NOTICE|COPYING|USE_POLICY)"
    r"(\.(md|txt|pdf))?",
    re.IGNORECASE,
)
_MODULE_WEIGHTS = ("model.safetensors", "pytorch_model.bin")


def find_file(source: Source, name: str) -> Path | None:
    """The file `name` in a folder, beside a file or in a hub repository; None if there is none."""
    if hub.is_hub_id(source):
        return hub.download(str(source), name)
    for path in (folder / name for folder in _folders(source)):
        if path.is_file():
            return path
        if path.is_symlink():  # as in a copy of the hub's cache without its blobs
            raise InputError(f"{path} is a link to {os.readlink(path)}, which is not a file")
    return None


def _folders(source: Source) -> list[Path]:
    path = Path(source)
    if not path.exists():
        raise InputError(f"{path}: no such file or folder")
    folder = path if path.is_dir() else path.parent
    absolute = Path(os.path.abspath(folder))
    # Hub repositories keep their graphs one level down.
    return [folder, absolute.parent] if absolute.name == "onnx" else [folder]


def read_config(source: Source, name: str) -> dict[str, Any]:
    """The object in the JSON file that `find_file` finds; empty if there is no such file."""
    path = find_file(source, name)
    try:
        content = json.loads(path.read_bytes()) if path else {}
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a JSON object")
    return content


def preprocessor_config(source: Source, part: str) -> dict[str, Any]:
    """It has a file of its own, or is a `part` of the processor's config."""
    own = read_config(source, "preprocessor_config.json")
    return own or read_config(source, "processor_config.json").get(part) or {}


def audio_config(places: Iterable[Source]) -> dict[str, Any]:
    """That of the first of these to have one."""
    return next(filter(None, (preprocessor_config(p, "feature_extractor") for p in places)), {})


def listed_modules(source: Source) -> list[tuple[str, PurePosixPath]]:
    """The class and folder of each entry in sentence-transformers' modules.json, if any."""
    path = find_file(source, "modules.json")
    try:
        entries = json.loads(path.read_bytes()) if path else []
        listed = [(str(entry["type"]), PurePosixPath(entry["path"])) for entry in entries]
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is not a list of modules, each with a type and a path") from error
    for _, folder in listed:
        on_any_system = PureWindowsPath(folder)
        if on_any_system.anchor or any(part.startswith(".") for part in on_any_system.parts):
            raise InputError(f"{path} names a folder that is hidden or outside its own: {folder}")
    return listed


def module_weights(source: Source, folder: PurePosixPath) -> Path | None:
    """The weights file of a sentence-transformers module, such as Dense."""
    return next(filter(None, (find_file(source, str(folder / n)) for n in _MODULE_WEIGHTS)), None)


def own_files(source: Source) -> dict[str, Path]:
    """The files that go wherever the model goes, by their relative paths with forward slashes.

    They are chosen by name, so the model's weights and whatever else lies there are never among
    them. The only weights are those of sentence-transformers' modules after the transformer.
    """
    listed = hub.list_files(str(source)) if hub.is_hub_id(source) else _list_folders(source)
    files = _existing(source, [*_USUAL, *filter(_RARE.fullmatch, listed)])
    if files:  # otherwise this is no model's folder, and its README is about something else
        usual = _USUAL_DOCUMENTS if hub.is_hub_id(source) else ()
        files |= _existing(source, [*usual, *filter(is_document, listed)])
    if CARD in files and is_untouched(files[CARD], CARD_COMMENT):
        del files[CARD]  # a rewrite's card is true only of the folder that it is in
    for index, (_, folder) in enumerate(listed_modules(source)):
        names = ("config.json",) if index else _USUAL  # the first module is the model itself
        files |= _existing(source, [str(folder / name) for name in names if folder.parts])
        if index and folder.parts and (weights := module_weights(source, folder)):
            files[str(folder / weights.name)] = weights
    return {name: path for name, path in sorted(files.items()) if not _leads_away(name, path)}


def is_document(name: str) -> bool:
    """Whether one of `own_files` is a model card or a licence."""
    return _DOCUMENTS.fullmatch(name) is not None


def _list_folders(source: Source) -> list[str]:
    return [
        path.relative_to(folder).as_posix()
        for folder in _folders(source)
        for path in (*folder.glob("*"), *folder.glob(f"{NAMED_TEMPLATES}/*"))
    ]


def _existing(source: Source, names: Iterable[str]) -> dict[str, Path]:
    return {name: path for name in dict.fromkeys(names) if (path := find_file(source, name))}


def _leads_away(name: str, path: Path) -> bool:
    """Whether a link gives a private file the name of a model's, as a cloned repository's may.

    Links that people make keep the file's name, and those of the hub's cache lead to its blobs.
    """
    relative = Path(name)
    unlinked = path.parents[len(relative.parts) - 1].resolve() / relative
    target = path.resolve()
    is_namesake = target.name == path.name and not target.parent.name.startswith(".")
    if target == unlinked or is_namesake or "blobs" in target.parts:
        return False
    warn(f"{path} is a link to another kind of file, {target}, so it is not copied")
    return True

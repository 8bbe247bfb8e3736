"""Finding a model's tokenizer and the small files that come with it."""

import json
import os
import re
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from onnxq.errors import InputError, require

Source = str | os.PathLike[str]

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_LANDMARKS = ("config.json", "tokenizer.json")  # with one of these cached, the repository exists
_NOT_SERVED = (
    "the Hugging Face hub does not serve it. Check the id; a private or gated model needs a login"
)


def is_hub_id(source: Source) -> bool:
    """Whether `source` reads as `name` or `owner/name`, and is not something on this disk."""
    if not isinstance(source, str) or os.path.exists(source):
        return False
    return _HUB_ID.fullmatch(source) is not None and not source.endswith((".onnx", ".json"))


def companion_file(source: Source, name: str) -> Path | None:
    """The file `name` in a folder, beside a file or in a hub repository; None if there is none."""
    if is_hub_id(source):
        return _download(str(source), name)
    path = Path(source)
    if not path.exists():
        raise InputError(f"{path}: no such file or folder")
    folders = [path if path.is_dir() else path.parent]
    if folders[0].resolve().name == "onnx":  # hub repositories keep their graphs one level down
        folders.append(folders[0].resolve().parent)
    return next((folder / name for folder in folders if (folder / name).is_file()), None)


def companion_json(source: Source, name: str) -> dict[str, Any]:
    """The object in a JSON `companion_file`; empty if there is no such file."""
    path = companion_file(source, name)
    try:
        content = json.loads(path.read_bytes()) if path else {}
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a JSON object")
    return content


def _download(repository: str, name: str) -> Path | None:
    hub = require("huggingface_hub", "export")
    try:
        # With no network the client retries for half a minute, even for a file it knows is absent.
        cached = hub.try_to_load_from_cache(repository, name)
        if name not in _LANDMARKS and cached is not None and not isinstance(cached, str):
            return None
        return Path(hub.hf_hub_download(repository, name))
    except hub.errors.LocalEntryNotFoundError as error:
        # Offline, and on mirrors, a file that does not exist looks like a hub that is down.
        if any(isinstance(hub.try_to_load_from_cache(repository, f), str) for f in _LANDMARKS):
            return None
        failure: Exception = error
        answered = isinstance(error.__cause__, hub.errors.HfHubHTTPError)
        reason = _NOT_SERVED if answered else "the Hugging Face hub cannot be reached"
    except hub.errors.EntryNotFoundError:
        return None
    except (hub.errors.HfHubHTTPError, ValueError) as error:
        failure, reason = error, _NOT_SERVED
    raise InputError(f"'{repository}' is not a file or folder, and {reason}") from failure


def find_tokenizer(source: Source) -> Tokenizer | None:
    """Like `load_tokenizer`, but None where `source` has no tokenizer."""
    path: Path | None = Path(source)
    if not (os.path.isfile(source) and os.fspath(source).endswith(".json")):
        path = companion_file(source, "tokenizer.json")
    if path is None:
        return None
    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # tokenizers raises nothing more specific
        raise InputError(f"{path} is not a tokenizer: {error}") from error
    # Some files ask to cut or pad every text; callers choose their own windows.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def load_tokenizer(source: Source) -> Tokenizer:
    """The tokenizer in a `.json` file, a folder or a hub repository, or beside a model file."""
    tokenizer = find_tokenizer(source)
    if tokenizer is None:
        place = "beside" if os.path.isfile(source) else "in"
        raise InputError(
            f"there is no tokenizer.json {place} {source}. "
            "Name a file, folder or hub id that has one with --tokenizer"
        )
    return tokenizer

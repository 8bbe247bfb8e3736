"""Every request to the Hugging Face hub. An id is `owner/name`, or `owner/name@revision`."""

import os
import re
import threading
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import quote

from onnxq.errors import InputError, require

Source = str | os.PathLike[str]

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(@\S+)?")
_LANDMARKS = ("config.json", "tokenizer.json", "adapter_config.json")  # a model has one of these
_PATIENCE_SECONDS = 3
_NOT_FOUND = 404
_NO_LISTING = (401, 403, 404, 405, 501)  # what a mirror that serves only files may say of the rest
_NO_ANSWER = "the Hugging Face hub cannot be reached"
_NOT_SERVED = (
    "the Hugging Face hub does not serve it. Check the id; a private or gated model needs a login"
)


def is_hub_id(source: Source) -> bool:
    """Whether `source` reads as a hub id, and is not something on this disk."""
    if not isinstance(source, str) or os.path.exists(source):
        return False
    return _HUB_ID.fullmatch(source) is not None and not source.endswith((".onnx", ".json"))


def locate(source: Source) -> tuple[str, dict[str, Any]]:
    """The name and keyword arguments by which the hub client or transformers finds `source`."""
    if not is_hub_id(source):
        return os.fspath(source), {}
    repository, _, revision = str(source).partition("@")
    return repository, {"revision": revision or "main", "local_files_only": not _answers()}


@cache
def _answers() -> bool:
    """Asked once, because with no network the client retries each file for half a minute."""
    hub = require("huggingface_hub", "export")
    client, answered = hub.get_session(), threading.Event()

    def ask() -> None:
        with suppress(Exception):  # offline mode, or any failure of the client's HTTP library
            client.head(hub.constants.ENDPOINT, timeout=_PATIENCE_SECONDS, follow_redirects=False)
            answered.set()

    # In a thread, since no timeout covers the lookup of a host's name.
    asker = threading.Thread(target=ask, daemon=True)
    asker.start()
    asker.join(_PATIENCE_SECONDS)
    return answered.is_set()


def download(source: str, name: str) -> Path | None:
    """The repository's file `name`; None only if the hub has said that there is no such file.

    If the hub fails, the answer comes from the local cache, or else InputError is raised.
    """
    hub = require("huggingface_hub", "export")
    repository, options = locate(source)
    is_marked_absent = not isinstance(_cached(source, name), str | None)
    # A landmark is always asked for, which moves the cache on to the repository's newest commit.
    if is_marked_absent and name not in _LANDMARKS:
        return None
    if options["local_files_only"]:  # the client would still try the network
        return _from_cache(source, name, None)
    try:
        return Path(hub.hf_hub_download(repository, name, **options))
    except hub.errors.RemoteEntryNotFoundError:
        return None
    except hub.errors.RevisionNotFoundError as error:
        raise InputError(f"{repository} has no revision '{options['revision']}'") from error
    except hub.errors.RepositoryNotFoundError as error:
        raise InputError(f"'{source}' is not a file or folder, and {_NOT_SERVED}") from error
    except Exception as error:  # from the client, or from its HTTP library
        if _status(error) != _NOT_FOUND:
            return _from_cache(source, name, error)
        _mark_absent(source, name)
        return None


def _from_cache(source: str, name: str, error: Exception | None) -> Path | None:
    """The cache's answer, after this `error` from the hub, or with no hub at all."""
    cached = _cached(source, name)
    if isinstance(cached, str):
        return Path(cached)
    if cached is not None or _was_absent(source, name):
        return None
    _answers.cache_clear()  # the network may be back by the caller's next try
    raise InputError(_failure(source, name, error)) from error


def list_files(source: str) -> list[str]:
    """The repository's files; those in the cache if the hub is down, or keeps no lists."""
    hub = require("huggingface_hub", "export")
    repository, options = locate(source)
    if not options["local_files_only"]:
        try:
            return hub.HfApi().list_repo_files(repository, revision=options["revision"])
        except Exception as error:  # from the client, or from its HTTP library
            if _status(error) not in _NO_LISTING:
                raise InputError(f"cannot list the files of {source}: {_cause(error)}") from error
    snapshot = _snapshot(source)
    return [p.relative_to(snapshot).as_posix() for p in snapshot.rglob("*")] if snapshot else []


def _cached(source: str, name: str) -> object:
    """A path, None if nothing is known, or else the client's mark of a file that is absent."""
    hub = require("huggingface_hub", "export")
    repository, _, revision = source.partition("@")
    try:
        return hub.try_to_load_from_cache(repository, name, revision=revision or None)
    except hub.errors.HFValidationError as error:
        raise InputError(f"'{source}' is not a file or folder, nor a valid hub id") from error


def _snapshot(source: str) -> Path | None:
    """The cache's folder for this revision of the repository."""
    paths = (_cached(source, name) for name in _LANDMARKS)
    return next((Path(path).parent for path in paths if isinstance(path, str)), None)


def _absence_mark(snapshot: Path, name: str) -> Path:
    """The client remembers an absent file only if the 404 names a commit; a mirror's does not."""
    hub = require("huggingface_hub", "export")
    return hub.cached_assets_path("onnxq", "absent", snapshot.name) / quote(name, safe="")


def _mark_absent(source: str, name: str) -> None:
    """A mirror gives the same 404 for a wrong id, so a landmark must show that the id is right."""
    hub = require("huggingface_hub", "export")
    repository, options = locate(source)
    for landmark in _LANDMARKS:
        if not _snapshot(source):
            with suppress(hub.errors.EntryNotFoundError):
                hub.hf_hub_download(repository, landmark, **options)
    snapshot = _snapshot(source)
    if snapshot is None:
        raise InputError(f"'{source}' is not a file or folder, and {_NOT_SERVED}")
    with suppress(OSError):  # a cache may be read-only
        _absence_mark(snapshot, name).touch()


def _was_absent(source: str, name: str) -> bool:
    """Whether an earlier 404, or the list that `hf download` leaves in the cache, says so."""
    hub = require("huggingface_hub", "export")
    snapshot = _snapshot(source)
    if snapshot is None:
        return False
    with suppress(Exception):  # there is no such list, or the client is too old to keep any
        listed = hub.get_cached_repo_tree(source.partition("@")[0], revision=snapshot.name)
        return all(file.path != name for file in listed)
    with suppress(OSError):
        return _absence_mark(snapshot, name).exists()
    return False


def _failure(source: str, name: str, error: Exception | None) -> str:
    snapshot = _snapshot(source)
    if snapshot is None and error and _status(error) in (401, 403):
        return f"'{source}' is not a file or folder, and {_NOT_SERVED}"
    cause = _cause(error) if error else _NO_ANSWER
    if snapshot is None:
        return f"'{source}' is not a file or folder, and {cause}"
    return (
        f"cannot get {name} of {source}, or tell that there is none: {cause}. Try again when the "
        f"hub answers; or, if the cache holds the whole model, give its folder {snapshot}"
    )


def _status(error: BaseException) -> int | None:
    """The client raises an HTTP error as it is, or as the cause of a miss in the cache."""
    responses = (getattr(each, "response", None) for each in (error, error.__cause__))
    return next((response.status_code for response in responses if response is not None), None)


def _cause(error: Exception) -> str:
    if status := _status(error):
        return f"the Hugging Face hub answers with HTTP {status}"
    root = error.__cause__ or error
    line = str(root).partition("\n")[0] or type(root).__name__
    return f"the request to the Hugging Face hub failed ({line})"

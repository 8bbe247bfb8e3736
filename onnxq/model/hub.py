"""Every request to the Hugging Face hub. An id is `owner/name`, or `owner/name@revision`."""

import os
import re
import threading
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from onnxq.errors import InputError, require

Source = str | os.PathLike[str]

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(@\S+)?")
_LANDMARKS = ("config.json", "tokenizer.json")  # with one of these cached, the repository exists
_PATIENCE_SECONDS = 3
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
    """The repository's file `name`, from the cache if the hub is down; None if there is none."""
    hub = require("huggingface_hub", "export")
    repository, options = locate(source)

    def cached(file: str) -> object:
        """A path, None if nothing is known, or else the mark of a file known to be absent."""
        return hub.try_to_load_from_cache(repository, file, revision=options["revision"])

    known = cached(name)
    if name not in _LANDMARKS and not isinstance(known, str | None):
        return None
    reason = _NO_ANSWER
    if not options["local_files_only"]:
        try:
            return Path(hub.hf_hub_download(repository, name, **options))
        except hub.errors.LocalEntryNotFoundError as error:
            if isinstance(error.__cause__, hub.errors.HfHubHTTPError):
                reason = _NOT_SERVED
        except hub.errors.EntryNotFoundError:
            return None
        except hub.errors.RevisionNotFoundError as error:
            raise InputError(f"{repository} has no revision '{options['revision']}'") from error
        except (hub.errors.HfHubHTTPError, ValueError) as error:
            raise InputError(f"'{source}' is not a file or folder, and {_NOT_SERVED}") from error
    if isinstance(known, str):
        return Path(known)
    # Offline, and on mirrors, a file that does not exist looks like a hub that is down.
    if any(isinstance(cached(landmark), str) for landmark in _LANDMARKS):
        return None
    _answers.cache_clear()  # the network may be back by the caller's next try
    raise InputError(f"'{source}' is not a file or folder, and {reason}")


def list_files(source: str) -> list[str]:
    """The repository's files; those in the cache if the hub is down or lists none."""
    hub = require("huggingface_hub", "export")
    repository, options = locate(source)
    if not options["local_files_only"]:
        with suppress(hub.errors.HfHubHTTPError):
            return list(hub.list_repo_files(repository, revision=options["revision"]))
    config = download(source, "config.json")
    return os.listdir(config.parent) if config else []

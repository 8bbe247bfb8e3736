"""The steps that a sentence-transformers model lists in its modules.json."""

import json
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from onnxq.errors import InputError
from onnxq.model.config_files import Source, companion_file, companion_json

_LIBRARY = "sentence_transformers."
# Older configs have a switch for each mode. Their vectors are joined in this order.
_MODE_SWITCHES = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}


class Step(NamedTuple):
    kind: str  # the name of one of the library's classes, or the whole path of another's
    folder: PurePosixPath
    config: dict[str, Any]


def read_steps(source: Source) -> list[Step]:
    """Empty for any other model."""
    path = companion_file(source, "modules.json")
    try:
        entries = json.loads(path.read_bytes()) if path else []
        listed = [(str(entry["type"]), PurePosixPath(entry["path"])) for entry in entries]
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is not a list of modules, each with a type and a path") from error
    return [
        Step(
            kind.rpartition(".")[2] if kind.startswith(_LIBRARY) else kind,
            folder,
            companion_json(source, str(folder / "config.json")),
        )
        for kind, folder in listed
    ]


def pooling_modes(config: dict[str, Any]) -> list[str]:
    if named := config.get("pooling_mode"):
        return [named] if isinstance(named, str) else list(named)
    modes = [mode for mode, key in _MODE_SWITCHES.items() if config.get(f"pooling_mode_{key}")]
    return modes or ["mean"]

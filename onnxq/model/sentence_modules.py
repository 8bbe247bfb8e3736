"""The steps that a sentence-transformers model lists in its modules.json."""

from pathlib import PurePosixPath
from typing import Any, NamedTuple

from onnxq.errors import InputError
from onnxq.model.config_files import Source, find_file, listed_modules, read_config

_LIBRARY = "sentence_transformers."
_CONFIGURED = ("Pooling", "Dense", "LayerNorm")  # what these compute is in their configs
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
    steps = []
    for kind, folder in listed_modules(source):
        name = kind.rpartition(".")[2] if kind.startswith(_LIBRARY) else kind
        config = str(folder / "config.json")
        if name in _CONFIGURED and not find_file(source, config):
            raise InputError(
                f"{source} lacks {config}, which says how its {name} module works. "
                "Copy the model's subfolders too"
            )
        steps.append(Step(name, folder, read_config(source, config)))
    return steps


def pooling_modes(config: dict[str, Any]) -> list[str]:
    if named := config.get("pooling_mode"):
        return [named] if isinstance(named, str) else list(named)
    modes = [mode for mode, key in _MODE_SWITCHES.items() if config.get(f"pooling_mode_{key}")]
    return modes or ["mean"]

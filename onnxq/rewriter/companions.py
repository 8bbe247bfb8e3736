"""Take the tokenizer and config files along to an output in another folder."""

import json
from collections.abc import Iterable
from pathlib import Path

from onnxq.errors import warn

_GENAI_CONFIG = "genai_config.json"


def copy_companions(files: Iterable[Path], model: Path, output: Path, scratch: Path) -> list[str]:
    """Stage the files that an output in another folder lacks. Returns the names that it has."""
    if output.parent.samefile(model.parent):
        return []
    copied = []
    for file in files:
        content, destination = file.read_bytes(), output.parent / file.name
        if file.name == _GENAI_CONFIG:
            old, new = (json.dumps(path.name).encode() for path in (model, output))
            content = content.replace(old, new)
        if not destination.exists():
            (scratch / file.name).write_bytes(content)
        elif not destination.is_file() or destination.read_bytes() != content:
            warn(f"kept {destination}, which differs from the model's own {file}")
            continue
        copied.append(file.name)
    return copied

"""Reading text and JSONL files, however they were saved, a part at a time."""

import json
import os
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

from onnxq.errors import InputError, suggestion

_PART = 1 << 16  # characters


def read_documents(
    path: str | os.PathLike[str], *, blank_lines: bool = True
) -> Iterator[Iterable[str]]:
    """Yield each document as consecutive parts. A JSONL record is one document; so is a text file.

    Without `blank_lines`, a text file loses them, and ends in exactly one newline.
    """
    path = Path(path)
    if not path.is_file():
        raise InputError(f"{path}: {'is a folder' if path.is_dir() else 'no such file'}")
    if path.suffix.lower() in (".jsonl", ".ndjson"):
        for number, line in enumerate(_lines(path), start=1):
            if line.strip():
                yield [_text_field(line, f"{path}, line {number}")]
    elif blank_lines:
        yield _lines(path, _PART)
    else:
        yield _without_blank_lines(_lines(path, _PART))


def _without_blank_lines(parts: Iterable[str]) -> Iterator[str]:
    inside_line = False
    for part in parts:
        if inside_line or part.strip():
            inside_line = not part.endswith("\n")
            yield part
    if inside_line:
        yield "\n"


def _lines(path: Path, limit: int = -1) -> Iterator[str]:
    """Lines that end in a bare newline. One longer than `limit` comes in several parts."""
    with path.open("rb") as start:
        encoding = json.detect_encoding(start.read(4))  # UTF-8, 16 or 32, for any text
    try:
        with path.open(encoding=encoding) as file:
            for line in iter(partial(file.readline, limit), ""):
                if "\0" in line:
                    raise InputError(f"{path} is not text: it holds NUL bytes")
                yield line.lstrip("\ufeff")  # joined files have a mark at each joint
    except UnicodeError as error:
        raise InputError(f"{path} is not {encoding.upper()} text; save it as UTF-8") from error


def _text_field(line: str, place: str) -> str:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{place}: not JSON ({error}); JSONL has one object a line") from error
    if not isinstance(record, dict) or "text" not in record:
        hint = suggestion("text", record) if isinstance(record, dict) else ""
        raise InputError(f'{place}: expected an object with a "text" field.{hint}')
    if not isinstance(record["text"], str):
        raise InputError(f'{place}: "text" must be a string')
    # JSON can spell half of a surrogate pair, which no tokenizer accepts.
    return record["text"].replace("\r\n", "\n").encode(errors="replace").decode()

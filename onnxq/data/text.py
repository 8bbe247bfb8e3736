"""Reading text files and files of records, however they were saved, a piece at a time."""

import json
import os
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path

from onnxq.data.parts import Part, items_in, lines_in
from onnxq.data.records import (
    FIELDS,
    LONGEST_RECORD,
    ChatLog,
    Record,
    json_line_records,
    json_list_records,
    table_records,
)
from onnxq.errors import InputError, warn

Document = Iterable[str] | ChatLog  # a text comes in consecutive pieces

_PIECE = 1 << 16  # characters


def read_documents(
    path: str | os.PathLike[str], *, blank_lines: bool = True, part: Part = "all"
) -> Iterator[Document]:
    """Each text or chat log of a file of records; or a text file, as one document.

    Without `blank_lines`, a text file loses them, and ends in exactly one newline.
    """
    records = _stored_records(Path(path))
    if records is None:
        lines = lines_in(part, _lines(Path(path), _PIECE))
        yield lines if blank_lines else _without_blank_lines(lines)
        return
    for record in items_in(part, records):
        yield from [record] if isinstance(record, ChatLog) else ([text] for text in record)


def read_records(
    path: str | os.PathLike[str], *, tabs: bool = False, part: Part = "all"
) -> Iterator[Record]:
    """Each record that holds text. In a text file it is a line, which `tabs` splits into texts."""
    records = _stored_records(Path(path))
    if records is None:
        lines = lines_in(part, _lines(Path(path), _PIECE))
        records = (_cells(line) if tabs else [line] for line in lines)
    else:
        records = items_in(part, records)
    for record in records:
        is_chat = isinstance(record, ChatLog)
        stripped = [
            text.strip() for text in (record.texts() if isinstance(record, ChatLog) else record)
        ]
        texts = [text for text in stripped if text]
        if texts and stripped[0] and not is_chat:
            yield texts
        else:  # there is no query, and the first text must not pass for one
            yield from ([text] for text in texts)


def _cells(line: str) -> Record:
    """Ids and labels are left out."""
    return [cell for cell in line.split("\t") if any(map(str.isalpha, cell))]


def _stored_records(path: Path) -> Iterator[Record | ChatLog] | None:
    """None for plain text."""
    if not path.is_file():
        raise InputError(f"{path}: {'is a folder' if path.is_dir() else 'no such file'}")
    suffix = path.suffix.lower()
    if suffix in (".json", ".jsonl", ".ndjson"):
        if is_one_list(path):
            return json_list_records(_lines(path, _PIECE), path)
        return json_line_records(read_lines(path), path)
    if suffix not in (".csv", ".tsv"):
        return None
    records = table_records(read_lines(path), path)
    if records is None:
        warn(f"{path} has no header that names {FIELDS}, so it is read as plain text")
    return records


def is_one_list(path: Path) -> bool:
    """As against an object or a list on each line. People use either suffix for both."""
    pieces = (piece for piece in _lines(path, _PIECE) if not piece.isspace())
    first = next(pieces, "")
    if not first.lstrip().startswith("["):
        return False
    line_end = next((piece for piece in chain([first], pieces) if piece.endswith("\n")), "")
    following = next(pieces, "")
    return not (line_end.rstrip().endswith("]") and following)


def _without_blank_lines(pieces: Iterable[str]) -> Iterator[str]:
    inside_line = False
    for piece in pieces:
        if inside_line or piece.strip():
            inside_line = not piece.endswith("\n")
            yield piece
    if inside_line:
        yield "\n"


def read_lines(path: Path) -> Iterator[str]:
    """Whole lines, which end in a bare newline."""
    for number, line in enumerate(_lines(path, LONGEST_RECORD + 1), start=1):
        if len(line) > LONGEST_RECORD:
            raise InputError(f"{path}, line {number}: it has over {LONGEST_RECORD:,} characters")
        yield line


def _lines(path: Path, limit: int) -> Iterator[str]:
    """Lines that end in a bare newline. One longer than `limit` comes in several pieces."""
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

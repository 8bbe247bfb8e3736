"""Reading text files and files of records, however they were saved, a part at a time."""

import json
import os
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path

from onnxq.data.parts import Part, items_in, lines_in
from onnxq.data.records import FIELDS, Record, json_line_records, json_list_records, table_records
from onnxq.errors import InputError, warn

_PART = 1 << 16  # characters


def read_documents(
    path: str | os.PathLike[str], *, blank_lines: bool = True, part: Part = "all"
) -> Iterator[Iterable[str]]:
    """Yield each document as consecutive parts. A record's text is one; so is a text file.

    Without `blank_lines`, a text file loses them, and ends in exactly one newline.
    """
    path = Path(path)
    if (records := _stored_records(path)) is not None:
        yield from ([text] for record in items_in(part, records) for text in record)
    elif blank_lines:
        yield lines_in(part, _lines(path, _PART))
    else:
        yield _without_blank_lines(lines_in(part, _lines(path, _PART)))


def read_records(
    path: str | os.PathLike[str], *, tabs: bool = False, part: Part = "all"
) -> Iterator[Record]:
    """Each record that holds text. In a text file it is a line, which `tabs` splits into texts."""
    records = _stored_records(Path(path))
    if records is None:
        lines = lines_in(part, _lines(Path(path), _PART))
        records = (_cells(line) if tabs else [line] for line in lines)
    else:
        records = items_in(part, records)
    for record in records:
        texts = [text.strip() for text in record if text.strip()]
        if texts and record[0].strip():
            yield texts
        else:  # with its query blank, the first passage must not pass for one
            yield from ([text] for text in texts)


def _cells(line: str) -> Record:
    """Ids and labels are left out."""
    return [cell for cell in line.split("\t") if any(map(str.isalpha, cell))]


def _stored_records(path: Path) -> Iterator[Record] | None:
    """None for plain text."""
    if not path.is_file():
        raise InputError(f"{path}: {'is a folder' if path.is_dir() else 'no such file'}")
    suffix = path.suffix.lower()
    if suffix in (".json", ".jsonl", ".ndjson"):
        if _is_one_list(path):
            return json_list_records("".join(_lines(path)), path)
        return json_line_records(_lines(path), path)
    if suffix not in (".csv", ".tsv"):
        return None
    records = table_records(_lines(path), path)
    if records is None:
        warn(f"{path} has no header that names {FIELDS}, so it is read as plain text")
    return records


def _is_one_list(path: Path) -> bool:
    """As against a list on each line. People use either suffix for both."""
    start = list(islice(filter(None, map(str.strip, _lines(path))), 2))
    return bool(start) and start[0][0] == "[" and (len(start) == 1 or start[0][-1] != "]")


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

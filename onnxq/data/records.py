"""The texts in the records of a JSON or CSV file, under the names that data sets give them."""

import csv
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from pathlib import Path
from typing import Any

from onnxq.errors import InputError, suggestion

# One text, or a query and the passages that go with it.
Record = list[str]

FIELDS = '"text", or "query" and "passage"'

# These are matched in lower case, without spaces or underscores.
_TEXTS = ("text", "sentence", "content", "passage", "document", "article", "review", "source")
_QUERIES = ("query", "question", "anchor", "premise", "sentence1", "question1", "text1", "texta")
_PASSAGES = re.compile(
    r"(passage|doc|document|context|candidate|answer|text|pos|positive|neg|negative)s?\d*"
    r"|(positive|negative)passages|hypothesis|sentence2?|question2|textb"
)
_MOST_TITLE_ROWS = 10


def _text_keys(keys: Iterable[str]) -> list[str]:
    """The keys that hold text, the query's first."""
    known = {re.sub(r"[\W_]", "", key.lower()): key for key in keys}
    if "text" in known and "query" not in known:
        return [known[name] for name in ("text", "textpair") if name in known]
    if query := next((name for name in _QUERIES if name in known), None):
        passages = [name for name in known if name != query and _PASSAGES.fullmatch(name)]
        return [known[name] for name in (query, *passages)]
    return [known[name] for name in _TEXTS if name in known][:1]


def json_line_records(lines: Iterable[str], path: Path) -> Iterator[Record]:
    for number, line in enumerate(lines, start=1):
        if line.strip():
            place = f"{path}, line {number}"
            yield _record(_parse(line, place, "; JSONL has one object a line"), place)


def json_list_records(text: str, path: Path) -> Iterator[Record]:
    for number, value in enumerate(_parse(text, str(path)), start=1):
        yield _record(value, f"{path}, item {number}")


def _parse(text: str, place: str, hint: str = "") -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{place}: not JSON ({error}){hint}") from error


def _record(value: Any, place: str) -> Record:
    if isinstance(value, str | list):  # a bare text, or a pair as rerankers take it
        return _strings(value, f"{place}: each item")
    keys = _text_keys(value) if isinstance(value, Mapping) else []
    if not keys:
        hint = suggestion("text", value) if isinstance(value, Mapping) else ""
        raise InputError(f"{place}: expected an object with {FIELDS}.{hint}")
    if not isinstance(value[keys[0]], str):
        raise InputError(f'{place}: "{keys[0]}" must be a string')
    filled = (key for key in keys if value[key] is not None)
    return [text for key in filled for text in _strings(value[key], f'{place}: "{key}"')]


def _strings(value: Any, place: str) -> list[str]:
    items = value if isinstance(value, list) else [value]
    texts = [item.get("text") if isinstance(item, Mapping) else item for item in items]
    if not all(isinstance(text, str) for text in texts):
        raise InputError(f"{place} must be a string, or a list of strings")
    # JSON can spell half of a surrogate pair, which no tokenizer accepts.
    return [str(text).replace("\r\n", "\n").encode(errors="replace").decode() for text in texts]


def table_records(lines: Iterator[str], path: Path) -> Iterator[Record] | None:
    """The rows of a CSV or TSV file. None if no row near its top names a column of text."""
    for number, line in enumerate(islice(lines, _MOST_TITLE_ROWS + 1)):
        # A tab wins a tie, so that the commas of a lone column stay in its text.
        delimiter = max("\t,;|", key=line.count)
        if _text_keys(cell.strip('"\n') for cell in line.split(delimiter)):
            return _rows(chain([line], lines), delimiter, path, number)
    return None


def _rows(lines: Iterable[str], delimiter: str, path: Path, skipped: int) -> Iterator[Record]:
    reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=True)
    try:
        header = next(reader)
        columns = [header.index(key) for key in _text_keys(header)]
        for row in reader:
            if any(cell.strip() for cell in row[len(header) :]):
                raise csv.Error(f"it has {len(row)} cells, and the header {len(header)}")
            if row != header:  # joined files repeat it
                yield [row[column] if column < len(row) else "" for column in columns]
    except csv.Error as error:
        raise InputError(
            f"{path}, line {skipped + reader.line_num}: {error}. A text that holds "
            f"{delimiter!r} or a quote goes in quotes, with its own quotes doubled"
        ) from error

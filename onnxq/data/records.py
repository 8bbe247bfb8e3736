"""The texts in the records of a JSON or CSV file, under the names that data sets give them."""

import csv
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, count, islice
from pathlib import Path
from typing import Any

from onnxq.errors import InputError, suggestion
from onnxq.model.chat_messages import checked_messages, text_of

# One text, or a query and the passages that go with it.
Record = list[str]

FIELDS = '"text", or "query" and "passage"'
LONGEST_RECORD = 1 << 28  # characters

# These are matched in lower case, without spaces or underscores.
_TEXTS = ("text", "sentence", "content", "passage", "document", "article", "review", "source")
_QUERIES = ("query", "question", "anchor", "premise", "sentence1", "question1", "text1", "texta")
_PASSAGES = re.compile(
    r"(passage|doc|document|context|candidate|answer|text|pos|positive|neg|negative)s?\d*"
    r"|(positive|negative)passages|hypothesis|sentence2?|question2|textb"
)
_MOST_TITLE_ROWS = 10
_CHATS = ("messages", "conversation", "conversations")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_SURROGATE = re.compile("[\ud800-\udfff]")  # JSON can spell half a pair, which no tokenizer takes
_NOT_SPACE = re.compile(r"\S")


@dataclass(frozen=True)
class ChatLog:
    """A record that holds a conversation."""

    messages: list[Any]
    tools: Any
    arguments: Any  # for the chat template
    place: str  # where it stands, for errors

    def texts(self) -> list[str]:
        """What is said, for a model that has no use for the roles."""
        try:
            contents = [message.get("content") for message in checked_messages(self.messages)]
        except InputError as error:
            raise InputError(f"{self.place}: {error}") from error
        return [text for content in contents if (text := text_of(content))]


def _text_keys(keys: Iterable[str]) -> list[str]:
    """The keys that hold text, the query's first."""
    known = {re.sub(r"[\W_]", "", key.lower()): key for key in keys}
    if "text" in known and "query" not in known:
        return [known[name] for name in ("text", "textpair") if name in known]
    if query := next((name for name in _QUERIES if name in known), None):
        passages = [name for name in known if name != query and _PASSAGES.fullmatch(name)]
        return [known[name] for name in (query, *passages)]
    return [known[name] for name in _TEXTS if name in known][:1]


def json_line_records(lines: Iterable[str], path: Path) -> Iterator[Record | ChatLog]:
    for number, line in enumerate(lines, start=1):
        if _NOT_SPACE.search(line):
            place = f"{path}, line {number}"
            try:
                value = json.loads(line)
            except (ValueError, RecursionError) as error:
                hint = "JSONL has one object a line"
                raise InputError(f"{place}: not JSON ({error}); {hint}") from error
            yield _record(value, place)


def json_list_records(parts: Iterator[str], path: Path) -> Iterator[Record | ChatLog]:
    """The items of one long JSON list, which is read only as far as they are asked for."""
    stream = _JsonStream(parts)
    stream.take("[")
    for number in count(1):
        place = f"{path}, item {number}"
        try:
            if stream.take("]"):
                if stream.peek():
                    raise ValueError("there is more after the end of the list")
                return
            if number > 1 and not stream.take(","):
                raise ValueError("a comma or the end of the list should come before it")
            value = stream.value()
        except InputError:
            raise
        except (ValueError, RecursionError) as error:
            raise InputError(f"{place}: not JSON ({getattr(error, 'msg', error)})") from error
        yield _record(value, place)


class _JsonStream:
    def __init__(self, parts: Iterator[str]) -> None:
        self._parts, self._text, self._at = parts, "", 0

    def peek(self) -> str:
        """The next character that is not a space; empty at the end."""
        while not (found := _NOT_SPACE.search(self._text, self._at)):
            self._at = len(self._text)
            if not self._read_more():
                return ""
        self._at = found.start()
        return found.group()

    def take(self, mark: str) -> bool:
        is_next = self.peek() == mark
        self._at += is_next
        return is_next

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, self._at = json.JSONDecoder().raw_decode(self._text, self._at)
                return value
            except ValueError:  # which may only mean that the value goes on
                if len(self._text) - self._at > LONGEST_RECORD or not self._read_more():
                    raise

    def _read_more(self) -> bool:
        """Double what is held, so that a long value is parsed only a few times."""
        held, added = [self._text[self._at :]], 0
        for part in self._parts:
            held.append(part)
            added += len(part)
            if added > len(held[0]):
                break
        self._text, self._at = "".join(held), 0
        return added > 0


def _record(value: Any, place: str) -> Record | ChatLog:
    if log := _chat_log(value, place):
        return log
    if isinstance(value, str | list):  # a bare text, or a pair as rerankers take it
        return _strings(value, f"{place}: each item")
    keys = _text_keys(value) if isinstance(value, Mapping) else []
    if not keys:
        hint = suggestion("text", value) if isinstance(value, Mapping) else ""
        raise InputError(f'{place}: expected an object with "messages", {FIELDS}.{hint}')
    if not isinstance(value[keys[0]], str):
        raise InputError(f'{place}: "{keys[0]}" must be a string')
    filled = (key for key in keys if value[key] is not None)
    return [text for key in filled for text in _strings(value[key], f'{place}: "{key}"')]


def _chat_log(value: Any, place: str) -> ChatLog | None:
    """A record with "text" as well has been through a template already, so that is read instead."""
    if isinstance(value, list) and value and isinstance(value[0], Mapping) and "role" in value[0]:
        value = {"messages": value}
    if not isinstance(value, Mapping) or isinstance(value.get("text"), str):
        return None
    fields = {key.lower(): field for key, field in value.items()}
    messages = next((fields[key] for key in _CHATS if isinstance(fields.get(key), list)), None)
    if messages is None:
        return None
    turns = [_from_sharegpt(message) for message in messages]
    return ChatLog(turns, fields.get("tools") or None, fields.get("chat_template_kwargs"), place)


def _from_sharegpt(message: Any) -> Any:
    if not isinstance(message, Mapping) or not isinstance(speaker := message.get("from"), str):
        return message
    return {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": message.get("value")}


def _strings(value: Any, place: str) -> list[str]:
    items = value if isinstance(value, list) else [value]
    texts = [item.get("text") if isinstance(item, Mapping) else item for item in items]
    if not all(isinstance(text, str) for text in texts):
        raise InputError(f"{place} must be a string, or a list of strings")
    return [_SURROGATE.sub("?", str(text).replace("\r\n", "\n")) for text in texts]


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

    def next_row() -> list[str] | None:
        usual = csv.field_size_limit(LONGEST_RECORD)  # which is the whole program's setting
        try:
            return next(reader, None)
        finally:
            csv.field_size_limit(usual)

    try:
        header = next_row() or []
        columns = [header.index(key) for key in _text_keys(header)]
        for row in iter(next_row, None):
            if any(cell.strip() for cell in row[len(header) :]):
                raise csv.Error(f"it has {len(row)} cells, and the header {len(header)}")
            if row != header:  # joined files repeat it
                yield [row[column] if column < len(row) else "" for column in columns]
    except csv.Error as error:
        raise InputError(
            f"{path}, line {skipped + reader.line_num}: {error}. A text that holds "
            f"{delimiter!r} or a quote goes in quotes, with its own quotes doubled"
        ) from error

"""Samples for a model that reads one text, or one pair of texts, at a time."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

import numpy as np
from tokenizers import Encoding, Tokenizer

from onnxq.data.parts import Part
from onnxq.data.records import Record
from onnxq.data.text import read_records
from onnxq.data.windows import leading_text, token_samples, token_windows
from onnxq.errors import warn
from onnxq.files import PathLike
from onnxq.model.interface import IDS, Interface, Sample
from onnxq.model.task import Task
from onnxq.model.tokenizer import tokenizer_errors

QUERY = "onnxq.query"  # in a sample of pairs, a number for each row's query

_LINES_A_QUERY = 9
_QUERY_WORDS = 16


def example_samples(
    path: PathLike,
    tokenizer: Tokenizer,
    length: int,
    interface: Interface,
    task: Task | None,
    part: Part,
) -> Iterator[Sample]:
    """A sample for each text; or for each pair, if the `task` is to score pairs."""
    kind = task.kind if task else None
    records = read_records(path, tabs=kind == "reranker", part=part)
    if kind == "reranker":
        return pair_samples(_as_pairs(records, path), tokenizer, length, interface)
    if kind == "classifier":
        return pair_samples(records, tokenizer, length, interface)
    documents = ([text] for record in records for text in record)
    windows = token_windows(documents, tokenizer, length, special_tokens=True)
    return token_samples(windows, interface)


def _as_pairs(records: Iterator[Record], path: PathLike) -> Iterator[Record]:
    """Neighbouring lines share a subject, as do the passages that a search hands a reranker."""
    has_warned = False
    for record in records:
        if len(record) > 1:
            yield record
            continue
        if not has_warned:
            has_warned = True
            warn(
                f"{path} has texts without a query, so the start of every {_LINES_A_QUERY}th is "
                'the query for the next ones. To give your own, use .jsonl with "query" and '
                '"passages"'
            )
        following = list(islice(records, _LINES_A_QUERY - 1))
        passages = [other[0] for other in following if len(other) == 1]
        yield [
            " ".join(record[0].split(maxsplit=_QUERY_WORDS)[:_QUERY_WORDS]),
            *(passages or record),
        ]
        yield from (other for other in following if len(other) > 1)


def pair_samples(
    records: Iterable[Record], tokenizer: Tokenizer, length: int, interface: Interface
) -> Iterator[Sample]:
    """A row for each lone text, and for each passage after its query. Long ones lose their end."""
    tokens = interface.text_inputs()
    encoded = _encoded(records, tokenizer, length)
    while rows := list(islice(encoded, tokens.fixed_batch or 1)):
        (sample,) = token_samples((np.array(row.ids) for _, row in rows), interface)
        types, queries = np.zeros_like(sample[IDS]), np.zeros(len(sample[IDS]), np.int64)
        for index, (query, row) in enumerate(rows):
            types[index, : len(row)], queries[index] = row.type_ids, query
        sample[QUERY] = queries
        if port := tokens.token_types:
            # A model with one type may come with a tokenizer that writes two.
            types = np.minimum(types, interface.limits.get(port.name, 2) - 1)
            sample |= {"token_type_ids": types, port.name: types}
        yield sample


def _encoded(
    records: Iterable[Record], tokenizer: Tokenizer, length: int
) -> Iterator[tuple[int, Encoding]]:
    cutting = Tokenizer.from_str(tokenizer.to_str())
    cutting.enable_truncation(length)
    for record in records:
        query, *passages = (leading_text(tokenizer, text, length) for text in record)
        seconds: Sequence[str | None] = passages or (None,)
        for passage in seconds:
            with tokenizer_errors():
                encoding = cutting.encode(query, passage)
            if len(encoding):
                yield hash(query), encoding

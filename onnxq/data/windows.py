"""Cutting documents into windows of tokens, and windows into samples."""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice

import numpy as np
from tokenizers import Encoding, Tokenizer

from onnxq.data.records import ChatLog
from onnxq.data.text import Document
from onnxq.errors import InputError
from onnxq.model.interface import IDS, MASK, Interface, Sample
from onnxq.model.tokenizer import tokenizer_errors

WINDOW = 512
_SHORTEST_WINDOW = 8
_CHARACTERS_AT_ONCE = 1 << 17
_TOKENS_OF_CONTEXT = 128  # a word that is cut short may tokenize otherwise
# Tokens do not span the start of a space between two words, so text is cut there.
_LAST_WORD_GAP = re.compile(r".*\w(?= \w)", re.DOTALL)


def token_windows(
    documents: Iterable[Document],
    tokenizer: Tokenizer,
    length: int,
    *,
    special_tokens: bool,
    chat_tokens: Callable[[ChatLog], list[int]] | None = None,
) -> Iterator[np.ndarray]:
    """Consecutive windows of `length` tokens. The last of each document may be shorter.

    Without `chat_tokens`, which brings its own special tokens, each message of a log is a document.
    """
    before, after = added_tokens(tokenizer) if special_tokens else ([], [])
    room = length - len(before) - len(after)
    if room < 1:
        raise InputError(f"a window of {length} has no room beside the special tokens")

    def text_windows(pieces: Iterable[str]) -> Iterator[np.ndarray]:
        encodings = (_encode(tokenizer, text, special_tokens=False) for text in _passages(pieces))
        tokens = (token for encoding in encodings for token in encoding.ids)
        while window := list(islice(tokens, room)):
            yield np.array(before + window + after, np.int64)

    for document in documents:
        if not isinstance(document, ChatLog):
            yield from text_windows(document)
        elif chat_tokens is None:
            yield from (window for text in document.texts() for window in text_windows([text]))
        else:
            ids = np.array(chat_tokens(document), np.int64)
            yield from (ids[start : start + length] for start in range(0, len(ids), length))


def leading_text(tokenizer: Tokenizer, text: str, tokens: int) -> str:
    """Enough of `text` for more than `tokens` tokens, as tokenizing takes 100 bytes a character."""
    taken = ""
    for passage in _passages([text]) if len(text) > 4 * tokens else ():
        ends = [end for _, end in _encode(tokenizer, passage, special_tokens=False).offsets]
        if len(ends) > tokens + _TOKENS_OF_CONTEXT:
            return taken + passage[: ends[tokens + _TOKENS_OF_CONTEXT]]
        taken, tokens = taken + passage, max(tokens - len(ends), 0)
    return text


def added_tokens(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """What the tokenizer puts before and after a text."""
    encoding = _encode(tokenizer, "a", special_tokens=True)
    inside = [index for index, source in enumerate(encoding.sequence_ids) if source is not None]
    return (encoding.ids[: inside[0]], encoding.ids[inside[-1] + 1 :]) if inside else ([], [])


def _encode(tokenizer: Tokenizer, text: str, *, special_tokens: bool) -> Encoding:
    with tokenizer_errors():
        return tokenizer.encode(text, add_special_tokens=special_tokens)


def _passages(pieces: Iterable[str]) -> Iterator[str]:
    """The same text, in stretches that are short enough to tokenize at once."""
    pending = ""
    for piece in pieces:
        for start in range(0, len(piece), _CHARACTERS_AT_ONCE):
            pending += piece[start : start + _CHARACTERS_AT_ONCE]
            if len(pending) >= _CHARACTERS_AT_ONCE:
                gap = _LAST_WORD_GAP.match(pending)
                cut = gap.end() if gap else len(pending)
                yield pending[:cut]
                pending = pending[cut:]
    yield pending


def token_samples(windows: Iterable[np.ndarray], interface: Interface) -> Iterator[Sample]:
    """One window a sample. A model of fixed shape gets padding, which the mask marks."""
    tokens = interface.text_inputs()
    remaining = iter(windows)
    while rows := list(islice(remaining, tokens.fixed_batch or 1)):
        shape = (tokens.fixed_batch or 1, tokens.fixed_length or max(map(len, rows)))
        ids, mask = np.zeros(shape, np.int64), np.zeros(shape, np.int64)
        for index, row in enumerate(rows):
            ids[index, : len(row)] = row
            mask[index, : len(row)] = 1
        if ids.max() >= (interface.vocabulary or np.inf):
            raise InputError(
                f"the tokenizer gave token {ids.max()}, but the model has only "
                f"{interface.vocabulary}: is it this model's tokenizer?"
            )
        yield {IDS: ids, MASK: mask}


def longest_window(interface: Interface, run: Callable[[Sample], object]) -> int:
    """WINDOW, or less for a model with fewer positions, which only a failed run reveals."""
    if fixed := interface.text_inputs().fixed_length:
        return fixed
    length = WINDOW
    while True:
        try:
            run(next(token_samples([np.zeros(length, np.int64)], interface)))
            return length
        except InputError:
            length //= 2
            if length < _SHORTEST_WINDOW:
                raise

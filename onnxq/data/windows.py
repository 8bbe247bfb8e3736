"""Cutting documents into windows of tokens, and windows into samples."""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice

import numpy as np
from tokenizers import Encoding, Tokenizer

from onnxq.errors import InputError
from onnxq.model.interface import IDS, MASK, Interface, Sample
from onnxq.model.tokenizer import tokenizer_errors

WINDOW = 512
_SHORTEST_WINDOW = 8
_CHARACTERS_AT_ONCE = 1 << 17
# Tokens do not span the start of a space between two words, so text is cut there.
_LAST_WORD_GAP = re.compile(r".*\w(?= \w)", re.DOTALL)


def token_windows(
    documents: Iterable[Iterable[str]], tokenizer: Tokenizer, length: int, *, special_tokens: bool
) -> Iterator[np.ndarray]:
    """Consecutive windows of `length` tokens. The last of each document may be shorter."""
    before, after = added_tokens(tokenizer) if special_tokens else ([], [])
    room = length - len(before) - len(after)
    if room < 1:
        raise InputError(f"a window of {length} has no room beside the special tokens")
    for document in documents:
        tokens = (
            token
            for passage in _passages(document)
            for token in _encode(tokenizer, passage, special_tokens=False).ids
        )
        while window := list(islice(tokens, room)):
            yield np.array(before + window + after, np.int64)


def added_tokens(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """What the tokenizer puts before and after a text."""
    encoding = _encode(tokenizer, "a", special_tokens=True)
    inside = [index for index, source in enumerate(encoding.sequence_ids) if source is not None]
    return (encoding.ids[: inside[0]], encoding.ids[inside[-1] + 1 :]) if inside else ([], [])


def _encode(tokenizer: Tokenizer, text: str, *, special_tokens: bool) -> Encoding:
    with tokenizer_errors():
        return tokenizer.encode(text, add_special_tokens=special_tokens)


def _passages(parts: Iterable[str]) -> Iterator[str]:
    pending = ""
    for part in parts:
        pending += part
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

"""What an encoder-decoder's generation config forbids or forces, as transformers reads it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from onnxq.errors import InputError
from onnxq.model.generation_config import as_list


def first_tokens(settings: Mapping[str, Any]) -> list[int]:
    for key in ("decoder_start_token_id", "bos_token_id"):
        if tokens := as_list(settings.get(key)):
            return tokens
    raise InputError("the model's config has no decoder_start_token_id, which begins each text")


class Rules:
    """For a text that begins with `given` tokens, and may grow by `limit`.

    `source` holds the tokens that the encoder read.
    """

    def __init__(
        self, settings: Mapping[str, Any], given: int, limit: int, source: Sequence[int] = ()
    ) -> None:
        self._get, self._given, self._limit, self._source = settings.get, given, limit, source
        self._ends = as_list(self._get("eos_token_id"))
        new = self._get("min_new_tokens")
        self._shortest = given + new if new else self._get("min_length") or 0

    def apply(self, scores: np.ndarray, text: list[int]) -> None:
        """Set the score of each token that cannot follow `text` to minus infinity."""
        if forced := self._forced(len(text)):
            scores[:] = -np.inf
            scores[forced] = 0
        else:
            scores[[token for token in self._banned(text) if token < len(scores)]] = -np.inf

    def _forced(self, length: int) -> list[int]:
        is_last = length == self._given + self._limit - 1
        last = as_list(self._get("forced_eos_token_id")) if is_last else []
        return last or (as_list(self._get("forced_bos_token_id")) if length == 1 else [])

    def _banned(self, text: list[int]) -> Iterator[int]:
        yield from as_list(self._get("suppress_tokens"))
        if len(text) == self._given:
            yield from as_list(self._get("begin_suppress_tokens"))
        if len(text) < self._shortest:
            yield from self._ends
        phrases = [p for p in self._get("bad_words_ids") or () if p[1:] or p[0] not in self._ends]
        phrases += _ngrams(text, self._get("no_repeat_ngram_size"))
        phrases += _ngrams(list(self._source), self._get("encoder_no_repeat_ngram_size"))
        yield from (last for *lead, last in phrases if not lead or text[-len(lead) :] == lead)


def _ngrams(tokens: list[int], size: int | None) -> list[list[int]]:
    return [tokens[at : at + size] for at in range(len(tokens) - size + 1)] if size else []

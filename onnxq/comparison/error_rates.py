"""How far the texts that two models write are apart."""

import re
from collections.abc import Sequence
from typing import Any

_EXAMPLES_KEPT = 5
# Chinese and Japanese have no spaces, so there each character counts as a word.
_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\s\u3040-\u30ff\u3400-\u9fff]+")
_PUNCTUATION = "\"'.,;:!?()[]-…“”‘’«»。、！？，"  # noqa: RUF001


def words(text: str) -> list[str]:
    """Without case, or the punctuation around them."""
    stripped = (word.strip(_PUNCTUATION) for word in _WORD.findall(text.casefold()))
    return [word for word in stripped if word]


def edit_distance(expected: Sequence[str], actual: Sequence[str]) -> int:
    """The fewest insertions, deletions and substitutions that turn one into the other."""
    above = list(range(len(actual) + 1))
    for row, wanted in enumerate(expected, start=1):
        costs = [row]
        for column, given in enumerate(actual):
            costs.append(
                min(above[column] + (wanted != given), above[column + 1] + 1, costs[-1] + 1)
            )
        above = costs
    return above[-1]


class TextTotals:
    def __init__(self) -> None:
        self.count = self._same = self._words = self._edits = 0
        self._changed: list[dict[str, str]] = []
        self._transcripts = self._true_words = self._expected_errors = self._actual_errors = 0

    def add(self, expected: str, actual: str, transcript: str | None = None) -> None:
        ours, theirs = words(expected), words(actual)
        if transcript is not None:
            said = words(transcript)
            self._transcripts += 1
            self._true_words += len(said)
            self._expected_errors += edit_distance(said, ours)
            self._actual_errors += edit_distance(said, theirs)
        edits = edit_distance(ours, theirs)
        self.count += 1
        self._same += not edits
        self._words += len(ours)
        self._edits += edits
        if edits and len(self._changed) < _EXAMPLES_KEPT:
            self._changed.append({"reference": expected.strip(), "candidate": actual.strip()})

    def figures(self) -> dict[str, Any]:
        """Two silences agree, but show nothing."""
        is_measured = self._words or self._edits
        figures: dict[str, Any] = {
            "examples": self.count,
            "same_text": self._same / self.count if is_measured else None,
            "word_error_rate": self._edits / max(self._words, 1) if is_measured else None,
            "changed_texts": self._changed,
        }
        if self._true_words:
            figures["transcripts"] = self._transcripts
            figures["transcript_error_rate"] = self._actual_errors / self._true_words
            figures["reference_transcript_error_rate"] = self._expected_errors / self._true_words
        return figures

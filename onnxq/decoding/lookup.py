"""Guess a text's next tokens: those that followed its last few tokens when they came before.

One pass then checks the guesses, for much less than a step for each.
"""

from collections import defaultdict

_KEY = 2  # tokens by which earlier places are found
_PLACES = 8  # the latest of those are tried, and the longest match wins
# Tokens that must match, and how many are then guessed. Each size of pass is bound and proved once,
# so there are few. The kernels give up to eight tokens the bits of steps.
_GUESSES = ((24, 7), (4, 3), (_KEY, 1))
_LONGEST_MATCH = _GUESSES[0][0]

# The back-off keeps a credit, in steps. It is counted and not timed, so that a run can be repeated.
_GUESS_PRICE = 0.27  # what each guess adds to a pass
_FIRST_CREDIT, _MOST_CREDIT = 1.0, 2.0
_CREDIT_TO_GAMBLE = 1.5  # on a match of the key alone
_ALLOWANCE = 0.01  # regained with each token, so that guessing starts again


class Lookup:
    """For one text, which only grows."""

    def __init__(self, text: list[int]) -> None:
        self._text = text
        # Where the tokens lie that followed each key.
        self._followers: dict[tuple[int, ...], list[int]] = defaultdict(list)
        self._indexed = _KEY
        self._credit = _FIRST_CREDIT

    def guess(self, most: int) -> list[int]:
        text = self._text
        for end in range(self._indexed, len(text)):
            self._followers[tuple(text[end - _KEY : end])].append(end)
        self._indexed = max(self._indexed, len(text))
        self._credit = min(self._credit + _ALLOWANCE, _MOST_CREDIT)
        places = self._followers.get(tuple(text[-_KEY:]))
        if not places or self._credit < _GUESS_PRICE:
            return []
        matched, at = max((self._match_length(at), at) for at in places[-_PLACES:])
        if matched == _KEY and self._credit < _CREDIT_TO_GAMBLE:
            return []
        counts = (count for needed, count in _GUESSES if matched >= needed and count <= most)
        count = next(counts, 0)
        # A match that runs into the end of the text is a cycle, and goes round again.
        return (text[at : at + count] * count)[:count]

    def learn(self, guessed: int, right: int) -> None:
        self._credit += right - _GUESS_PRICE * guessed

    def _match_length(self, at: int) -> int:
        """How many of the tokens before `at` are also the text's last."""
        text, length, longest = self._text, _KEY, min(at, _LONGEST_MATCH)
        while length < longest and text[at - length - 1] == text[-length - 1]:
            length += 1
        return length

"""Guess a text's next tokens: those that followed its last few tokens the last time that they came.

One pass then checks the guesses, for little more than the price of a step.
"""

MOST_GUESSES = 3  # the CPU kernels give up to four tokens the bits that each would get alone

_KEY = 3  # tokens that must match for one guess
_SURE = 5  # and for all of them
# The back-off is counted in steps, not timed, so that a run can be repeated.
_PASS_PRICE, _GUESS_PRICE = 0.15, 0.2  # what a pass costs over a step, and what each guess adds
_CREDIT = 2.0  # the most that wrong guesses may waste in a row
_ALLOWANCE = 0.01  # regained with each token, so that guessing starts again


class Lookup:
    """For one text, which only grows."""

    def __init__(self, text: list[int]) -> None:
        self._text = text
        self._followers: dict[tuple[int, ...], int] = {}  # where the token after each key lies
        self._indexed = _KEY
        self._credit = _CREDIT

    def guess(self, most: int) -> list[int]:
        text = self._text
        for end in range(self._indexed, len(text)):
            self._followers[tuple(text[end - _KEY : end])] = end
        self._indexed = max(self._indexed, len(text))
        self._credit = min(self._credit + _ALLOWANCE, _CREDIT)
        at = self._followers.get(tuple(text[-_KEY:]))
        if at is None or self._credit < _PASS_PRICE + _GUESS_PRICE:
            return []
        is_sure = at >= _SURE and text[at - _SURE : at] == text[-_SURE:]
        count = min(most, MOST_GUESSES if is_sure else 1)
        # A match that runs into the end of the text is a cycle, and goes round again.
        return (text[at : at + count] * count)[:count]

    def learn(self, guessed: int, right: int) -> None:
        self._credit += right - _PASS_PRICE - _GUESS_PRICE * guessed

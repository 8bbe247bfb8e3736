"""Choosing the next token from the logits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from onnxq.decoding.logits_rules import Rule
from onnxq.decoding.loop import NOT_FINITE
from onnxq.errors import InputError

_COLDEST, _HOTTEST = 1e-30, 1e30  # temperatures are float32
_BLOCK = 256  # tokens


@dataclass(frozen=True)
class Sampling:
    """The steps apply in transformers' order: temperature, top-k, top-p."""

    temperature: float = 0.0  # 0 is greedy
    top_k: int | None = None
    top_p: float | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise InputError(f"the temperature must be 0 or more; got {self.temperature}")
        if self.top_k is not None and self.top_k < 1:
            raise InputError(f"top-k must be at least 1; got {self.top_k}")
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise InputError(f"top-p must be above 0 and at most 1; got {self.top_p}")

    def candidates(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The tokens that may be drawn, and their probabilities."""
        tokens = _all_tokens(len(scores))
        if self.top_k is not None and self.top_k < len(scores):
            tokens = np.argpartition(scores, -self.top_k)[-self.top_k :]
            scores = scores[tokens]
        temperature = np.float32(min(max(self.temperature, _COLDEST), _HOTTEST))
        with np.errstate(over="ignore"):
            weights = scores - scores.max()
            weights /= temperature
            np.exp(weights, out=weights)
        if self.top_p is not None and self.top_p < 1:
            # Tokens below this weigh under 1 - p together, so they need no place in the order.
            total = float(weights.sum())
            likely = np.flatnonzero(weights >= (1 - self.top_p) * total / len(weights))
            order = likely[np.argsort(-weights[likely])]
            kept = order[
                : np.searchsorted(weights[order].cumsum(dtype=float), self.top_p * total) + 1
            ]
            tokens, weights = tokens[kept], weights[kept]
        weights /= weights.sum()
        return tokens, weights


@lru_cache(4)
def _all_tokens(vocabulary: int) -> np.ndarray:
    return np.arange(vocabulary)


class Sampler:
    """Chooses the tokens of one text: the rules apply first, and then the sampling."""

    def __init__(
        self,
        sampling: Sampling,
        rules: Sequence[Rule] = (),
        seed: int | Sequence[int] | None = None,
    ) -> None:
        self._sampling, self._rules = sampling, rules
        self._random = np.random.default_rng(seed)

    @property
    def is_greedy(self) -> bool:
        """Whether the largest logit wins, so that the logits need not leave their device."""
        return self._sampling.temperature == 0 and not self._rules

    def choose(self, scores: np.ndarray, text: Sequence[int]) -> int:
        """The token to follow `text`, or NOT_FINITE. The rules change the float32 `scores`."""
        if self._rules:
            ids = np.array(text, np.int64)
            for rule in self._rules:
                rule(scores, ids)
        best = int(scores.argmax())  # a NaN counts as the largest
        if not np.isfinite(scores[best]):
            return NOT_FINITE
        if self._sampling.temperature == 0:
            return best
        tokens, chances = self._sampling.candidates(scores)
        return int(tokens[_draw(chances, self._random.random())])


def _draw(chances: np.ndarray, share: float) -> int:
    """The index at which the running sum of `chances` passes this share of their total.

    A running sum of a whole vocabulary is slow, so the block is found first.
    """
    blocks = np.add.reduceat(chances, np.arange(0, len(chances), _BLOCK))
    block, share = _passing(blocks, share)
    start = block * _BLOCK
    return start + _passing(chances[start : start + _BLOCK], share)[0]


def _passing(chances: np.ndarray, share: float) -> tuple[int, float]:
    """The same, and the share of that index's own chance at which it does."""
    totals = chances.cumsum(dtype=float)
    goal = min(share * totals[-1], math.nextafter(totals[-1], 0))
    index = int(totals.searchsorted(goal, side="right"))
    before = totals[index - 1] if index else 0.0
    return index, (goal - before) / (totals[index] - before)

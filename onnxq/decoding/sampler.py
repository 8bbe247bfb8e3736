"""Choosing the next token from the logits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxq.decoding.logits_rules import Rule
from onnxq.decoding.loop import NOT_FINITE
from onnxq.errors import InputError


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
        tokens = np.arange(len(scores))
        if self.top_k is not None and self.top_k < len(scores):
            tokens = np.argpartition(scores, -self.top_k)[-self.top_k :]
            scores = scores[tokens]
        with np.errstate(over="ignore"):
            weights = np.exp((scores.astype(float) - scores.max()) / self.temperature)
        if self.top_p is not None and self.top_p < 1:
            # Tokens below this weigh under 1 - p together, so they need no place in the order.
            total = weights.sum()
            likely = np.flatnonzero(weights >= (1 - self.top_p) * total / len(weights))
            order = likely[np.argsort(-weights[likely])]
            kept = order[: np.searchsorted(weights[order].cumsum(), self.top_p * total) + 1]
            tokens, weights = tokens[kept], weights[kept]
        return tokens, weights / weights.sum()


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
        totals = chances.cumsum()
        return int(tokens[totals.searchsorted(self._random.random() * totals[-1], side="right")])

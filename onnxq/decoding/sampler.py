"""Choosing the next token from the logits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from onnxq.decoding import NOT_FINITE
from onnxq.errors import InputError


@dataclass(frozen=True)
class Sampling:
    """The steps apply in transformers' order: penalty, temperature, top-k, top-p."""

    temperature: float = 0.0  # 0 is greedy
    top_k: int | None = None
    top_p: float | None = None
    repetition_penalty: float | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise InputError(f"the temperature must be 0 or more; got {self.temperature}")
        if self.top_k is not None and self.top_k < 1:
            raise InputError(f"top-k must be at least 1; got {self.top_k}")
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise InputError(f"top-p must be above 0 and at most 1; got {self.top_p}")
        if self.repetition_penalty is not None and not 0 < self.repetition_penalty < math.inf:
            raise InputError(
                f"the repetition penalty must be above 0; got {self.repetition_penalty}"
            )

    @property
    def is_greedy(self) -> bool:
        """Whether the largest logit wins, so that the logits need not leave their device."""
        return self.temperature == 0 and self.repetition_penalty in (None, 1)

    def with_penalty(self, default: float) -> "Sampling":
        is_given = self.repetition_penalty is not None
        return self if is_given else replace(self, repetition_penalty=default)

    def choose(self, logits: np.ndarray, history: Sequence[int], rng: np.random.Generator) -> int:
        """A token, or NOT_FINITE."""
        scores = logits.astype(np.float32)
        if not np.isfinite(scores.max()):
            return NOT_FINITE
        if (penalty := self.repetition_penalty or 1) != 1:
            seen = np.unique(history)
            values = scores[seen]
            scores[seen] = np.where(values < 0, values * penalty, values / penalty)
        if self.temperature == 0:
            return int(scores.argmax())
        tokens, chances = self.candidates(scores)
        return int(rng.choice(tokens, p=chances))

    def candidates(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The tokens that may be drawn, and their probabilities."""
        tokens = np.arange(len(scores))
        if self.top_k is not None and self.top_k < len(scores):
            tokens = np.argpartition(scores, -self.top_k)[-self.top_k :]
        with np.errstate(over="ignore"):
            weights = np.exp((scores[tokens].astype(float) - scores.max()) / self.temperature)
        if self.top_p is not None and self.top_p < 1:
            # Tokens below this weigh under 1 - p together, so they need no place in the order.
            total = weights.sum()
            likely = np.flatnonzero(weights >= (1 - self.top_p) * total / len(weights))
            order = likely[np.argsort(-weights[likely])]
            kept = order[: np.searchsorted(weights[order].cumsum(), self.top_p * total) + 1]
            tokens, weights = tokens[kept], weights[kept]
        return tokens, weights / weights.sum()

"""Running totals of how far two models' outputs are apart. NaN spreads to every figure."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from onnxq.quant.weight import row_chunks

_CHUNK_ELEMENTS = 1 << 18


def _chunks(
    expected: np.ndarray, actual: np.ndarray
) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
    for rows in row_chunks(len(expected), expected.shape[1], _CHUNK_ELEMENTS):
        yield rows, expected[rows], actual[rows]


def ratio(error: float, norm: float) -> float:
    """sqrt(error / norm), where no error in nothing is no error."""
    if norm == 0:
        return math.inf if error > 0 else error
    return math.sqrt(error / norm)


@dataclass
class Difference:
    """For any pair of matrices. The first three fields are sums of squares."""

    expected: float = 0.0
    actual: float = 0.0
    error: float = 0.0
    largest: float = 0.0

    @np.errstate(all="ignore")
    def add(self, expected: np.ndarray, actual: np.ndarray) -> None:
        for _, first, second in _chunks(expected, actual):
            a, b = first.astype(np.float64).ravel(), second.astype(np.float64).ravel()
            if (agreed := np.isinf(a) & (a == b)).any():  # such as masked logits
                a[agreed] = b[agreed] = 0
            self.expected += float(np.einsum("i,i", a, a))
            self.actual += float(np.einsum("i,i", b, b))
            a -= b
            self.error += float(np.einsum("i,i", a, a))
            self.largest = float(np.maximum(self.largest, np.abs(a, out=a).max(initial=0)))

    @property
    def relative_error(self) -> float:
        return ratio(self.error, self.expected)

    @property
    def cosine(self) -> float:
        if not math.isfinite(self.error):
            return math.nan
        if self.expected == 0 or self.actual == 0:
            return float(self.error == 0)
        product = (self.expected + self.actual - self.error) / 2
        return max(-1.0, min(1.0, product / math.sqrt(self.expected * self.actual)))

    def figures(self) -> dict[str, float]:
        return {
            "cosine": self.cosine,
            "relative_error": self.relative_error,
            "max_error": self.largest,
        }


@dataclass
class Divergence:
    """For rows of logits."""

    rows: int = 0
    total: float = 0.0
    agreed: int = 0
    predicted: int = 0
    expected_surprise: float = 0.0
    actual_surprise: float = 0.0

    @np.errstate(all="ignore")
    def add(
        self, expected: np.ndarray, actual: np.ndarray, targets: np.ndarray | None = None
    ) -> None:
        """`targets` holds the token that follows each row, or −1."""
        for rows, first, second in _chunks(expected, actual):
            (p, log_p), (_, log_q) = _softmax(first), _softmax(second)
            terms = p * (log_p - log_q)
            divergences = terms.sum(axis=1)
            if np.isnan(divergences).any():  # an impossible token adds nothing
                divergences = np.where(p == 0, 0, terms).sum(axis=1)
            self.rows += len(first)
            self.total += float(divergences.sum(dtype=np.float64))
            same = first.argmax(axis=1) == second.argmax(axis=1)
            self.agreed += int((same & ~np.isnan(divergences)).sum())
            if targets is not None:
                known = np.flatnonzero(targets[rows] >= 0)
                self.predicted += len(known)
                self.expected_surprise -= float(log_p[known, targets[rows][known]].sum())
                self.actual_surprise -= float(log_q[known, targets[rows][known]].sum())

    @property
    def kl(self) -> float:
        # Rounding can leave a divergence of nothing just below zero.
        return float(np.maximum(self.total / self.rows, 0)) if self.rows else math.nan

    @np.errstate(over="ignore")
    def figures(self) -> dict[str, float]:
        figures = {"kl": self.kl, "top1_agreement": self.agreed / max(self.rows, 1)}
        if self.predicted:
            figures["perplexity"] = float(np.exp(self.actual_surprise / self.predicted))
            figures["reference_perplexity"] = float(np.exp(self.expected_surprise / self.predicted))
        return figures


def _softmax(logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Probabilities and their logarithms."""
    shifted = logits.astype(np.float32)
    shifted -= shifted.max(axis=1, keepdims=True)
    powers = np.exp(shifted)
    totals = powers.sum(axis=1, keepdims=True)
    powers /= totals
    shifted -= np.log(totals)
    return powers, shifted

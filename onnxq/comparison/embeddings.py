"""An embedder's figures: how far each vector turned, and whether it kept its neighbours."""

from typing import Any

import numpy as np

from onnxq.model.interface import MASK, Sample
from onnxq.model.task import real_examples

MOST_KEPT = 10_000  # examples that are ranked against each other

_NEIGHBOURS = 10
_OTHERS_A_NEIGHBOUR = 4  # with fewer, chance alone would find most of the same neighbours
_QUERIES_AT_ONCE = 256


class EmbeddingTotals:
    """`pooling` applies only to an output that has a vector for each token."""

    GATES = ("pooled_cosine", "neighbour_overlap")

    def __init__(self, pooling: str | None) -> None:
        self._pooling = pooling
        self._count, self._total, self._worst = 0, 0.0, 1.0
        # A text that comes twice would be its own nearest neighbour in any model.
        self._distinct: dict[int, tuple[np.ndarray, np.ndarray]] = {}

    @np.errstate(all="ignore")
    def add(self, sample: Sample, expected: np.ndarray, actual: np.ndarray) -> None:
        first, second = (self._unit_vectors(array, sample) for array in (expected, actual))
        cosines = np.clip((first * second).sum(axis=1), -1, 1)
        self._count += len(cosines)
        self._total += float(cosines.sum())
        self._worst = float(cosines.min(initial=self._worst))
        for ours, theirs in zip(first.astype(np.float32), second.astype(np.float32), strict=True):
            if len(self._distinct) < MOST_KEPT:
                self._distinct.setdefault(hash(ours.tobytes()), (ours, theirs))

    def _unit_vectors(self, array: np.ndarray, sample: Sample) -> np.ndarray:
        vectors = array.astype(np.float64)
        if self._pooling:
            vectors = _pooled(vectors, sample.get(MASK), self._pooling)
        vectors = real_examples(vectors.reshape(len(vectors), -1), sample)
        lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
        return vectors / np.where(lengths == 0, 1, lengths)

    def figures(self, *, ranks: bool) -> dict[str, Any]:
        figures: dict[str, Any] = {"examples": self._count, "pooling": self._pooling}
        if self._count:
            figures["pooled_cosine"] = self._total / self._count
            figures["worst_pooled_cosine"] = self._worst
        neighbours = min(_NEIGHBOURS, (len(self._distinct) - 1) // _OTHERS_A_NEIGHBOUR)
        if ranks and neighbours > 0:
            first, second = map(np.stack, zip(*self._distinct.values(), strict=True))
            figures["neighbours"] = neighbours
            figures["neighbour_overlap"] = _overlap(first, second, neighbours)
        return figures


def _pooled(states: np.ndarray, mask: np.ndarray | None, pooling: str) -> np.ndarray:
    real = np.ones(states.shape[:2], bool)
    if mask is not None and mask.shape == real.shape:
        real = mask != 0
    if pooling != "mean":
        place = 1 if pooling == "cls" else real.sum(axis=1, keepdims=True)
        real = real & (real.cumsum(axis=1) == place)
    return states.sum(axis=1, where=real[..., None])  # the mean's direction


def _overlap(expected: np.ndarray, actual: np.ndarray, count: int) -> float:
    """The share of each vector's `count` nearest others that the two models have in common."""
    if not (np.isfinite(expected).all() and np.isfinite(actual).all()):
        return np.nan
    shared = 0
    for start in range(0, len(expected), _QUERIES_AT_ONCE):
        queries = np.arange(start, min(start + _QUERIES_AT_ONCE, len(expected)))
        ours, theirs = (_nearest(vectors, queries, count) for vectors in (expected, actual))
        shared += int((ours[:, :, None] == theirs[:, None, :]).sum())
    return shared / (len(expected) * count)


def _nearest(vectors: np.ndarray, queries: np.ndarray, count: int) -> np.ndarray:
    cosines = vectors[queries] @ vectors.T
    cosines[np.arange(len(queries)), queries] = -np.inf
    return np.argpartition(cosines, -count, axis=1)[:, -count:]

"""A classifier's or reranker's figures: the same choices, and the same order."""

from collections import defaultdict
from typing import Any

import numpy as np
from scipy.special import log_softmax

from onnxq.comparison.embeddings import MOST_KEPT
from onnxq.data.examples import QUERY
from onnxq.model.interface import Sample
from onnxq.model.task import Task, real_examples

_FEWEST_RANKED = 3  # two examples are in the same order by chance half of the time


class ScoreTotals:
    GATES = ("top1_agreement", "rank_correlation")

    def __init__(self, task: Task) -> None:
        self._is_reranker = task.kind == "reranker"
        self._are_logits = "logit" in task.output.lower()
        self._count = self._agreed = self._positive = 0
        self._kept: list[np.ndarray] = []  # [2, scores] an example: the reference's row first
        self._queries: dict[int, list[int]] = defaultdict(list)

    @np.errstate(all="ignore")
    def add(self, sample: Sample, expected: np.ndarray, actual: np.ndarray) -> None:
        both = np.stack([array.reshape(len(array), -1) for array in (expected, actual)], axis=1)
        both = real_examples(both.astype(np.float64), sample)
        if both.shape[2] == 1:
            choices = both[..., 0] > (0 if self._are_logits else 0.5)
        else:
            choices = both.argmax(axis=2)
            # Logits mean nothing until they are set against the example's other ones.
            both = log_softmax(both, axis=2) if self._are_logits else both
        self._count += len(both)
        self._positive += int(np.count_nonzero(choices[:, 0]))
        self._agreed += int(((choices[:, 0] == choices[:, 1]) & ~np.isnan(both).any((1, 2))).sum())

        queries = real_examples(sample[QUERY], sample) if QUERY in sample else None
        for row, scores in enumerate(both[: MOST_KEPT - len(self._kept)]):
            if self._is_reranker and queries is not None:
                self._queries[int(queries[row])].append(len(self._kept))
            self._kept.append(scores[:, -1:] if self._is_reranker else scores)

    def figures(self, *, ranks: bool) -> dict[str, Any]:
        figures: dict[str, Any] = {"examples": self._count}
        if not self._kept:
            return figures
        scores = np.stack(self._kept)
        lists = [scores[rows] for rows in self._queries.values() if len(rows) > 1]
        if 2 * sum(map(len, lists)) >= len(scores):  # and not just a query that came twice
            return figures | {
                "queries": len(lists),
                "top1_agreement": float(np.mean([_has_same_best(each) for each in lists])),
                "rank_correlation": _mean([_rank_correlations(each) for each in lists]),
            }
        # A lone score that never changes sides is a measure, and not a choice.
        if scores.shape[2] > 1 or 0 < self._positive < self._count:
            figures["top1_agreement"] = self._agreed / self._count
        if ranks and len(scores) >= _FEWEST_RANKED:
            figures["rank_correlation"] = _mean([_rank_correlations(scores)])
        return figures


def _has_same_best(scores: np.ndarray) -> bool:
    expected, actual = scores[..., 0].argmax(axis=0)
    return bool(expected == actual and not np.isnan(scores).any())


def _rank_correlations(scores: np.ndarray) -> np.ndarray:
    """Spearman's, over the examples, for each class that the reference puts in any order."""
    from scipy.stats import rankdata  # slow to import

    ranks = rankdata(scores, axis=0)
    ranks -= ranks.mean(axis=0)
    expected, actual = np.linalg.norm(ranks, axis=0)
    products = (ranks[:, 0] * ranks[:, 1]).sum(axis=0)
    correlations = products / np.where(expected * actual == 0, 1, expected * actual)
    return correlations[expected != 0]


def _mean(parts: list[np.ndarray]) -> float | None:
    values = np.concatenate(parts)
    # Rounded, so that the same order gives exactly 1.
    return round(float(values.mean()), 12) if len(values) else None

"""The figures of a comparison, added up a sample at a time from two models' outputs."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from onnxq.comparison.classifier_scores import ScoreTotals
from onnxq.comparison.embeddings import EmbeddingTotals
from onnxq.comparison.error_rates import TextTotals
from onnxq.errors import InputError
from onnxq.model.interface import IDS, MASK, Interface, Sample, real_rows
from onnxq.model.task import Task, real_examples
from onnxq.model.vision_language import answer_rows
from onnxq.running.probing.metrics import Difference, Divergence

Outputs = Mapping[str, np.ndarray]


# Every result has these keys, which are null where they do not apply.
_OPTIONAL_FIGURES = (
    *("task", "task_output", "examples", "kl", "top1_agreement"),
    *("perplexity", "reference_perplexity"),
    *("pooling", "pooled_cosine", "worst_pooled_cosine", "neighbours", "neighbour_overlap"),
    *("queries", "rank_correlation", "same_text", "word_error_rate", "changed_texts"),
    *("transcripts", "transcript_error_rate", "reference_transcript_error_rate"),
)


class Figures:
    """Error for every output, divergence for any logits, and the figures that fit a `task`."""

    def __init__(
        self, interface: Interface, task: Task | None = None, perplexity: bool = False
    ) -> None:
        self._interface, self._task, self._perplexity = interface, task, perplexity
        self._of_task: EmbeddingTotals | ScoreTotals | None = None
        if task and task.kind == "embedder":
            self._of_task = EmbeddingTotals(task.pooling)
        elif task and task.kind in ("classifier", "reranker"):
            self._of_task = ScoreTotals(task)
        self.texts = TextTotals()  # what two models answer
        self.differences: dict[str, Difference] = defaultdict(Difference)
        self.divergence = Divergence()
        self.samples = 0
        self._has_logits = False
        self.paired: dict[str, bool] = {}  # whether each of the reference's outputs is compared

    def add(self, sample: Sample, expected: Outputs, actual: Outputs) -> None:
        self.samples += 1
        pairs = paired_outputs(expected, actual)
        self.paired = {
            name: any(array is first for first, _ in pairs.values())
            for name, array in expected.items()
        }
        logits = self._interface.logits_name({name: pair[1] for name, pair in pairs.items()})
        self._has_logits = logits is not None
        for name, pair in pairs.items():
            first, second = (_without_padding(array, sample) for array in pair)
            self.differences[name].add(first, second)
            if name == logits:
                self.divergence.add(first, second, self._targets(sample, pair[0]))
        if self._task and self._of_task:
            self._of_task.add(sample, *pairs[self._task.output])

    @property
    def offered(self) -> list[str]:
        """The figures that this model has for a limit to hold. Known after the first sample."""
        of_logits = ["kl", "top1_agreement"] if self._has_logits else []
        of_texts = ["word_error_rate"] if self.texts.count else []
        return ["cosine", *of_logits, *of_texts, *(self._of_task.GATES if self._of_task else ())]

    def _targets(self, sample: Sample, logits: np.ndarray) -> np.ndarray | None:
        """The token that follows each real row of `logits`, or −1."""
        if not self._perplexity or logits.shape[:-1] != sample[IDS].shape:
            return None
        ids = sample[IDS].astype(np.int64)
        known = (sample.get(MASK, 1) != 0) & (ids < logits.shape[-1])
        targets = np.pad(np.where(known, ids, -1)[:, 1:], ((0, 0), (0, 1)), constant_values=-1)
        return real_rows(targets[..., None], sample)[:, 0]

    def result(self, *, ranks: bool = True) -> dict[str, Any]:
        """The error and cosine are the worst output's. Random inputs have no `ranks` to keep."""
        outputs = {name: difference.figures() for name, difference in self.differences.items()}
        worst = {"cosine": np.min, "relative_error": np.max, "max_error": np.max}
        return {
            "samples": self.samples,
            "predictions": self.divergence.rows,
            **dict.fromkeys(_OPTIONAL_FIGURES),
            **({"task": self._task.kind, "task_output": self._task.output} if self._task else {}),
            **(self.divergence.figures() if self.divergence.rows else {}),
            **(self._of_task.figures(ranks=ranks) if self._of_task else {}),
            **(self.texts.figures() if self.texts.count else {}),
            **{key: float(pick([o[key] for o in outputs.values()])) for key, pick in worst.items()},
            "outputs": outputs,
        }


def _without_padding(array: np.ndarray, sample: Sample) -> np.ndarray:
    rows = real_rows(answer_rows(array, sample), sample)
    return real_examples(rows, sample) if array.ndim == 2 and len(rows) == len(array) else rows


def paired_outputs(expected: Outputs, actual: Outputs) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Outputs match by name. If no name does, the first of each model's are taken to."""
    pairs = {name: (expected[name], actual[name]) for name in actual if name in expected}
    if not pairs:
        if not expected or not actual:
            raise InputError("the models have no numeric outputs to compare")
        name = next(iter(actual))
        pairs = {name: (next(iter(expected.values())), actual[name])}
    for name, (first, second) in pairs.items():
        if first.shape != second.shape:
            raise InputError(
                f"the output '{name}' has shape {list(first.shape)} in the reference "
                f"and {list(second.shape)} in the candidate"
            )
    return pairs

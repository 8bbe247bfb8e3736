"""Compare two models' outputs, a sample at a time."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from onnxq.errors import InputError
from onnxq.running.interface import IDS, MASK, Interface, Sample, real_rows
from onnxq.running.probing.metrics import Difference, Divergence

Outputs = Mapping[str, np.ndarray]


class OutputTotals:
    """Error for every output, and divergence for the logits if there are any."""

    def __init__(self, interface: Interface, *, perplexity: bool = False) -> None:
        self._interface, self._perplexity = interface, perplexity
        self.differences: dict[str, Difference] = defaultdict(Difference)
        self.divergence = Divergence()
        self.samples = 0
        self.has_logits = False
        self.paired: dict[str, bool] = {}  # whether each of the reference's outputs is compared

    def add(self, sample: Sample, expected: Outputs, actual: Outputs) -> None:
        self.samples += 1
        pairs = _pairs(expected, actual)
        self.paired = {
            name: any(array is first for first, _ in pairs.values())
            for name, array in expected.items()
        }
        logits = self._interface.logits_name({name: pair[1] for name, pair in pairs.items()})
        self.has_logits = logits is not None
        for name, pair in pairs.items():
            first, second = (real_rows(array, sample) for array in pair)
            self.differences[name].add(first, second)
            if name == logits:
                self.divergence.add(first, second, self._targets(sample, pair[0]))

    def _targets(self, sample: Sample, logits: np.ndarray) -> np.ndarray | None:
        if not self._perplexity or logits.shape[:-1] != sample[IDS].shape:
            return None
        ids = sample[IDS].astype(np.int64)
        known = (sample.get(MASK, 1) != 0) & (ids < logits.shape[-1])
        targets = np.pad(np.where(known, ids, -1)[:, 1:], ((0, 0), (0, 1)), constant_values=-1)
        return real_rows(targets[..., None], sample)[:, 0]

    def figures(self) -> dict[str, Any]:
        """The headline error and cosine are those of the worst output."""
        outputs = {name: difference.figures() for name, difference in self.differences.items()}
        worst = {"cosine": np.min, "relative_error": np.max, "max_error": np.max}
        return {
            "samples": self.samples,
            "predictions": self.divergence.rows,
            **dict.fromkeys(("kl", "top1_agreement", "perplexity", "reference_perplexity")),
            **(self.divergence.figures() if self.divergence.rows else {}),
            **{key: float(pick([o[key] for o in outputs.values()])) for key, pick in worst.items()},
            "outputs": outputs,
        }


def _pairs(expected: Outputs, actual: Outputs) -> dict[str, tuple[np.ndarray, np.ndarray]]:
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

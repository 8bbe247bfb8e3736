"""The limits that make a comparison a gate."""

import math
from collections.abc import Collection
from typing import Any, NamedTuple

from onnxq.errors import InputError


class Gate(NamedTuple):
    key: str  # in the result
    words: str
    needs: str  # the kind of model that has this figure
    data: str = "data"  # what it takes to measure


_EMBEDDER = "an embedder; if this is one, add --task embedder"
LIMITS = {
    "max_kl": Gate("kl", "KL", "a model that outputs logits; use --min-cosine"),
    "min_cosine": Gate("cosine", "the cosine", ""),
    "min_pooled_cosine": Gate("pooled_cosine", "the pooled cosine", _EMBEDDER),
    "min_neighbour_overlap": Gate(
        "neighbour_overlap",
        "the overlap of neighbours",
        _EMBEDDER,
        "5 or more different examples of your own",
    ),
    "min_agreement": Gate(
        "top1_agreement",
        "the top-1 agreement",
        "a model that outputs logits or scores; see --task",
        "queries with several passages each, or scores that fall on both sides of a decision",
    ),
    "min_rank_correlation": Gate(
        "rank_correlation",
        "the rank correlation",
        "a classifier or a reranker; if this is one, say which with --task",
        "3 or more examples of your own, with different scores",
    ),
    "max_word_error_rate": Gate(
        "word_error_rate",
        "the word error rate",
        "the folders of two encoder-decoders",
        "inputs that the models answer with some words",
    ),
}


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


class Limits:
    """Takes a limit for any of LIMITS; None is no limit."""

    def __init__(self, **limits: float | None) -> None:
        self.given = {name: limit for name, limit in limits.items() if limit is not None}
        for name, limit in self.given.items():
            if math.isnan(limit):
                raise InputError("a limit cannot be NaN")
            if name != "max_kl" and abs(limit) > 1:
                raise InputError(f"{_flag(name)} is at most 1, as in 0.95; got {limit:g}")

    def __bool__(self) -> bool:
        return bool(self.given)

    def check_model(self, figures: Collection[str]) -> None:
        """Refuse a limit on a figure that is not among those that the model has."""
        for name in self.given:
            if LIMITS[name].key not in figures:
                raise InputError(f"{_flag(name)} needs {LIMITS[name].needs}")

    def broken(self, result: dict[str, Any]) -> list[str]:
        """Each test is written so that NaN fails it."""
        failures = [
            f"the output '{name}' holds NaN or infinity"
            for name, figures in result["outputs"].items()
            if not math.isfinite(figures["max_error"])
        ]
        for name, limit in self.given.items():
            gate = LIMITS[name]
            value = result[gate.key]
            if value is None:
                failures.append(f"{gate.words} was not measured: it needs {gate.data}")
            elif not (value <= limit if name.startswith("max") else value >= limit):
                failures.append(f"{gate.words} is {value:.8g}, and the limit is {limit:.8g}")
        return failures

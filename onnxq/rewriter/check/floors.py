"""What is good enough for each kind of model, and how far a result is from that."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from onnxq.comparison.limits import LIMITS
from onnxq.model.interface import Interface
from onnxq.model.task import Task, reads_audio, reads_images


class Kind(NamedTuple):
    name: str
    floor: Mapping[str, float]  # in compare's limits; the first is on the figure that is reported

    @property
    def figure(self) -> str:
        return LIMITS[next(iter(self.floor))].key


LANGUAGE_MODEL = Kind("language model", {"max_kl": 0.05})
ENCODER_DECODER = Kind("encoder-decoder", {"max_kl": 0.015})
# Half a language model's. The check's stock answers depend on the image less than real ones do, so
# they show only a part of what the vision encoder loses.
VISION_LANGUAGE = Kind("vision-language model", {"max_kl": 0.025})
_TEXT_EMBEDDER = Kind("text embedder", {"min_pooled_cosine": 0.997})
_EMBEDDER = Kind("embedder", {"min_pooled_cosine": 0.995})
# A classifier that is sure of every made-up example has no KL to show, so its logits count too.
_TEXT_CLASSIFIER = Kind("text classifier", {"max_kl": 0.002, "min_cosine": 0.997})
_CLASSIFIER = Kind("classifier", {"max_kl": 0.015, "min_cosine": 0.995})
_TEXT_MODEL = Kind("model of text", {"min_cosine": 0.997})
_MEDIA_MODEL = Kind("model of images or audio", {"min_cosine": 0.995})
_OTHER = Kind("other model", {"min_cosine": 0.99})


def find_kind(interface: Interface, task: Task | None, outputs: Mapping[str, np.ndarray]) -> Kind:
    """Of a graph, given the `outputs` of a run."""
    if task and task.kind == "embedder":
        return _TEXT_EMBEDDER if interface.tokens else _EMBEDDER
    if logits := interface.logits_name(outputs):
        if not interface.tokens:
            return _CLASSIFIER
        scores_tokens = outputs[logits].shape[-1] >= (interface.vocabulary or 0) // 2
        return LANGUAGE_MODEL if scores_tokens and not task else _TEXT_CLASSIFIER
    if interface.tokens:
        return _TEXT_MODEL
    return _MEDIA_MODEL if reads_images(interface) or reads_audio(interface) else _OTHER


def shortfall(limits: Mapping[str, float], figures: Mapping[str, Any]) -> float:
    """The loss as a multiple of what the tightest limit allows: all hold if it is at most 1."""
    worst = 0.0
    for name, limit in limits.items():
        value = figures.get(LIMITS[name].key)
        if value is None or not math.isfinite(value):
            return math.inf
        loss, allowed = (value, limit) if name.startswith("max") else (1 - value, 1 - limit)
        if allowed > 0:
            worst = max(worst, loss / allowed)
        elif loss > allowed:
            return math.inf
    return worst

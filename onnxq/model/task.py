"""What a model is for, going by the names and shapes of the outputs of one run."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from onnxq.errors import InputError
from onnxq.model.config_files import Source
from onnxq.model.interface import IDS, MASK, Interface, Sample
from onnxq.model.sentence_modules import pooling_modes, read_steps

KINDS = ("embedder", "classifier", "reranker")
POOLINGS = ("mean", "cls", "last")
AUDIO_INPUTS = ("input_features", "input_values")

_VECTOR = re.compile(r"embed|feature|vec", re.IGNORECASE)
_STATES = re.compile(r"last_hidden_state|token_embeddings|sequence_output")
_SCORES = re.compile(r"logit|score|prob|class|predict", re.IGNORECASE)
_PROBE_TOKENS = 7
_LIBRARY_POOLINGS = {"mean": "mean", "cls": "cls", "lasttoken": "last"}


@dataclass(frozen=True)
class Task:
    kind: str
    output: str  # the one that its users read
    pooling: str | None = None  # for an output with a vector for each token


def text_probe(interface: Interface) -> Sample:
    """A short text to find the task with."""
    tokens = interface.text_inputs()
    ids = np.zeros((tokens.fixed_batch or 1, tokens.fixed_length or _PROBE_TOKENS), np.int64)
    return {IDS: ids, MASK: np.ones_like(ids)}


def reads_images(interface: Interface) -> bool:
    return not interface.tokens and any(len(port.shape) == 4 for port in interface.ports.values())


def reads_audio(interface: Interface) -> bool:
    return any(name in interface.ports for name in AUDIO_INPUTS)


def find_task(
    interface: Interface,
    sample: Sample,
    outputs: Mapping[str, np.ndarray],
    wanted: str = "auto",
    pooling: str | None = None,
    places: Iterable[Source] = (),
) -> Task | None:
    """None for a model that is of none of the KINDS, unless one is `wanted`.

    An embedder's `pooling` defaults to that of a sentence-transformers config in `places`.
    """
    if pooling:  # so the tokens' vectors are meant, and not one that the model has pooled
        outputs = {name: array for name, array in outputs.items() if array.ndim == 3}
        if not outputs or wanted not in ("auto", "embedder"):
            raise InputError("--pooling needs an embedder that outputs a vector for each token")
        wanted = "embedder"
    task = None if wanted == "other" else _task_by_outputs(interface, sample, outputs, wanted)
    if task and task.kind == "embedder" and outputs[task.output].ndim == 3:
        return Task(task.kind, task.output, pooling or _usual_pooling(interface, places))
    return task


def _usual_pooling(interface: Interface, places: Iterable[Source]) -> str:
    for step in (step for place in places for step in read_steps(place)):
        if step.kind == "Pooling":
            return _LIBRARY_POOLINGS.get(pooling_modes(step.config)[0], "mean")
    if interface.state:
        return "last"
    return "cls" if reads_images(interface) else "mean"


def _task_by_outputs(
    interface: Interface, sample: Sample, outputs: Mapping[str, np.ndarray], wanted: str
) -> Task | None:
    floats = {name: a for name, a in outputs.items() if a.dtype.kind == "f" and a.ndim and a.size}
    # Those with one row an example, and their widths. The scores of a span have one a token.
    rows = {
        name: array[0].size
        for name, array in floats.items()
        if sum(size > 1 for size in array.shape[1:]) <= 1
        and not _STATES.fullmatch(name)
        and not _is_per_token(name, array, sample)
    }
    vectors = [name for name in rows if _VECTOR.search(name) and rows[name] > 1]
    if "pooler_output" in rows and reads_images(interface):  # in a text model it is seldom trained
        vectors.append("pooler_output")
    vectors += [name for name in floats if _STATES.fullmatch(name) and floats[name].ndim == 3]
    scores = sorted(filter(_SCORES.search, rows), key=lambda name: name != "logits")

    if wanted == "embedder":
        vectors += [name for name in floats if rows.get(name, 0) > 1 or floats[name].ndim == 3]
        return Task(wanted, _first(vectors, wanted, "a vector for each example or token"))
    if wanted == "classifier":
        return Task(wanted, _first([*scores, *rows], wanted, "a row of scores for each example"))
    if wanted == "reranker":
        narrow = [name for name in (*scores, *rows) if rows[name] <= 2]
        return Task(wanted, _first(narrow, wanted, "one or two scores for each example"))

    if "logits" in floats and "logits" not in rows:
        return None
    if vectors and "logits" not in rows:
        return Task("embedder", vectors[0])
    if not scores or rows[scores[0]] >= (interface.vocabulary or np.inf):  # the next token's
        return None
    is_reranker = rows[scores[0]] == 1 and interface.tokens is not None
    return Task("reranker" if is_reranker else "classifier", scores[0])


def _is_per_token(name: str, array: np.ndarray, sample: Sample) -> bool:
    if IDS not in sample or (name == "logits" and array.ndim < 3):
        return False
    return array.shape[:2] == sample[IDS].shape


def _first(names: list[str], kind: str, need: str) -> str:
    if not names:
        raise InputError(f"--task {kind} needs an output with {need}, and the model has none")
    return names[0]


def real_examples(array: np.ndarray, sample: Sample) -> np.ndarray:
    """`array` without the examples that only fill up a batch of fixed size."""
    mask = sample.get(MASK)
    if mask is None or mask.ndim != 2 or array.shape[:1] != mask.shape[:1]:
        return array
    return array[mask.any(axis=1)]

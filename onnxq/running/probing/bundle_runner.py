"""Run every graph of a bundle on given tokens, the KV cache's path included.

Nothing is generated here. Two models are fed the same text, so that their outputs can be paired,
and all samples take each step together, so that a large graph is loaded once a step.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from onnxq.errors import InputError
from onnxq.graph import Model
from onnxq.model.bundle import DECODER, EMBED, ENCODER, MERGED, MODEL, VISION, WITH_PAST, Bundle
from onnxq.model.interface import EMBEDDINGS, ENCODED, ENCODER_MASK, IDS, MASK, Interface, Sample
from onnxq.model.vision_language import (
    IS_ANSWER,
    IS_IMAGE,
    decoder_sample,
    encoder_inputs,
    spans_of,
    with_answer,
)
from onnxq.running.probing.graph_runner import FAILURE, GraphRunner, check_loads
from onnxq.running.probing.pieces import Values
from onnxq.running.probing.spilling import States

# The arrays of a sample that have an entry for each token, and their axis of tokens.
_TOKEN_AXES = {
    IDS: 1,
    MASK: 1,
    EMBEDDINGS: 1,
    IS_IMAGE: 1,
    IS_ANSWER: 1,
    "token_type_ids": 1,
    "position_ids": -1,
}


class Step(NamedTuple):
    """One run of one graph, for each of some samples."""

    role: str
    interface: Interface
    samples: dict[int, Sample]  # what the graph read, by the number of the bundle's sample
    outputs: States

    def runs(self) -> Iterator[tuple[int, Sample, Values]]:
        for (number, sample), values in zip(self.samples.items(), self.outputs, strict=True):
            yield number, sample, values


class BundleRunner:
    def __init__(self, bundle: Bundle) -> None:
        self._bundle = bundle
        # A merged decoder's branch has the path of the whole, which must not be opened for it.
        self._runners = {
            role: GraphRunner(model if model is bundle.graphs.get(role) else Model(model.proto))
            for role, model in bundle.steps.items()
        }
        self.entry = self._runners[bundle.entry_role]

    def check_loads(self) -> None:
        """Raises InputError if a file that no run would open as a whole cannot be opened."""
        for role, model in self._bundle.graphs.items():
            if role == MERGED or role not in self._runners or not self._runners[role].is_whole:
                check_loads(model)

    def run(self, samples: Sequence[Sample], answers: Sequence[np.ndarray] = ()) -> list[Step]:
        """A decoder after other graphs reads one of the `answers`, token ids, for each sample."""
        if self._bundle.is_single:
            texts = dict(enumerate(samples))
            cuts = {n: _cut(self.entry.interface, texts[n], n == len(texts) - 1) for n in texts}
            return self._in_two_steps(MODEL, MODEL, texts, cuts)
        if self._bundle.is_vision_language:
            return self._run_with_images(dict(enumerate(map(with_answer, samples, answers))))
        encoding = self._step(ENCODER, dict(enumerate(samples)))
        texts = {
            number: _decoder_sample(samples[number], encoded, answers[number])
            for number, encoded in _first_results(encoding).items()
        }
        cuts = dict.fromkeys(texts, -1 if WITH_PAST in self._runners else None)
        return [encoding, *self._in_two_steps(DECODER, WITH_PAST, texts, cuts)]

    def _run_with_images(self, texts: dict[int, Sample]) -> list[Step]:
        embedding = self._step(EMBED, {n: {IDS: text[IDS]} for n, text in texts.items()})
        images = {n: inputs for n, text in texts.items() if (inputs := encoder_inputs(text))}
        vision = self._step(VISION, images)
        embeddings, features = _first_results(embedding), _first_results(vision)
        decoder = self._runners[DECODER].interface
        read = {
            n: decoder_sample(decoder, texts[n], embeddings[n], spans_of(texts[n], features.get(n)))
            for n in embeddings
            if n in features or n not in images
        }
        later = WITH_PAST if WITH_PAST in self._runners else DECODER
        has_state = bool(self._runners[later].interface.state)
        # Each is cut within its answer, and the last before its last token, as in decoding.
        rests = {n: 1 if n == max(read) else int(read[n][IS_ANSWER].sum()) // 2 for n in read}
        cuts = {n: -rest if rest and has_state else None for n, rest in rests.items()}
        return [embedding, vision, *self._in_two_steps(DECODER, later, read, cuts)]

    def _in_two_steps(
        self, role: str, later_role: str, texts: dict[int, Sample], cuts: dict[int, int | None]
    ) -> list[Step]:
        """Read each text up to its cut, and then the rest of it with the state that this left."""
        first = self._step(role, {n: _sliced(texts[n], slice(cuts[n])) for n in texts})
        rests, feeds = {}, []
        for number, _, values in first.runs():
            if cuts[number] and FAILURE not in values:
                rests[number] = _sliced(texts[number], slice(cuts[number], None))
                interface = self._runners[later_role].interface
                feeds.append(_later_feeds(interface, texts[number], rests[number], values))
        if not rests:
            return [first]
        later = self._runners[later_role]
        return [first, Step(later_role, later.interface, rests, later.run(feeds))]

    def _step(self, role: str, samples: dict[int, Sample]) -> Step:
        runner = self._runners[role]
        feeds = [runner.interface.feeds(sample) for sample in samples.values()]
        return Step(role, runner.interface, samples, runner.run(feeds))


def _first_results(step: Step) -> dict[int, np.ndarray]:
    """By the number of each sample that did not fail."""
    name = step.interface.results[0]
    return {number: values[name] for number, _, values in step.runs() if FAILURE not in values}


def _cut(interface: Interface, sample: Sample, is_last: bool) -> int | None:
    """Where a text is cut in two. The last one's second step is one token, as in decoding."""
    tokens = interface.tokens
    if not tokens or not tokens.state or tokens.fixed_length or sample.keys() - {IDS, MASK}:
        return None
    length = sample[IDS].shape[1]
    if length < 2 or not np.all(sample.get(MASK, 1)):
        return None
    return length - 1 if is_last else length // 2


def _sliced(sample: Sample, tokens: slice) -> Sample:
    if tokens == slice(None):
        return sample
    kept = np.arange(sample[IDS].shape[1])[tokens]
    return sample | {
        k: sample[k].take(kept, axis) for k, axis in _TOKEN_AXES.items() if k in sample
    }


def _decoder_sample(source: Sample, encoded: np.ndarray, answer: np.ndarray) -> Sample:
    mask = source[MASK] if IDS in source and MASK in source else np.ones(encoded.shape[:2], int)
    return {IDS: np.tile(answer, (len(encoded), 1)), ENCODED: encoded, ENCODER_MASK: mask}


def _later_feeds(interface: Interface, text: Sample, rest: Sample, earlier: Values) -> Values:
    whole_mask = np.ones_like(text[IDS])
    feeds = interface.tokens.step_feeds(rest[IDS], whole_mask) if interface.tokens else {}
    known = rest | {MASK: whole_mask}
    presents = {state.past.name: state.present for state in interface.state}
    for name, port in interface.ports.items():
        if name in feeds:
            continue
        # A decoder with a past reads the encoder's cache, but does not return it.
        present = presents.get(name, name.replace("past_key_values", "present"))
        value = known.get(name) if present == name else earlier.get(present)
        if value is None:
            raise InputError(f"there is no data for the model's input {name}")
        feeds[name] = np.asarray(value, port.dtype)
    return feeds

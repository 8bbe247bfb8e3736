"""Run every graph of a bundle on given tokens, the KV cache's path included.

Nothing is generated here. Two models are fed the same text, so that their outputs can be paired,
and all samples take each step together, so that a large graph is loaded once a step.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from onnxq.errors import InputError
from onnxq.graph import Model
from onnxq.model.bundle import DECODER, ENCODER, MERGED, MODEL, WITH_PAST, Bundle
from onnxq.model.interface import ENCODED, ENCODER_MASK, IDS, MASK, Interface, Sample
from onnxq.running.probing.graph_runner import FAILURE, GraphRunner, check_loads
from onnxq.running.probing.pieces import Values
from onnxq.running.probing.spilling import States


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
        self.entry = self._runners[MODEL if bundle.is_single else ENCODER]

    def check_loads(self) -> None:
        """Raises InputError if a file that no run would open as a whole cannot be opened."""
        for role, model in self._bundle.graphs.items():
            if role == MERGED or role not in self._runners or not self._runners[role].is_whole:
                check_loads(model)

    def run(self, samples: Sequence[Sample], answers: Sequence[np.ndarray] = ()) -> list[Step]:
        """An encoder-decoder's decoder reads one of the `answers`, token ids, for each sample."""
        if self._bundle.is_single:
            texts = dict(enumerate(samples))
            cuts = {n: _cut(self.entry.interface, texts[n], n == len(texts) - 1) for n in texts}
            return self._in_two_steps(MODEL, MODEL, texts, cuts)
        encoding = self._step(ENCODER, dict(enumerate(samples)))
        texts = {
            number: _decoder_sample(sample, values[encoding.interface.results[0]], answers[number])
            for number, sample, values in encoding.runs()
            if FAILURE not in values
        }
        cuts = dict.fromkeys(texts, -1 if WITH_PAST in self._runners else None)
        return [encoding, *self._in_two_steps(DECODER, WITH_PAST, texts, cuts)]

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
    return sample | {key: sample[key][:, tokens] for key in (IDS, MASK) if key in sample}


def _decoder_sample(source: Sample, encoded: np.ndarray, answer: np.ndarray) -> Sample:
    mask = source[MASK] if IDS in source and MASK in source else np.ones(encoded.shape[:2], int)
    return {IDS: np.tile(answer, (len(encoded), 1)), ENCODED: encoded, ENCODER_MASK: mask}


def _later_feeds(interface: Interface, text: Sample, rest: Sample, earlier: Values) -> Values:
    assert interface.tokens
    feeds = interface.tokens.step_feeds(rest[IDS], np.ones_like(text[IDS]))
    presents = {state.past.name: state.present for state in interface.state}
    for name, port in interface.ports.items():
        if name in feeds:
            continue
        # A decoder with a past reads the encoder's cache, but does not return it.
        present = presents.get(name, name.replace("past_key_values", "present"))
        value = earlier.get(present, text.get(name))
        if value is None:
            raise InputError(f"there is no data for the model's input {name}")
        feeds[name] = np.asarray(value, port.dtype)
    return feeds

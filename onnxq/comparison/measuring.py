"""Run a reference and a candidate side by side, whether each is one graph or several."""

from collections.abc import Iterable, Iterator
from itertools import chain, tee

import numpy as np

from onnxq.comparison.figures import Figures, paired_outputs
from onnxq.comparison.runners import OnnxRunner, torch_runner
from onnxq.data.recordings import transcript_of
from onnxq.data.sources import Run, open_answerer
from onnxq.errors import InputError
from onnxq.files import PathLike
from onnxq.model.bundle import MODEL, Bundle
from onnxq.model.interface import Sample
from onnxq.model.task import Task

Fed = dict[str, Sample]  # what each of the reference's graphs read for one input, by role


class GraphPair:
    """Two models of one graph each. The reference may be a Hugging Face id or folder."""

    def __init__(
        self, reference: Bundle | str, candidate: Bundle, provider: str, cache: str | None
    ) -> None:
        self._candidate = OnnxRunner(candidate, provider, cache)
        self.interface = self._candidate.interface
        self._reference: Run
        if isinstance(reference, str):
            self._reference = torch_runner(reference, self.interface)
        else:
            self._reference = runner = OnnxRunner(reference, provider)
            self.interface.limits |= runner.interface.limits  # plainer in a float graph

    @property
    def cache_type(self) -> str | None:
        return self._candidate.loop.cache_type if self._candidate.loop else None

    def run(self, sample: Sample) -> dict[str, np.ndarray]:
        """The reference's values of the outputs that both models have."""
        pairs = paired_outputs(self._reference(sample), self._candidate(sample))
        return {name: expected for name, (expected, _) in pairs.items()}

    def new_figures(self, task: Task | None, perplexity: bool) -> Figures:
        return Figures(self.interface, task, perplexity)

    def add(self, samples: Iterable[Sample], figures: Figures) -> Iterator[list[Fed]]:
        """Yields once each sample is in the `figures`."""
        for sample in samples:
            figures.add(sample, self._reference(sample), self._candidate.through_cache(sample))
            yield [{MODEL: sample}]


class AnsweringPair:
    """Two encoder-decoders, or two vision-language models.

    The reference answers each input. The candidate is scored on that, then writes its own.
    """

    def __init__(
        self,
        reference: Bundle,
        candidate: Bundle,
        provider: str,
        cache: str | None,
        tokenizer: PathLike | None,
    ) -> None:
        self._reference = open_answerer(reference, tokenizer, provider)
        self._candidate = open_answerer(candidate, tokenizer, provider, cache or "model")
        self._shows_cache = cache is not None
        self.interface = self._reference.entry
        reads = self._reference.source_key, self._candidate.source_key
        if reads[0] != reads[1]:
            raise InputError("the reference reads {}, and the candidate {}".format(*reads))

    @property
    def cache_type(self) -> str | None:
        """If it was asked for, or is not the reference's."""
        own, original = self._candidate.loop.cache_type, self._reference.loop.cache_type
        return own if self._shows_cache or own != original else None

    def run(self, sample: Sample) -> dict[str, np.ndarray]:
        """Nothing, as no output of the encoder says what the model is for."""
        return {}

    def new_figures(self, task: Task | None, perplexity: bool) -> Figures:
        return Figures(self._candidate.decoder, Task(self._candidate.task, "logits"))

    def add(self, samples: Iterable[Sample], figures: Figures) -> Iterator[list[Fed]]:
        """Yields once each sample is in the `figures`. Both models answer a batch ahead of that."""
        reference, candidate = self._reference, self._candidate
        split, *copies = tee(((sample, [*reference.sources(sample)]) for sample in samples), 3)
        first, second = (chain.from_iterable(sources for _, sources in copy) for copy in copies)
        answers, own_answers = reference.answers(first), candidate.answers(second, may_fail=True)
        for sample, sources in split:
            fed = []
            for source in sources:
                answer, own = next(answers), next(own_answers)
                forced = answer._replace(source=own.source)
                figures.add({}, reference.outputs(answer), candidate.outputs(forced))
                texts = reference.text(answer), candidate.text(own)
                figures.texts.add(*texts, transcript_of(sample))
                fed.append(reference.graph_samples(source, answer))
            yield fed


def open_pair(
    reference: Bundle | str,
    candidate: Bundle,
    provider: str = "cpu",
    cache: str | None = None,
    tokenizer: PathLike | None = None,
) -> GraphPair | AnsweringPair:
    """Only a model of several graphs needs a `tokenizer`, and only if it has none beside it."""
    if isinstance(reference, str):
        if not candidate.is_single:
            raise InputError(f"export {reference} first, and give that folder as the reference")
    elif reference.is_single != candidate.is_single:
        several = candidate if reference.is_single else reference
        kind = "an encoder-decoder" if several.is_encoder_decoder else "a vision-language model"
        raise InputError(
            f"{several.path} is {kind}'s folder, and the other side is not: "
            "give two such folders, or one graph of each"
        )
    elif not reference.is_single:
        return AnsweringPair(reference, candidate, provider, cache, tokenizer)
    return GraphPair(reference, candidate, provider, cache)


def measure(
    reference: Bundle,
    candidate: Bundle,
    samples: Iterable[Sample],
    task: Task | None = None,
    provider: str = "cpu",
) -> Figures:
    """The figures for `samples` of the graph that reads the user's input."""
    pair = open_pair(reference, candidate, provider)
    figures = pair.new_figures(task, perplexity=False)
    for _ in pair.add(samples, figures):
        pass
    return figures

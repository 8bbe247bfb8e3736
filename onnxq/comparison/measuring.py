"""Run a reference and a candidate side by side, whether each is one graph or several."""

from collections.abc import Iterable

import numpy as np

from onnxq.comparison.figures import Figures, paired_outputs
from onnxq.comparison.runners import OnnxRunner, torch_runner
from onnxq.data.answers import Answerer
from onnxq.data.recordings import transcript_of
from onnxq.data.sources import Run
from onnxq.decoding.speech import Answer
from onnxq.errors import CheckFailed, InputError
from onnxq.files import PathLike
from onnxq.model.bundle import DECODER, ENCODER, MODEL, Bundle
from onnxq.model.interface import ENCODED, Sample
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

    def add(self, sample: Sample, figures: Figures) -> list[Fed]:
        figures.add(sample, self._reference(sample), self._candidate.through_cache(sample))
        return [{MODEL: sample}]


class EncoderDecoderPair:
    """The reference answers each input. The candidate is scored on that, then writes its own."""

    def __init__(
        self,
        reference: Bundle,
        candidate: Bundle,
        provider: str,
        cache: str | None,
        tokenizer: PathLike | None,
    ) -> None:
        self._reference = Answerer(reference, tokenizer, provider)
        self._candidate = Answerer(candidate, tokenizer, provider, cache or "model")
        self._shows_cache = cache is not None
        self.interface = self._reference.encoder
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
        return Figures(self._candidate.loop.interfaces[DECODER], Task("encoder-decoder", "logits"))

    def add(self, sample: Sample, figures: Figures) -> list[Fed]:
        reference, candidate = self._reference, self._candidate
        fed = []
        for source in reference.sources(sample):
            answer = reference.answer(source)
            forced = answer._replace(source=candidate.loop.encode(source))
            figures.add({}, _outputs(reference, answer), _outputs(candidate, forced))
            try:
                own_text = candidate.text(candidate.answer(source))
            except CheckFailed:  # its logits are NaN, so it writes nothing
                own_text = ""
            figures.texts.add(reference.text(answer), own_text, transcript_of(sample))
            fed.append(
                {ENCODER: reference.encoder_sample(source), DECODER: reference.whole_sample(answer)}
            )
        return fed


def _outputs(model: Answerer, answer: Answer) -> dict[str, np.ndarray]:
    return {"logits": model.logits(answer), ENCODED: answer.source[ENCODED]}


def open_pair(
    reference: Bundle | str,
    candidate: Bundle,
    provider: str = "cpu",
    cache: str | None = None,
    tokenizer: PathLike | None = None,
) -> GraphPair | EncoderDecoderPair:
    """Only an encoder-decoder needs a `tokenizer`, and only if it has none beside it."""
    if isinstance(reference, str):
        if not candidate.is_single:
            raise InputError(f"export {reference} first, and give that folder as the reference")
    elif reference.is_single != candidate.is_single:
        folder = (candidate if reference.is_single else reference).path
        raise InputError(
            f"{folder} is an encoder-decoder's folder, and the other side is not: "
            "give two such folders, or one graph of each"
        )
    elif not reference.is_single:
        return EncoderDecoderPair(reference, candidate, provider, cache, tokenizer)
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
    for sample in samples:
        pair.add(sample, figures)
    return figures

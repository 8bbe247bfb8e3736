"""A model's own answers to what its encoder has read, which are what its decoder reads in use."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from itertools import islice, repeat
from typing import Any, NamedTuple

import numpy as np

from onnxq.data.windows import WINDOW
from onnxq.decoding import Continuation, decode
from onnxq.decoding.generator import Generator, Options
from onnxq.decoding.sampler import Sampling
from onnxq.decoding.speech import own_continuation
from onnxq.errors import CheckFailed
from onnxq.files import PathLike
from onnxq.model.bundle import DECODER, ENCODER, Bundle
from onnxq.model.generation_config import GenerationConfig
from onnxq.model.interface import ENCODED, IDS, MASK, Interface, Sample

MOST_TOKENS = 128
_MOST_SPOKEN_TOKENS = 224  # 30 s of quick speech
_ANSWERS_A_TEXT = 4
_BATCH = 4  # each answer holds a KV cache of all that the encoder has read


class Answer(NamedTuple):
    source: Any  # what the encoder made of the input
    opening: list[int]  # the start token, and Whisper's language and task; or a prompt
    tokens: list[int]


def is_decoder(inputs: Iterable[str]) -> bool:
    """Whether these inputs hold what an encoder has made, whole or as a KV cache."""
    return any(name == ENCODED or ".encoder." in name for name in inputs)


def longest_source(bundle: Bundle) -> int:
    """The most tokens of a text that the encoder is given."""
    places: list[PathLike] = [bundle.entry.path] if bundle.entry.path else []
    return min(GenerationConfig(places).positions("encoder") or WINDOW, WINDOW)


class Answerer(ABC):
    """Runs a model of several graphs on its inputs, each of which is called a source.

    With a `cache` it runs as `generate` does, and can then give no samples of its decoders.
    """

    entry: Interface  # of the graph that the samples are for
    decoder: Interface
    task: str  # compare's name for such a model
    source_key: str  # of what it reads

    def __init__(
        self, bundle: Bundle, tokenizer: PathLike | None, provider: str, cache: str | None
    ) -> None:
        options = {"cache": cache or "model", "in_place": cache is not None}
        self._generator = Generator(bundle, tokenizer, provider, None, **options)
        self.loop = self._generator.loop

    def text(self, answer: Answer) -> str:
        words = [token for token in answer.tokens if token not in self._generator.ends]
        return self._generator.tokenizer.decode(words)

    def answers(
        self, sources: Iterable[Any], seeds: Iterable[int] | None = None, *, may_fail: bool = False
    ) -> Iterator[Answer]:
        """Written a batch at a time, and greedy unless there is a seed for each.

        With `may_fail`, one whose logits are NaN has no tokens. The loop is free between answers.
        """
        jobs = zip(sources, repeat(None) if seeds is None else seeds, strict=False)
        while batch := [self._continuation(*job) for job in islice(jobs, _BATCH)]:
            for _ in decode(self.loop, [each for each, _ in batch], rows=_BATCH):
                pass
            for each, given in batch:
                if each.error and not (may_fail and isinstance(each.error, CheckFailed)):
                    raise each.error
                tokens = [] if each.error else each.text[given:]
                yield Answer(each.source or each.images, each.text[:given], tokens)

    @abstractmethod
    def sources(self, sample: Sample) -> Iterable[Any]:
        """Each example of a sample."""

    @abstractmethod
    def _continuation(self, source: Any, seed: int | None) -> tuple[Continuation, int]:
        """What writes the answer, and how many tokens of its text come before that."""

    @abstractmethod
    def outputs(self, answer: Answer) -> dict[str, np.ndarray]:
        """The "logits" [1, tokens, vocabulary] that choose `answer`, and the encoder's output."""

    @abstractmethod
    def graph_samples(self, source: Any, answer: Answer) -> dict[str, Sample]:
        """What each graph reads for a whole answer, by role."""

    @abstractmethod
    def decoder_samples(
        self, decoder: Interface, samples: Iterable[Sample], seed: int | None = None
    ) -> Iterator[Sample]:
        """What `decoder` reads as the model answers `samples`. A `seed` varies the answers."""


def answer_options(most_tokens: int, seed: int | None) -> Options:
    return Options(most_tokens, Sampling() if seed is None else Sampling(temperature=1.0), seed)


class EncoderDecoderAnswerer(Answerer):
    task = "encoder-decoder"

    def __init__(
        self, bundle: Bundle, tokenizer: PathLike | None, provider: str, cache: str | None
    ) -> None:
        super().__init__(bundle, tokenizer, provider, cache)
        self.entry, self.decoder = self.loop.interfaces[ENCODER], self.loop.interfaces[DECODER]
        assert self.loop.source_port
        self.source_key = self.entry.sample_key(self.loop.source_port.name)

    def sources(self, sample: Sample) -> Iterator[np.ndarray]:
        """Each example of one of the encoder's samples as a batch of one, without padding."""
        for index, example in enumerate(sample[self.source_key]):
            if self.source_key == IDS and MASK in sample:
                example = example[sample[MASK][index] != 0]
            if example.size:
                yield example[None]

    def _continuation(self, source: np.ndarray, seed: int | None) -> tuple[Continuation, int]:
        most = MOST_TOKENS if self.source_key == IDS else _MOST_SPOKEN_TOKENS
        return own_continuation(self._generator, source, answer_options(most, seed))

    def outputs(self, answer: Answer) -> dict[str, np.ndarray]:
        """The logits come through the KV cache."""
        read = _read_tokens(answer)
        scores = self.loop.score(read, 1 if self.loop.has_state else len(read), answer.source)
        return {"logits": scores[None, len(answer.opening) - 1 :], ENCODED: answer.source[ENCODED]}

    def graph_samples(self, source: np.ndarray, answer: Answer) -> dict[str, Sample]:
        read = {self.source_key: source, MASK: np.ones(source.shape[:2], np.int64)}
        return {ENCODER: read, DECODER: self._whole_sample(answer)}

    def decoder_samples(
        self, decoder: Interface, samples: Iterable[Sample], seed: int | None = None
    ) -> Iterator[Sample]:
        """With a `seed` each text gets several answers. Speech has only one right transcript."""
        sources = (source for sample in samples for source in self.sources(sample))
        answers = self.answers(sources)
        if seed is not None and self.source_key == IDS:
            random, texts = np.random.default_rng(seed), list(sources) * _ANSWERS_A_TEXT
            answers = self.answers(texts, [int(random.integers(1 << 32)) for _ in texts])
        takes_steps = bool(decoder.state) and "use_cache_branch" not in decoder.ports
        for answer in answers:
            yield from self._step_samples(answer) if takes_steps else [self._whole_sample(answer)]

    def _whole_sample(self, answer: Answer) -> Sample:
        """What the decoder without a past is fed to read all of `answer`."""
        self.loop.rewind(source=answer.source)
        return self.loop.feeds(_read_tokens(answer))

    def _step_samples(self, answer: Answer) -> Iterator[Sample]:
        """What the decoder with a past is fed for each token of `answer`."""
        self.loop.begin(answer.opening, source=answer.source)
        for token in answer.tokens[:-1]:
            yield self.loop.feeds([token])
            self.loop.append([token])


def _read_tokens(answer: Answer) -> list[int]:
    """What the decoder had been fed when it chose the last token."""
    return [*answer.opening, *answer.tokens[:-1]]

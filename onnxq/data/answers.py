"""An encoder-decoder's own answers, which are what its decoder reads in use."""

from collections.abc import Iterable, Iterator

import numpy as np

from onnxq.data.windows import WINDOW
from onnxq.decoding.generator import Generator, Options
from onnxq.decoding.sampler import Sampling
from onnxq.decoding.speech import Answer, own_answer
from onnxq.files import PathLike
from onnxq.model.bundle import ENCODER, Bundle
from onnxq.model.generation_config import GenerationConfig
from onnxq.model.interface import ENCODED, IDS, MASK, Interface, Sample

_MOST_TOKENS = 128
_MOST_SPOKEN_TOKENS = 224  # 30 s of quick speech
_ANSWERS_A_TEXT = 4


def is_decoder(inputs: Iterable[str]) -> bool:
    """Whether these inputs hold what an encoder has made, whole or as a KV cache."""
    return any(name == ENCODED or ".encoder." in name for name in inputs)


def longest_source(bundle: Bundle) -> int:
    """The most tokens of a text that the encoder is given."""
    places: list[PathLike] = [bundle.entry.path] if bundle.entry.path else []
    return min(GenerationConfig(places).positions("encoder") or WINDOW, WINDOW)


class Answerer:
    """Runs an encoder-decoder on one input at a time.

    With a `cache` it runs as `generate` does, and can then give no samples of its decoders.
    """

    def __init__(
        self,
        bundle: Bundle,
        tokenizer: PathLike | None = None,
        provider: str = "cpu",
        cache: str | None = None,
    ) -> None:
        options = {"cache": cache or "model", "in_place": cache is not None}
        self._generator = Generator(bundle, tokenizer, provider, None, **options)
        self.loop = self._generator.loop
        self.encoder = self.loop.interfaces[ENCODER]
        assert self.loop.source_port
        self.source_key = self.encoder.sample_key(self.loop.source_port.name)

    def sources(self, sample: Sample) -> Iterator[np.ndarray]:
        """Each example of one of the encoder's samples as a batch of one, without padding."""
        for index, example in enumerate(sample[self.source_key]):
            if self.source_key == IDS and MASK in sample:
                example = example[sample[MASK][index] != 0]
            if example.size:
                yield example[None]

    def answer(self, source: np.ndarray, seed: int | None = None) -> Answer:
        """Greedy, unless there is a `seed` to sample with."""
        most = _MOST_TOKENS if self.source_key == IDS else _MOST_SPOKEN_TOKENS
        sampling = Sampling() if seed is None else Sampling(temperature=1.0)
        return own_answer(self._generator, source, Options(most, sampling, seed))

    def text(self, answer: Answer) -> str:
        words = [token for token in answer.tokens if token not in self._generator.ends]
        return self._generator.tokenizer.decode(words)

    def logits(self, answer: Answer) -> np.ndarray:
        """[1, tokens, vocabulary]: the scores for each token of `answer`, through the KV cache."""
        read = _read_tokens(answer)
        scores = self.loop.score(read, 1 if self.loop.has_state else len(read), answer.source)
        return scores[None, len(answer.opening) - 1 :]

    def encoder_sample(self, source: np.ndarray) -> Sample:
        return {self.source_key: source, MASK: np.ones(source.shape[:2], np.int64)}

    def whole_sample(self, answer: Answer) -> Sample:
        """What the decoder without a past is fed to read all of `answer`."""
        self.loop.rewind(source=answer.source)
        return self.loop.feeds(_read_tokens(answer))

    def step_samples(self, answer: Answer) -> Iterator[Sample]:
        """What the decoder with a past is fed for each token of `answer`."""
        self.loop.begin(answer.opening, source=answer.source)
        for token in answer.tokens[:-1]:
            yield self.loop.feeds([token])
            self.loop.append([token])


def _read_tokens(answer: Answer) -> list[int]:
    """What the decoder had been fed when it chose the last token."""
    return [*answer.opening, *answer.tokens[:-1]]


def decoder_samples(
    answerer: Answerer, decoder: Interface, samples: Iterable[Sample], seed: int | None = None
) -> Iterator[Sample]:
    """What a `decoder` reads as the model answers the encoder's `samples`.

    With a `seed` each text gets several sampled answers. Speech has only one right transcript.
    """
    sources = (source for sample in samples for source in answerer.sources(sample))
    answers = (answerer.answer(source) for source in sources)
    if seed is not None and answerer.source_key == IDS:
        random, texts = np.random.default_rng(seed), list(sources) * _ANSWERS_A_TEXT
        answers = (answerer.answer(text, int(random.integers(1 << 32))) for text in texts)
    takes_steps = bool(decoder.state) and "use_cache_branch" not in decoder.ports
    for answer in answers:
        yield from answerer.step_samples(answer) if takes_steps else [answerer.whole_sample(answer)]

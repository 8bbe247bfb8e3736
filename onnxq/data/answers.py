"""An encoder-decoder's own answers, which are what its decoder reads in use."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from onnxq.data.windows import WINDOW
from onnxq.decoding.encoder_decoder import Decoding
from onnxq.files import PathLike
from onnxq.generation.encoder_decoder import EncoderDecoderWriter
from onnxq.generation.request import make_request
from onnxq.model.bundle import DECODER, ENCODER, WITH_PAST, Bundle
from onnxq.model.generation_config import GenerationConfig
from onnxq.model.interface import ENCODED, IDS, MASK, Interface, Sample

_MOST_TOKENS = 128
_MOST_SPOKEN_TOKENS = 224  # 30 s of quick speech
_ANSWERS_A_TEXT = 4


class Answer(NamedTuple):
    encoded: dict[str, np.ndarray]
    opening: list[int]  # the start token, and Whisper's language and task
    tokens: list[int]

    @property
    def read(self) -> list[int]:
        """What the decoder had been fed when it chose the last token."""
        return [*self.opening, *self.tokens[:-1]]


def is_decoder(inputs: Iterable[str]) -> bool:
    """Whether these inputs hold what an encoder has made, whole or as a KV cache."""
    return any(name == ENCODED or ".encoder." in name for name in inputs)


def longest_source(bundle: Bundle) -> int:
    """The most tokens of a text that the encoder is given."""
    places: list[PathLike] = [bundle.entry.path] if bundle.entry.path else []
    return min(GenerationConfig(places).positions("encoder") or WINDOW, WINDOW)


class Answerer:
    """Runs an encoder-decoder on one input at a time."""

    def __init__(
        self, bundle: Bundle, tokenizer: PathLike | None = None, provider: str = "cpu"
    ) -> None:
        paths = {role: graph.path for role, graph in bundle.graphs.items() if graph.path}
        self._writer = EncoderDecoderWriter(paths, tokenizer=tokenizer, provider=provider)
        self.model = self._writer.model
        self.encoder = self.model.interfaces[ENCODER]
        self.source_key = self.encoder.sample_key(self.model.source_port.name)

    def sources(self, sample: Sample) -> Iterator[np.ndarray]:
        """Each example of one of the encoder's samples as a batch of one, without padding."""
        for index, example in enumerate(sample[self.source_key]):
            if self.source_key == IDS and MASK in sample:
                example = example[sample[MASK][index] != 0]
            if example.size:
                yield example[None]

    def answer(self, source: np.ndarray, seed: int | None = None) -> Answer:
        """Greedy, unless there is a `seed` to sample with."""
        is_text = self.source_key == IDS
        request = make_request(
            max_new_tokens=_MOST_TOKENS if is_text else _MOST_SPOKEN_TOKENS,
            temperature=0.0 if seed is None else 1.0,
            seed=seed,
        )
        encoded = self.model.encode(source)
        decoding, scores, _ = self._writer.begin(encoded)
        opening = decoding.ids[0].tolist()
        tokens = self._writer.tokens(
            decoding, scores, request, source[0].tolist() if is_text else ()
        )
        return Answer(encoded, opening, list(tokens))

    def text(self, answer: Answer) -> str:
        words = [token for token in answer.tokens if token not in self._writer.ends]
        return self._writer.prompts.tokenizer.decode(words)

    def logits(self, answer: Answer) -> np.ndarray:
        """[1, tokens, vocabulary]: the scores for each token of `answer`, through the KV cache."""
        decoding = Decoding(self.model, answer.encoded)
        logits = [decoding.step([answer.opening])[:, -1:]]
        logits += [decoding.step([answer.tokens[:-1]])] if answer.tokens[:-1] else []
        return np.concatenate(logits, axis=1)

    def encoder_sample(self, source: np.ndarray) -> Sample:
        return {self.source_key: source, MASK: np.ones(source.shape[:2], np.int64)}

    def whole_sample(self, answer: Answer) -> Sample:
        """What the decoder without a past is fed to read all of `answer`."""
        return Decoding(self.model, answer.encoded).feeds(DECODER, [answer.read])

    def step_samples(self, answer: Answer) -> Iterator[Sample]:
        """What the decoder with a past is fed for each token of `answer`."""
        decoding = Decoding(self.model, answer.encoded)
        decoding.step([answer.opening])
        unchanging: Sample = {}  # the encoder's cache, of which one copy serves every step
        for token in answer.tokens[:-1]:
            feeds = decoding.feeds(WITH_PAST, [[token]])
            unchanging = unchanging or {n: a.copy() for n, a in feeds.items() if "encoder" in n}
            yield {n: unchanging[n] if n in unchanging else a.copy() for n, a in feeds.items()}
            decoding.step([[token]])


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

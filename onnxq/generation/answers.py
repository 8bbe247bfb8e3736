"""An encoder-decoder's own answers, which are what its decoder reads in use."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from onnxq.data.windows import WINDOW
from onnxq.decoding.encoder_decoder import Decoding
from onnxq.generation.encoder_decoder import EncoderDecoderWriter
from onnxq.generation.request import make_request
from onnxq.model.bundle import DECODER, ENCODER, WITH_PAST
from onnxq.model.interface import ENCODED, IDS, MASK, Interface, Sample

_MOST_TOKENS = 128
_MOST_SPOKEN_TOKENS = 224  # 30 s of quick speech


class Answer(NamedTuple):
    encoded: dict[str, np.ndarray]
    opening: list[int]  # the start token, and Whisper's language and task
    tokens: list[int]

    @property
    def read(self) -> list[int]:
        """What the decoder had been fed when it chose the last token."""
        return [*self.opening, *self.tokens[:-1]]


def is_decoder(interface: Interface) -> bool:
    """Whether a graph reads what an encoder has made, whole or as a cache."""
    return any(n == ENCODED or ".encoder." in n for n in interface.ports)


def longest_source(writer: EncoderDecoderWriter) -> int:
    return min(writer.prompts.files.positions("encoder") or WINDOW, WINDOW)


def sources(writer: EncoderDecoderWriter, samples: Iterable[Sample]) -> Iterator[np.ndarray]:
    """Each example of the encoder's samples as a batch of one, without padding."""
    key = writer.model.interfaces[ENCODER].sample_key(writer.model.source_port.name)
    for sample in samples:
        for index, example in enumerate(sample[key]):
            if key == IDS and MASK in sample:
                example = example[sample[MASK][index] != 0]
            if example.size:
                yield example[None]


def answer(writer: EncoderDecoderWriter, source: np.ndarray, seed: int | None = None) -> Answer:
    """Greedy, unless there is a `seed` to sample with."""
    is_text = source.dtype.kind in "iu" and source.ndim == 2
    request = make_request(
        max_new_tokens=_MOST_TOKENS if is_text else _MOST_SPOKEN_TOKENS,
        temperature=0.0 if seed is None else 1.0,
        seed=seed,
    )
    encoded = writer.model.encode(source)
    decoding, scores, _ = writer.begin(encoded)
    opening = decoding.ids[0].tolist()
    tokens = writer.tokens(decoding, scores, request, source[0].tolist() if is_text else ())
    return Answer(encoded, opening, list(tokens))


def decoder_samples(
    writer: EncoderDecoderWriter, interface: Interface, answers: Iterable[Answer]
) -> Iterator[Sample]:
    """A sample for each answer; or for each of its tokens, if the graph takes only later steps."""
    takes_steps = bool(interface.state) and "use_cache_branch" not in interface.ports
    for each in answers:
        decoding = Decoding(writer.model, each.encoded)
        if not takes_steps:
            yield decoding.feeds(DECODER, [each.read])
            continue
        decoding.step([each.opening])
        unchanging: Sample = {}  # the encoder's cache, of which one copy serves every step
        for token in each.tokens[:-1]:
            feeds = decoding.feeds(WITH_PAST, [[token]])
            unchanging = unchanging or {n: a.copy() for n, a in feeds.items() if "encoder" in n}
            yield {n: unchanging[n] if n in unchanging else a.copy() for n, a in feeds.items()}
            decoding.step([[token]])

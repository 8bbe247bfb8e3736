"""Decode one window of sound, or another input that is not text, from the model's own opening."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxq.decoding import Continuation, log_probability
from onnxq.decoding.generator import Generator, Options
from onnxq.decoding.logits_rules import Rule
from onnxq.model.interface import IDS
from onnxq.model.whisper import Opening, Timestamps, Whisper


class Window:
    """The continuation that writes what an encoder made `source` of. Read it once that is finished.

    Only the start token is the loop's prompt. The rest of the opening is chosen like any token, so
    that the first scores can tell the language, and whether anyone speaks, inside a batch too.
    """

    def __init__(
        self,
        generator: Generator,
        whisper: Whisper,
        source: Any,
        opening: Opening,
        options: Options,
        timestamps: Timestamps | None = None,
        no_speech_threshold: float = 1,
    ) -> None:
        self._whisper, self._threshold = whisper, no_speech_threshold
        self.opening = list(opening) if timestamps else whisper.untimed(opening)
        given = len(self.opening)
        self._forced = given - len(whisper.start)
        self.limit = generator.limit(given, options)
        rules: list[Rule] = []
        if timestamps:
            rules.append(lambda scores, text: timestamps.apply(scores, text[given:].tolist()))
        self._sampler = generator.sampler(options, given, self.limit.tokens, more_rules=rules)
        self.hears_no_speech = False
        self.confidences: list[float] = []  # each token's log-probability, if it hears no speech
        self.continuation = Continuation(
            whisper.start,
            self._forced + self.limit.tokens,
            generator.ends,
            self._choose,
            source,
            options.logprobs,
        )

    @property
    def tokens(self) -> list[int]:
        """Those after the opening."""
        return self.continuation.tokens[self._forced :]

    @property
    def log_probabilities(self) -> list[float]:
        return self.continuation.log_probabilities[self._forced :]

    def _choose(self, scores: np.ndarray, text: Sequence[int]) -> int:
        at, no_speech = len(text), self._whisper.no_speech_token
        if at == len(self._whisper.start) and no_speech is not None:
            self.hears_no_speech = np.exp(log_probability(scores, no_speech)) > self._threshold
        if at < len(self.opening):
            if (token := self.opening[at]) is None:
                token = self.opening[at] = self._whisper.heard_language(scores)
            return token
        token = self._sampler.choose(scores, text)
        if self.hears_no_speech:
            self.confidences.append(log_probability(scores, token))
        return token


def own_continuation(
    generator: Generator, example: np.ndarray, options: Options
) -> tuple[Continuation, int]:
    """An encoder-decoder's answer to a batch of one, and the count of its opening tokens."""
    port = generator.loop.source_port
    if port and port.name == IDS:
        continuation = generator.continuation(example[0].tolist(), options)
        return continuation, len(continuation.prompt)
    whisper, source = Whisper(generator.config), generator.loop.encode(example)
    window = Window(generator, whisper, source, whisper.opening(), options)
    return window.continuation, len(window.opening)

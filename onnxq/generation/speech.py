"""Transcribe a sound file of any length with an encoder-decoder, one window at a time."""

import time
import zlib
from collections import abc
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from onnxq.data.audio import AudioFeatures
from onnxq.decoding import Continuation
from onnxq.decoding.generator import Generator
from onnxq.decoding.sampler import Sampling
from onnxq.decoding.speech import Window
from onnxq.errors import InputError
from onnxq.generation.jobs import Result
from onnxq.generation.request import Request, SpeechRequest
from onnxq.generation.transcript import Recording, Transcript
from onnxq.model.config_files import Source, audio_config
from onnxq.model.whisper import Phrase, Timestamps, Whisper

# These four are the values of Whisper's authors.
_RETRY_TEMPERATURES = (0.2, 0.4, 0.6, 0.8, 1.0)
_MOST_COMPRESSION = 2.4  # a text that zlib shrinks by more repeats itself
_NO_SPEECH_THRESHOLD = 0.6
_LOGPROB_THRESHOLD = -1.0  # a text whose mean log-probability is lower is a guess

_FEWEST_TOKENS_TO_RETRY = 32  # in a lone clip, whose greedy text is otherwise transformers'
_MOST_TOKENS_IN_SILENCE = 10  # "Thank you for watching.", with its timestamps
_FAINT = 1e-2  # a peak of 40 dB below full scale
_STEADY = 2  # the loudest tenth of a second over the median one, in power: 3 dB


class SpeechModel:
    """An encoder-decoder with what it is asked to do, which is checked once for all recordings."""

    def __init__(self, generator: Generator, speech: SpeechRequest) -> None:
        self.generator, self.speech = generator, speech
        self.whisper, settings = Whisper(generator.config), generator.config.settings
        self.opening = self.whisper.opening(speech.language, speech.task)
        self.features = AudioFeatures(audio_config(generator.places))
        if speech.timestamps and self.whisper.timestamps is None:
            raise InputError("the model writes no timestamps, which Whisper and CTC models do")
        self.always_timed = speech.timestamps or bool(settings.get("return_timestamps"))
        self.no_speech_threshold = settings.get("no_speech_threshold", _NO_SPEECH_THRESHOLD)
        self.logprob_threshold = settings.get("logprob_threshold", _LOGPROB_THRESHOLD)
        if settings.get("condition_on_prev_tokens"):
            raise InputError(
                "the generation config sets condition_on_prev_tokens, which onnxq cannot apply. "
                "Remove it to transcribe without"
            )


class Transcription:
    """A job for the decoding loop."""

    def __init__(self, model: SpeechModel, path: Source, request: Request) -> None:
        self._model, self._generator, self._request = model, model.generator, request
        self._path, self._opening = path, model.opening
        request = replace(request, stops=(*request.stops, *self._generator.config.stop_strings()))
        self._transcript = Transcript(self._generator.tokenizer, request, model.speech)
        self._is_long = False

    def continuations(self) -> Iterator[Continuation]:
        features, transcript = self._model.features, self._transcript
        recording = Recording(self._path, features.rate)
        self._is_long = len(recording.peek(features.window + 1)) > features.window
        while len(samples := recording.peek(features.window)) and not transcript.stopped:
            seconds = yield from self._transcribe(samples, recording.seconds_read)
            recording.skip(round(seconds * features.rate) if seconds else features.window)
        transcript.audio_seconds = recording.total_seconds()

    def _transcribe(
        self, samples: np.ndarray, start: float
    ) -> abc.Generator[Continuation, None, float | None]:
        """Write one window. Returns the second of it at which to go on, or None for its end."""
        model, transcript = self._model, self._transcript
        if transcript.skips_as_silent(samples):
            return None
        timestamps = model.whisper.timestamps if self._is_long or model.always_timed else None
        begun = time.perf_counter()
        source = self._generator.loop.encode(model.features.of(samples))
        transcript.prompt_seconds += time.perf_counter() - begun
        # Whisper gives plain noise only about an even chance of no speech.
        is_steady = _is_steady(samples, model.features.rate)
        threshold = model.no_speech_threshold / (2 if is_steady else 1)
        options = self._request.options
        window = Window(
            self._generator, model.whisper, source, self._opening, options, timestamps, threshold
        )
        yield window.continuation
        transcript.prompt_tokens += len(window.opening)
        if self._is_made_up(window, samples, is_steady):
            transcript.silent_windows += 1
            return None
        self._opening = window.opening[: len(self._opening)]  # the language stands from here on
        window = yield from self._without_repeats(window, source, timestamps)
        return self._write(window, timestamps, start, len(samples) / model.features.rate)

    def _write(
        self, window: Window, timestamps: Timestamps | None, start: float, length: float
    ) -> float | None:
        """Add the window's whole phrases to the transcript, and return where they end."""
        transcript, stamps = self._transcript, self._model.whisper.timestamps
        kept, seconds = window.tokens, None
        if timestamps:
            kept, seconds = timestamps.whole_phrases(kept)
        transcript.add_tokens(kept, window.log_probabilities)
        words = [token for token in kept if token not in self._generator.ends]
        for phrase in stamps.phrases(words) if stamps else [Phrase(0, None, words)]:
            end = length if phrase.end is None else min(phrase.end, length)
            transcript.add_segment(start + min(phrase.start, end), start + end, phrase.words)
        if not seconds and (why := self._generator.why_ended(kept, window.limit)) != "end_token":
            transcript.stop = why
        return seconds

    def _is_made_up(self, window: Window, samples: np.ndarray, is_steady: bool) -> bool:
        """Whether the text is only what the model writes for silence.

        Its chance of no speech is not enough, as that is also high for a lone word in noise.
        """
        if not window.hears_no_speech:
            return False
        is_brief = len(window.tokens) <= _MOST_TOKENS_IN_SILENCE
        return bool(
            np.abs(samples).max() < _FAINT
            or (is_brief and (self._is_long or is_steady))
            or np.mean(window.confidences) < self._model.logprob_threshold
            or self._compression(window) > _MOST_COMPRESSION
        )

    def _without_repeats(
        self, first: Window, source: Any, timestamps: Timestamps | None
    ) -> abc.Generator[Continuation, None, Window]:
        """Sample again, ever more freely, while the text repeats itself. The least such wins."""
        is_short = not self._is_long and len(first.tokens) < _FEWEST_TOKENS_TO_RETRY
        if self._request.chose_sampling or is_short:
            return first
        best, whisper = first, self._model.whisper
        self._transcript.repeating_windows += self._compression(first) > _MOST_COMPRESSION
        for seed, temperature in enumerate(_RETRY_TEMPERATURES):
            if self._compression(best) <= _MOST_COMPRESSION:
                break
            options = replace(self._request.options, sampling=Sampling(temperature), seed=seed)
            again = Window(self._generator, whisper, source, self._opening, options, timestamps)
            yield again.continuation
            best = min(best, again, key=self._compression)
        return best

    def _compression(self, window: Window) -> float:
        stamps = self._model.whisper.timestamps
        words = [token for token in window.tokens if not stamps or token < stamps.zero]
        text = self._generator.tokenizer.decode(words).encode()
        return len(text) / len(zlib.compress(text))

    def on_token(self) -> None:
        """A window's text is held until it is whole, since it may yet be dropped."""

    def result(self) -> Result:
        language = self._model.whisper.language_code(self._opening)
        facts = {"provider": self._generator.provider, "cache": self._generator.loop.cache_type}
        return self._transcript.result() | facts | {"language": language}


def _is_steady(samples: np.ndarray, rate: int) -> bool:
    """Whether the sound keeps one level, as hiss and hum do. Speech rises and falls."""
    size = rate // 10
    tenths = samples[: len(samples) // size * size].reshape(-1, size)
    powers = (tenths**2).mean(axis=1)
    return len(powers) >= 5 and bool(powers.max() < _STEADY * np.median(powers))

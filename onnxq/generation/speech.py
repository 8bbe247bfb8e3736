"""Transcribe a sound file of any length, one window at a time."""

import time
from collections.abc import Iterable
from typing import Any

import numpy as np

from onnxq.data.audio import AudioFeatures, read_audio
from onnxq.data.recordings import AUDIO_INPUTS
from onnxq.decoding.encoder_decoder import Decoding
from onnxq.generation.encoder_decoder import EncoderDecoderWriter
from onnxq.generation.request import Request
from onnxq.generation.text import TextStream
from onnxq.model import whisper
from onnxq.model.config_files import Source, audio_config

_MOST_TOKENS_IN_SILENCE = 10  # "Thank you for watching.", with its timestamps


def transcribe(
    writer: EncoderDecoderWriter, path: Source, language: str | None, request: Request
) -> dict[str, Any]:
    writer.require_source(*AUDIO_INPUTS)
    whisper.check_language(writer.settings, language)
    features = AudioFeatures(audio_config(writer.prompts.files.places))
    samples = read_audio(path, features.rate)
    transcript, start = _Transcript(writer, language, request), 0
    is_long = len(samples) > features.window
    while start < len(samples) and not transcript.text.stopped:
        is_last = len(samples) - start <= features.window
        seconds = transcript.add(features.of(samples[start:]), is_long=is_long, is_last=is_last)
        start += round(seconds * features.rate) if seconds else features.window
    return transcript.result() | {"audio_seconds": len(samples) / features.rate}


class _Transcript:
    def __init__(
        self, writer: EncoderDecoderWriter, language: str | None, request: Request
    ) -> None:
        self._writer, self._language, self._request = writer, language, request
        is_whisper = writer.settings.get("no_timestamps_token_id") is not None
        self._timestamps = whisper.Timestamps(writer.settings) if is_whisper else None
        self.text = TextStream(writer.prompts.tokenizer, [], request.stops, request.on_text)
        self._tokens: list[int] = []
        self._stop, self._silent_windows = "end_token", 0
        self._prompt_tokens, self._prompt_seconds = 0, 0.0
        self._started = time.perf_counter()

    def add(self, features: np.ndarray, *, is_long: bool, is_last: bool) -> float | None:
        """Write one window. Returns the second of it at which to go on, or None for its end."""
        writer, pace, begun = (
            self._writer,
            None if is_last else self._timestamps,
            time.perf_counter(),
        )
        encoded = writer.model.encode(features)
        decoding, scores, language = writer.begin(encoded, self._language, timed=pace is not None)
        given = decoding.ids.shape[1]
        self._prompt_tokens += given
        self._prompt_seconds += time.perf_counter() - begun

        tokens: Iterable[int] = writer.tokens(
            decoding, scores, self._request, adjust=pace.apply if pace else None
        )
        seconds = None
        if is_long and self._timestamps:
            tokens = list(tokens)
            if len(tokens) <= _MOST_TOKENS_IN_SILENCE and self._hears_nothing(encoded):
                self._silent_windows += 1
                return None
            tokens, seconds = pace.whole_phrases(tokens) if pace else (tokens, None)
        self._language = language
        self._write(tokens)
        if not seconds and self._tokens[-1] not in writer.ends:
            self._stop = self._request.why_cut(writer.limit(given, self._request))
        return seconds

    def _hears_nothing(self, encoded: dict[str, np.ndarray]) -> bool:
        model, settings = self._writer.model, self._writer.settings
        scores = Decoding(model, encoded).step([self._writer.prompts.files.start_tokens()])[0, -1]
        return whisper.is_silence(settings, scores)

    def _write(self, tokens: Iterable[int]) -> None:
        for token in tokens:
            self._tokens.append(token)
            is_timestamp = self._timestamps and token >= self._timestamps.zero
            if not is_timestamp and token not in self._writer.ends:
                self.text.add(token)
            if self.text.stopped:
                break

    def result(self) -> dict[str, Any]:
        whole, seconds = self.text.finish(), time.perf_counter() - self._started
        return {
            "text": whole,
            "token_ids": self._tokens,
            "stop": "stop_string" if self.text.stopped else self._stop,
            "prompt_tokens": self._prompt_tokens,
            "reused_tokens": 0,
            "new_tokens": len(self._tokens),
            "prefill_tokens_per_second": self._prompt_tokens / self._prompt_seconds,
            "tokens_per_second": len(self._tokens) / (seconds - self._prompt_seconds),
            "seed": self._request.seed,
            **self._writer.facts(),
            "language": self._language,
            "silent_windows": self._silent_windows,
            "seconds": seconds,
        }

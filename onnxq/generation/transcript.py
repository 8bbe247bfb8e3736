"""A recording as it is read, and its transcript as it grows, for any kind of speech model."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from onnxq.data.audio import audio_blocks
from onnxq.generation.request import Request, SpeechRequest
from onnxq.generation.subtitles import subtitles
from onnxq.generation.text import TextStream
from onnxq.model.config_files import Source

_INAUDIBLE = 1e-4  # a peak of 80 dB below full scale: three steps of 16-bit sound


class Recording:
    """A sound file, of which only the part that is looked at is in memory."""

    def __init__(self, path: Source, rate: int) -> None:
        self._blocks, self._rate = audio_blocks(path, rate), rate
        self._ahead = np.zeros(0, np.float32)
        self._skipped = 0

    @property
    def seconds_read(self) -> float:
        return self._skipped / self._rate

    def peek(self, count: int) -> np.ndarray:
        """The next samples: fewer than `count` only at the file's end."""
        while len(self._ahead) < count and (block := next(self._blocks, None)) is not None:
            self._ahead = np.concatenate([self._ahead, block])
        return self._ahead[:count]

    def skip(self, count: int) -> None:
        count = len(self.peek(count))
        self._ahead = self._ahead[count:]
        self._skipped += count

    def total_seconds(self) -> float:
        """Reads to the end."""
        return (self._skipped + len(self._ahead) + sum(map(len, self._blocks))) / self._rate


class Transcript:
    """Its clock starts when it is made."""

    def __init__(self, tokenizer: Tokenizer, request: Request, speech: SpeechRequest) -> None:
        self._tokenizer, self._request, self._speech = tokenizer, request, speech
        self._text = TextStream(tokenizer, [], request.stops, request.on_text)
        self._tokens: list[int] = []
        self._logprobs: list[float] = []
        self._segments: list[dict[str, Any]] = []
        self._started = time.perf_counter()
        self.stop = "end_token"
        self.audio_seconds, self.prompt_seconds = 0.0, 0.0
        self.prompt_tokens, self.silent_windows, self.repeating_windows = 0, 0, 0

    @property
    def stopped(self) -> bool:
        """By a stop string."""
        return self._text.stopped

    def skips_as_silent(self, samples: np.ndarray) -> bool:
        """Whether a window holds no sound at all, which needs no model to tell. It is counted."""
        is_silent = bool(np.abs(samples).max() < _INAUDIBLE)
        self.silent_windows += is_silent
        return is_silent

    def add_tokens(self, tokens: Sequence[int], logprobs: Sequence[float]) -> None:
        self._tokens += tokens
        self._logprobs += logprobs[: len(tokens)]

    def add_segment(self, start: float, end: float, words: Sequence[int]) -> None:
        shown = []
        for token in words:
            if not self.stopped:
                self._text.add(token)
                shown.append(token)
        text = self._tokenizer.decode(shown)
        for stop in self._request.stops:
            text = text.partition(stop)[0]
        if text := text.strip():
            self._segments.append({"start": round(start, 3), "end": round(end, 3), "text": text})

    def result(self) -> dict[str, Any]:
        text, seconds = self._text.finish(), time.perf_counter() - self._started
        options, count = self._request.options, len(self._tokens)
        result = {
            "text": text,
            "segments": self._segments,
            "token_ids": self._tokens,
            "stop": "stop_string" if self.stopped else self.stop,
            "prompt_tokens": self.prompt_tokens,
            "reused_tokens": 0,
            "new_tokens": count,
            "prefill_tokens_per_second": self.prompt_tokens / (self.prompt_seconds or 1),
            "tokens_per_second": count / (seconds - self.prompt_seconds),
            "seed": options.seed,
            "silent_windows": self.silent_windows,
            "repeating_windows": self.repeating_windows,
            "audio_seconds": self.audio_seconds,
            "seconds": seconds,
        }
        if options.logprobs:
            result["logprobs"] = self._logprobs
        if self._speech.subtitles:
            result["subtitles"] = subtitles(self._segments, self._speech.subtitles)
        return result

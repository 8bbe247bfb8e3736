"""Transcribe with a CTC model, such as wav2vec2, which scores a letter for each frame of sound."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer, decoders, models

from onnxq.data.audio import AudioFeatures
from onnxq.decoding import log_probability
from onnxq.errors import CheckFailed, InputError, some
from onnxq.generation.jobs import Failure, Result
from onnxq.generation.request import Request, SpeechRequest
from onnxq.generation.transcript import Recording, Transcript
from onnxq.model.bundle import Bundle
from onnxq.model.config_files import Source, audio_config, read_config
from onnxq.model.generation_config import GenerationConfig
from onnxq.model.interface import MASK, Interface
from onnxq.model.task import AUDIO_INPUTS
from onnxq.running import runtime

_PAUSE_SECONDS = 0.5  # ends a segment
_SEGMENT_SECONDS = 7  # after which a segment ends at the next word, as subtitles do


class _Letter(NamedTuple):
    token: int
    start: float  # in seconds from the recording's
    end: float
    logprob: float


class CtcModel:
    def __init__(
        self,
        bundle: Bundle,
        speech: SpeechRequest,
        tokenizer: Source | None,
        provider: str,
        threads: int | None,
    ) -> None:
        if speech.language or speech.task:
            raise InputError("a CTC model takes no --language or --task")
        self._speech, self._provider = speech, provider
        places = [place for place in (tokenizer, bundle.entry.path) if place is not None]
        self._features = AudioFeatures(audio_config(places))
        self._tokenizer, self._blank, self._space = _alphabet(places)
        self._ports = Interface(bundle.entry.proto.graph).ports
        if others := [name for name in self._ports if name not in (*AUDIO_INPUTS, MASK)]:
            raise InputError(f"the model has inputs that onnxq cannot supply: {some(others)}")
        model = bundle.entry.path or bundle.entry.proto
        self._session = runtime.session(model, provider, threads=threads)

    def outcome(self, path: Source, request: Request) -> Result | Failure:
        try:
            return self._transcribe(path, request)
        except (InputError, CheckFailed, OSError) as error:
            return error

    def _transcribe(self, path: Source, request: Request) -> Result:
        if request.options.sampling.temperature:
            raise InputError("a CTC model takes each frame's likeliest letter, and cannot sample")
        transcript = Transcript(self._tokenizer, request, self._speech)
        for segment in self._segments(self._letters(path, transcript)):
            tokens = [letter.token for letter in segment]
            transcript.add_tokens(tokens, [letter.logprob for letter in segment])
            transcript.add_segment(segment[0].start, segment[-1].end, tokens)
        return transcript.result() | {"provider": self._provider, "cache": None, "language": None}

    def _letters(self, path: Source, transcript: Transcript) -> Iterator[_Letter]:
        """Runs of one token are one letter, and blanks part those that are truly doubled."""
        window, rate = self._features.window, self._features.rate
        recording = Recording(path, rate)
        while len(samples := recording.peek(window)) and not transcript.stopped:
            start, used = recording.seconds_read, len(samples)
            if not transcript.skips_as_silent(samples):
                features = self._features.of(samples)
                logits = self._logits(features)
                best, frame = logits.argmax(axis=1), max(used, features.shape[-1]) / len(logits)
                if len(recording.peek(window + 1)) > window:
                    best = best[: self._last_pause(best)]
                    used = round(len(best) * frame)
                for token, first, last in _runs(best):
                    if token != self._blank:
                        begin, end = (start + min(at * frame, used) / rate for at in (first, last))
                        yield _Letter(token, begin, end, log_probability(logits[first], token))
            recording.skip(used)
            if self._space is not None:
                yield _Letter(self._space, start, start, 0.0)
        transcript.audio_seconds = recording.total_seconds()

    def _logits(self, features: np.ndarray) -> np.ndarray:
        """[frames, letters]"""
        feeds = {
            name: (np.ones(features.shape[:2]) if name == MASK else features).astype(port.dtype)
            for name, port in self._ports.items()
        }
        with runtime.ort_errors("the model failed on this sound"):
            logits = self._session.run(None, feeds)[0]
        if logits.ndim != 3 or logits.shape[2] <= self._blank:
            raise InputError("the model scores no letter for each frame, so it cannot transcribe")
        if not np.isfinite(logits.max(axis=2)).all():
            raise CheckFailed("the model's logits hold NaN or infinity")
        return logits[0].astype(np.float32)

    def _last_pause(self, best: np.ndarray) -> int:
        """The middle of the longest pause in a window's last third, where a cut splits no word."""
        offset = len(best) * 2 // 3
        is_quiet = (best[offset:] == self._blank) | (best[offset:] == self._space)
        pauses = [(last - first, first) for quiet, first, last in _runs(is_quiet) if quiet]
        length, first = max(pauses, default=(0, len(best) - offset))
        return max(offset + first + length // 2, 1)

    def _segments(self, letters: Iterator[_Letter]) -> Iterator[list[_Letter]]:
        """Each but the first begins with the space before it."""
        segment: list[_Letter] = []
        spaces: list[_Letter] = []
        for letter in letters:
            if letter.token == self._space:
                spaces.append(letter)
                continue
            if segment and (spaces or self._space is None):
                is_long = letter.end - segment[0].start > _SEGMENT_SECONDS
                if is_long or letter.start - segment[-1].end >= _PAUSE_SECONDS:
                    yield segment
                    segment = []
                segment += [space._replace(start=letter.start) for space in spaces[:1]]
            segment.append(letter)
            spaces = []
        if segment:
            yield segment


def _runs(values: np.ndarray) -> Iterator[tuple[int, int, int]]:
    """The value, start and end of each run of equal values."""
    start = 0
    for value, run in groupby(values.tolist()):
        end = start + len(list(run))
        yield value, start, end
        start = end


def _alphabet(places: Sequence[Source]) -> tuple[Tokenizer, int, int | None]:
    """A tokenizer of vocab.json's letters, the blank's token, and the space's if it has one."""
    config = GenerationConfig(places)
    settings, special = config.tokenizer_config(), config.special_tokens()
    letters = next(filter(None, (read_config(place, "vocab.json") for place in places)), {})
    if isinstance(letters.get(settings.get("target_lang", "")), dict):  # one for each language
        letters = letters[settings["target_lang"]]
    if not letters or not all(isinstance(id, int) for id in letters.values()):
        raise InputError("a CTC model needs a vocab.json that maps its letters to their ids")
    blank = letters.get(special.get("pad_token", "<pad>"), config.model_config.get("pad_token_id"))
    if not isinstance(blank, int):
        raise InputError("the model's files name no pad token, which is the blank of a CTC model")
    delimiter = special.get("word_delimiter_token", "|")
    if settings.get("do_lower_case"):
        letters = {(t if t.lower() in letters else t.lower()): id for t, id in letters.items()}
    tokenizer = Tokenizer(models.WordLevel(letters))
    tokenizer.decoder = decoders.Sequence([decoders.Replace(delimiter, " "), decoders.Fuse()])
    return tokenizer, blank, letters.get(delimiter)

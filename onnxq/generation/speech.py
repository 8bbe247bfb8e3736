"""Transcribe a sound file of any length, one window at a time."""

import time
from collections.abc import Iterable
from typing import Any

from onnxq.data.audio import AudioFeatures, read_audio
from onnxq.data.companions import Source
from onnxq.generation import whisper
from onnxq.generation.encoder_decoder import AUDIO_INPUTS, EncoderDecoderWriter
from onnxq.generation.request import Request
from onnxq.generation.text import TextStream


def transcribe(
    writer: EncoderDecoderWriter, path: Source, language: str | None, request: Request
) -> dict[str, Any]:
    """A window that is not the last is written with timestamps, which tell where to go on."""
    writer.require_source(*AUDIO_INPUTS)
    whisper.check_language(writer.settings, language)
    features = AudioFeatures(writer.prompts.files.preprocessor())
    samples = read_audio(path, features.rate)
    knows_time = writer.settings.get("no_timestamps_token_id") is not None
    timestamps = whisper.Timestamps(writer.settings) if knows_time else None
    text = TextStream(writer.prompts.tokenizer, [], request.stops, request.on_text)

    started, start, stop = time.perf_counter(), 0, "end_token"
    written: list[int] = []
    prompt_tokens, prompt_seconds = 0, 0.0
    while start < len(samples) and not text.stopped:
        pace = timestamps if len(samples) - start > features.window else None
        begun = time.perf_counter()
        encoded = writer.model.encode(features.of(samples[start:]))
        decoding, scores, language = writer.begin(encoded, language, timed=pace is not None)
        given = decoding.ids.shape[1]
        prompt_tokens += given
        prompt_seconds += time.perf_counter() - begun

        tokens: Iterable[int] = writer.tokens(decoding, scores, request, (), pace and pace.apply)
        seconds = None
        if pace:
            tokens, seconds = pace.whole_phrases(list(tokens))
        for token in tokens:
            written.append(token)
            if token not in writer.ends and not (timestamps and token >= timestamps.zero):
                text.add(token)
            if text.stopped:
                break
        if not seconds and written[-1] not in writer.ends:
            stop = request.why_cut(writer.limit(given, request))
        start += round(seconds * features.rate) if seconds else features.window

    whole = text.finish()
    return {
        "text": whole,
        "token_ids": written,
        "stop": "stop_string" if text.stopped else stop,
        "prompt_tokens": prompt_tokens,
        "reused_tokens": 0,
        "new_tokens": len(written),
        "prefill_tokens_per_second": prompt_tokens / prompt_seconds,
        "tokens_per_second": len(written) / (time.perf_counter() - started - prompt_seconds),
        "seed": request.seed,
        **writer.facts(),
        "language": language,
        "audio_seconds": len(samples) / features.rate,
        "seconds": time.perf_counter() - started,
    }

"""The options of one reply, checked before any model is loaded."""

import math
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from onnxq.arguments import checked_arguments
from onnxq.decoding.generator import Options
from onnxq.decoding.sampler import Sampling
from onnxq.errors import InputError, check_choice
from onnxq.generation.subtitles import FORMATS


@dataclass(frozen=True)
class Request:
    options: Options
    chose_sampling: bool  # whether a temperature, top-k or top-p was given, even 0
    stops: tuple[str, ...]
    tools: Sequence[Any] | None
    template_args: Mapping[str, Any] | None
    lookup: bool
    on_text: Callable[[str], object] | None


@checked_arguments
def make_request(
    *,
    max_new_tokens: int | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    repetition_penalty: float | None = None,
    seed: int | None = None,
    stop: str | Sequence[str] | None = None,
    tools: Sequence[Any] | None = None,
    template_args: Mapping[str, Any] | None = None,
    logprobs: bool = False,
    lookup: bool = True,
    on_text: Callable[[str], object] | None = None,
) -> Request:
    if max_new_tokens is not None and max_new_tokens < 1:
        raise InputError(f"max_new_tokens must be at least 1; got {max_new_tokens}")
    if seed is not None and seed < 0:
        raise InputError(f"the seed must be 0 or more; got {seed}")
    if repetition_penalty is not None and not 0 < repetition_penalty < math.inf:
        raise InputError(f"the repetition penalty must be above 0; got {repetition_penalty}")
    stops = (stop,) if isinstance(stop, str) else tuple(stop or ())
    if "" in stops:
        raise InputError("a stop string is empty")
    chose_sampling = (temperature, top_k, top_p) != (None, None, None)
    if temperature is None:
        temperature = 1.0 if chose_sampling else 0.0
    if seed is None:
        seed = secrets.randbits(32)  # reported, so that a run can be repeated
    options = Options(
        max_new_tokens=max_new_tokens,
        sampling=Sampling(temperature, top_k, top_p),
        seed=seed if temperature else None,
        repetition_penalty=repetition_penalty,
        logprobs=bool(logprobs),
    )
    return Request(options, chose_sampling, stops, tools, template_args, bool(lookup), on_text)


@dataclass(frozen=True)
class SpeechRequest:
    language: str | None
    task: str | None
    timestamps: bool
    subtitles: str | None


def make_speech_request(
    audio: object, language: str | None, task: str | None, timestamps: bool, subtitles: str | None
) -> SpeechRequest:
    given = {"language": language, "task": task, "timestamps": timestamps, "subtitles": subtitles}
    for name, value in given.items():
        if value and audio is None:
            raise InputError(f"--{name} goes with --audio")
    if subtitles is not None:
        check_choice("the subtitles' format", subtitles, FORMATS)
    return SpeechRequest(language, task, bool(timestamps or subtitles), subtitles)

"""Whisper's conventions: the tokens that set its task, and the timestamps that pace long audio."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from onnxq.errors import InputError, suggestion
from onnxq.model.generation_config import as_list

SECONDS_A_TIMESTAMP = 0.02
_SILENCE_FROM = 0.6  # the chance of no speech; OpenAI's own threshold


def languages(settings: Mapping[str, Any]) -> dict[str, int]:
    """Each language's token by its code; none for a model that knows one language."""
    tokens = settings.get("lang_to_id") if settings.get("is_multilingual", True) else None
    return {name.strip("<|>"): token for name, token in (tokens or {}).items()}


def check_language(settings: Mapping[str, Any], language: str | None) -> None:
    known = languages(settings)
    if language is not None and language not in known:
        if not known:
            raise InputError("--language is for a speech model that knows several")
        hint = suggestion(language.lower()[:2], known)
        raise InputError(f"--language takes a code such as en or de; got '{language}'.{hint}")


def spoken_language(settings: Mapping[str, Any], scores: np.ndarray) -> str | None:
    """The one that the model is set to, or else the likeliest by the first token's `scores`."""
    known = languages(settings)
    forced = dict(settings.get("forced_decoder_ids") or ()).get(1)
    named = str(settings.get("language")).strip("<|>")
    fixed = [code for code, token in known.items() if code == named or token == forced]
    return max(fixed or known, key=lambda code: scores[known[code]], default=None)


def is_silence(settings: Mapping[str, Any], scores: np.ndarray) -> bool:
    """By the first token's `scores`. The token for no speech precedes that for no timestamps."""
    scores = scores.astype(np.float32)
    no_speech = scores[settings["no_timestamps_token_id"] - 1] - np.logaddexp.reduce(scores)
    return bool(np.exp(no_speech) > _SILENCE_FROM)


def task_tokens(settings: Mapping[str, Any], language: str | None, *, timed: bool) -> list[int]:
    """What follows the first token. Nothing, for a model that is not Whisper."""
    tokens = []
    if language is not None:
        task = (settings.get("task_to_id") or {}).get(settings.get("task") or "transcribe")
        tokens = [languages(settings)[language], *as_list(task)]
    return tokens if timed else tokens + as_list(settings.get("no_timestamps_token_id"))


class Timestamps:
    """Each phrase lies between two timestamps, which are the vocabulary's last tokens."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.zero: int = settings["no_timestamps_token_id"] + 1
        self._end = min(as_list(settings.get("eos_token_id")))  # words come before it
        self._latest_start = settings.get("max_initial_timestamp_index")

    def apply(self, scores: np.ndarray, new: list[int]) -> None:
        """Rule out what cannot follow `new`: timestamps come in pairs, and never go back."""
        zero, stamps = self.zero, [token for token in new if token >= self.zero]
        scores[zero - 1] = -np.inf
        if not new:
            scores[:zero] = -np.inf
            if self._latest_start is not None:
                scores[zero + self._latest_start + 1 :] = -np.inf
        elif new[-1] < zero:
            scores[zero : stamps[-1] + 1] = -np.inf
        elif len(new) == 1 or new[-2] >= zero:  # a phrase has begun
            scores[zero:] = -np.inf
        else:  # one has ended
            scores[: self._end] = scores[zero : stamps[-1]] = -np.inf
        if np.logaddexp.reduce(scores[zero:]) > scores[:zero].max():
            scores[:zero] = -np.inf

    def whole_phrases(self, new: list[int]) -> tuple[list[int], float | None]:
        """The tokens to keep of a window, and the second at which to go on; None means its end.

        A phrase that the window cuts short is dropped, for the next window to read whole.
        """
        timed = [token >= self.zero for token in new if token != self._end]
        seams = [at for at in range(1, len(timed)) if timed[at - 1] and timed[at]]
        if not seams or timed[-2:] == [False, True]:
            return new, None
        return new[: seams[-1]], (new[seams[-1] - 1] - self.zero) * SECONDS_A_TIMESTAMP

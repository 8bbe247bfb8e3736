"""Whisper's conventions: the tokens that set its task, and the timestamps around its phrases."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from onnxq.errors import InputError, check_choice, suggestion
from onnxq.model.generation_config import GenerationConfig, as_list
from onnxq.model.whisper_languages import CODES

TASKS = ("transcribe", "translate")
_SECONDS_A_TIMESTAMP = 0.02

# The tokens that a decoder is given. None stands for the language that the model hears.
Opening = list[int | None]


class Whisper:
    """What the generation config says. Of any other model it says only how a text starts."""

    def __init__(self, config: GenerationConfig) -> None:
        self._settings, self.start = config.settings, config.start_tokens()
        self._forced = self._settings.get(
            "forced_decoder_ids", config.model_config.get("forced_decoder_ids")
        )
        tokens = _table(self._settings, "lang_to_id")
        self.languages = {name.strip("<|>"): token for name, token in tokens.items()}
        self._tasks = _table(self._settings, "task_to_id")
        self._untimed: int | None = self._settings.get("no_timestamps_token_id")
        self.timestamps = None if self._untimed is None else Timestamps(self._settings)

    def opening(self, language: str | None = None, task: str | None = None) -> Opening:
        """The start, language and task tokens. The arguments win over the model's own settings."""
        if (language or task) and self._settings.get("is_multilingual") is False:
            raise InputError("the model knows only English, so it takes no --language or --task")
        language = language or next(iter(as_list(self._settings.get("language"))), None)
        task = task or self._settings.get("task")
        if language is None and task is None and self._forced:
            return [*self.start, *self._forced_tokens()]
        opening: Opening = [*self.start]
        if language is not None or self.languages:
            opening.append(None if language is None else self._language_token(language))
        if task is not None or (self.languages and self._tasks):
            opening.append(self._task_token(task or "transcribe"))
        return opening

    def _forced_tokens(self) -> Opening:
        """forced_decoder_ids is a list of [position, token], where a null language is detected."""
        pairs = as_list(self._forced)
        tokens: list[Any] = [pair[-1] if isinstance(pair, list) and pair else "" for pair in pairs]
        is_in_order = pairs == [[at, token] for at, token in enumerate(tokens, 1)]
        if not is_in_order or not all(isinstance(token, int | None) for token in tokens):
            raise InputError(
                "the model's forced_decoder_ids must be [position, token] pairs from position 1 "
                f"on; got {self._forced!r:.60}"
            )
        detected: Opening = [None] if tokens[0] is None and self.languages else []
        return detected + [t for t in tokens if t is not None and t != self._untimed]

    def _language_token(self, language: Any) -> int:
        if not self.languages:
            raise InputError("the model's generation config has no lang_to_id to set a language by")
        name = str(language).lower().strip("<|>")
        if (token := self.languages.get(CODES.get(name, name))) is None:
            known = [*self.languages, *(n for n, code in CODES.items() if code in self.languages)]
            raise InputError(f"the model has no language '{language}'.{suggestion(name, known)}")
        return token

    def _task_token(self, task: Any) -> int:
        check_choice("the task", task, TASKS)
        if task not in self._tasks:
            raise InputError(f"the model's generation config has no task_to_id to {task} by")
        return self._tasks[task]

    def untimed(self, opening: Opening) -> Opening:
        """The opening of a text without timestamps."""
        return opening + as_list(self._untimed)

    def heard_language(self, first_scores: np.ndarray) -> int:
        return max(self.languages.values(), key=lambda token: first_scores[token])

    def language_code(self, opening: Opening) -> str | None:
        return next((code for code, token in self.languages.items() if token in opening), None)

    @property
    def no_speech_token(self) -> int | None:
        """The model gives it a high score after the start token when it hears nobody speak."""
        return None if self._untimed is None else self._untimed - 1


def _table(settings: Mapping[str, Any], key: str) -> dict[str, int]:
    table = settings.get(key, {})
    if not isinstance(table, dict) or not all(isinstance(id, int) for id in table.values()):
        raise InputError(f"the model's {key} must map names to token ids")
    return table


class Phrase(NamedTuple):
    start: float  # in seconds from the window's
    end: float | None  # None if no timestamp closes it
    words: list[int]


class Timestamps:
    """Each phrase lies between two timestamps, which are the vocabulary's last tokens."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.zero: int = settings["no_timestamps_token_id"] + 1
        self._end = min(as_list(settings.get("eos_token_id")), default=0)  # words come before it
        self._latest_start = settings.get("max_initial_timestamp_index")

    def apply(self, scores: np.ndarray, new: list[int]) -> None:
        """Rule out what cannot follow `new`: timestamps come in pairs, and never go back."""
        zero = self.zero
        last_stamp = max([zero, *new])
        scores[zero - 1] = -np.inf
        if not new:
            scores[:zero] = -np.inf
            if self._latest_start is not None:
                scores[zero + self._latest_start + 1 :] = -np.inf
        elif new[-1] < zero:  # inside a phrase
            scores[zero : last_stamp + 1] = -np.inf
        elif len(new) == 1 or new[-2] >= zero:  # a phrase has begun
            scores[zero:] = -np.inf
        else:  # one has ended
            scores[: self._end] = scores[zero:last_stamp] = -np.inf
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
        return new[: seams[-1]], self._seconds(new[seams[-1] - 1])

    def phrases(self, tokens: list[int]) -> list[Phrase]:
        phrases, start, words = [], 0.0, list[int]()
        for token in tokens:
            if token < self.zero:
                words.append(token)
            else:
                phrases.append(Phrase(start, self._seconds(token), words))
                start, words = self._seconds(token), []
        return [phrase for phrase in [*phrases, Phrase(start, None, words)] if phrase.words]

    def _seconds(self, token: int) -> float:
        return (token - self.zero) * _SECONDS_A_TIMESTAMP

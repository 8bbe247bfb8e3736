"""What the files beside a model say about generating from it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from onnxq.errors import InputError, warn
from onnxq.model.config_files import Source, audio_config, find_file, read_config

# transformers' greedy search obeys these too.
_IGNORED = ("no_repeat_ngram_size", "suppress_tokens", "bad_words_ids", "min_new_tokens")


def as_list(tokens: int | Sequence[int] | None) -> list[int]:
    return [tokens] if isinstance(tokens, int) else list(tokens or ())


class GenerationConfig:
    """Reads each file from the first of `places` that has it."""

    def __init__(self, places: list[Source]) -> None:
        self._places = places
        self._generation = self._json("generation_config.json")
        self._config = self._json("config.json")
        genai = self._json("genai_config.json")
        # A model that also reads images keeps its language model's settings apart.
        parts = (self._config.get("text_config"), genai.get("model"), genai.get("search"))
        self._settings = [
            self._generation,
            self._config,
            *(p for p in parts if isinstance(p, dict)),
        ]
        self._tokenizer = self._json("special_tokens_map.json") | self._json(
            "tokenizer_config.json"
        )

    def warn_of_ignored(self) -> None:
        """For a causal model, whose greedy token is picked on its device."""
        for key in _IGNORED:
            if self._generation.get(key):
                warn(f"generation_config.json sets {key}, which is not applied")

    def _json(self, name: str) -> dict[str, Any]:
        return next(filter(None, (read_config(place, name) for place in self._places)), {})

    def _first(self, *keys: str) -> Any:
        values = (settings.get(key) for settings in self._settings for key in keys)
        return next((value for value in values if value is not None), None)

    def special_tokens(self) -> dict[str, str]:
        """Such as {"eos_token": "</s>"}."""
        tokens = {
            key: value.get("content") if isinstance(value, dict) else value
            for key, value in self._tokenizer.items()
            if key.endswith("_token")
        }
        return {key: token for key, token in tokens.items() if isinstance(token, str)}

    def end_tokens(self, tokenizer: Tokenizer) -> set[int]:
        ids = self._first("eos_token_id")
        if ids is None:
            ids = tokenizer.token_to_id(self.special_tokens().get("eos_token", ""))
        return {id for id in (ids if isinstance(ids, list) else [ids]) if isinstance(id, int)}

    def chat_template(self) -> str | None:
        for place in self._places:
            if path := find_file(place, "chat_template.jinja"):
                return _read_text(path)
        template = (self._tokenizer | self._json("chat_template.json")).get("chat_template")
        if isinstance(template, list):  # several, by name
            named = {t.get("name"): t.get("template") for t in template if isinstance(t, dict)}
            template = named.get("default")
        if not isinstance(template, str | None):
            raise InputError("the model's chat_template is not text. --no-chat skips it")
        return template

    def context_length(self) -> int | None:
        length = self._first("max_position_embeddings", "n_positions", "context_length")
        return length if isinstance(length, int) and length > 0 else None

    def positions(self, side: str) -> int | None:
        """The most tokens that the "encoder" or "decoder" takes. T5's have no limit."""
        config = self._config[side] if isinstance(self._config.get(side), dict) else self._config
        own = config.get("max_source_positions" if side == "encoder" else "max_target_positions")
        length = own or config.get("max_position_embeddings")
        return length if isinstance(length, int) and length > 0 else None

    def generation_settings(self) -> dict[str, Any]:
        """Older models keep them in config.json."""
        start = {"decoder_start_token_id": self._first("decoder_start_token_id")}
        return (self._generation or self._config) | start

    def preprocessor(self) -> dict[str, Any]:
        return audio_config(self._places)

    def repetition_penalty(self) -> float:
        penalty = self._first("repetition_penalty") or 1.0
        if not isinstance(penalty, int | float):
            raise InputError(f"the model's repetition_penalty is not a number: {penalty!r}")
        return penalty

    def architecture(self) -> str:
        return str((self._config.get("architectures") or [""])[0])


def _read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text") from error

"""What the files beside a model say about generating from it, read as transformers reads them."""

import json
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer

from onnxq.errors import InputError, warn
from onnxq.model.config_files import Source, find_file, read_config


def _is_count(value: Any) -> bool:
    return isinstance(value, int) and value >= 0


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and value == value  # NaN is not


def _list_of(is_item: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and all(map(is_item, value))


def _pair_of(first: Callable[[Any], bool], second: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda v: isinstance(v, list) and len(v) == 2 and first(v[0]) and second(v[1])


def _is_phrase(value: Any) -> bool:
    return bool(value) and _list_of(_is_count)(value)


_COUNT = ("a whole number", _is_count)
_NUMBER = ("a number", _is_number)
_FACTOR = ("a number above 0", lambda value: _is_number(value) and value > 0)
_TOKENS = ("a token id or a list of them", lambda value: _list_of(_is_count)(as_list(value)))

# The settings that change greedy output and are obeyed, each with the form that it must have.
OBEYED: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "max_new_tokens": _COUNT,
    "max_length": _COUNT,
    "min_new_tokens": _COUNT,
    "min_length": _COUNT,
    "no_repeat_ngram_size": _COUNT,
    "encoder_no_repeat_ngram_size": _COUNT,
    "repetition_penalty": _FACTOR,
    "encoder_repetition_penalty": _FACTOR,
    "forced_bos_token_id": _TOKENS,
    "forced_eos_token_id": _TOKENS,
    "suppress_tokens": _TOKENS,
    "begin_suppress_tokens": _TOKENS,
    "bad_words_ids": ("a list of lists of token ids", _list_of(_is_phrase)),
    "sequence_bias": ("a list of [token ids, bias]", _list_of(_pair_of(_is_phrase, _is_number))),
    "exponential_decay_length_penalty": ("[start, factor]", _pair_of(_is_count, _is_number)),
    "remove_invalid_values": ("true or false", lambda value: isinstance(value, bool)),
    "stop_strings": (
        "a text or a list of them",
        lambda value: all(isinstance(text, str) and text for text in as_list(value)),
    ),
}
_WHISPER_FORMS = {
    "no_speech_threshold": _NUMBER,
    "logprob_threshold": _NUMBER,
    "no_timestamps_token_id": _COUNT,
    "max_initial_timestamp_index": _COUNT,
}
# Settings that change greedy output and are refused, each with the value at which it does nothing.
REFUSED = {
    "constraints": None,
    "dola_layers": None,
    "force_words_ids": None,
    "guidance_scale": 1,
    "max_time": None,
    "penalty_alpha": 0,
    "token_healing": False,
    "watermarking_config": None,
}
# Where a config.json of several models keeps the one that writes.
OUR_LOG_ID = "onnxq-"  # starts that of a genai_config.json which a rewrite wrote
_TEXT_PARTS = ("decoder", "generator", "text_config", "llm_config", "language_config")
_TOKENIZER_CONFIGS = ("special_tokens_map.json", "tokenizer_config.json")  # the last one wins
_OLD_DEFAULT_MAX_LENGTH = 20  # older config.json files list it though nobody chose it


def as_list(value: Any) -> list[Any]:
    """Many settings take one value or a list."""
    if isinstance(value, list):
        return value
    return [] if value is None else [value]


def _without_nulls(settings: Any) -> dict[str, Any]:
    items = settings.items() if isinstance(settings, dict) else ()
    return {key: value for key, value in items if value is not None}


def _first_length(*lengths: Any) -> int | None:
    return next((length for length in lengths if _is_count(length) and length), None)


class GenerationConfig:
    """Reads each file from the first of `places` that has it."""

    def __init__(self, places: Sequence[Source]) -> None:
        self.places = places
        self._generation = self._json("generation_config.json")
        self.model_config = self._json("config.json") or {}
        parts = (_without_nulls(self.model_config.get(name)) for name in _TEXT_PARTS)
        self._text_config = next(filter(None, parts), {})
        genai = self._json("genai_config.json") or {}
        if self.model_config and f'"log_id": "{OUR_LOG_ID}' in json.dumps(genai):
            genai = {}  # it only repeats the other files, which may have changed since
        self._genai = _without_nulls(genai.get("model")) | _without_nulls(genai.get("search"))

    def _json(self, name: str) -> dict[str, Any] | None:
        place = next((place for place in self.places if find_file(place, name)), None)
        return None if place is None else _without_nulls(read_config(place, name))

    def _named(self, key: str) -> list[Any]:
        """The value of `key` in each file that has one."""
        files = (self._generation or {}, self.model_config, self._text_config, self._genai)
        return [settings[key] for settings in files if key in settings]

    @cached_property
    def settings(self) -> dict[str, Any]:
        """generation_config.json, or else config.json, where older models keep the same keys."""
        own = self._generation
        if own is None:
            own = self._text_config | self.model_config
            if own.get("max_length") == _OLD_DEFAULT_MAX_LENGTH:
                del own["max_length"]
            if own.get("force_bos_token_to_be_generated") and "bos_token_id" in own:
                own["forced_bos_token_id"] = own["bos_token_id"]
        # genai's max_length is the size of its cache, and no limit that the model asks for.
        settings = {key: value for key, value in self._genai.items() if key != "max_length"} | own
        for key, (form, fits) in (OBEYED | _WHISPER_FORMS).items():
            if key in settings and not fits(settings[key]):
                raise InputError(f"the model's {key} must be {form}; got {settings[key]!r:.60}")
        return settings

    def check_supported(self) -> None:
        """Refuse settings under which transformers would write another text than we do."""
        file = "config.json" if self._generation is None else "generation_config.json"
        for key, neutral in REFUSED.items():
            if self.settings.get(key, neutral) != neutral:
                raise InputError(
                    f"{file} sets {key}, which onnxq cannot apply. Remove it to generate without"
                )
        if self.settings.get("num_beams", 1) != 1:
            warn(f"{file} prefers beam search (num_beams); onnxq decodes with one beam")

    def tokenizer_config(self) -> dict[str, Any]:
        files = (self._json(name) for name in _TOKENIZER_CONFIGS)
        return {key: value for file in files for key, value in (file or {}).items()}

    def special_tokens(self) -> dict[str, str]:
        """Such as {"eos_token": "</s>"}."""
        config = self.tokenizer_config()
        config = _without_nulls(config.get("extra_special_tokens")) | config
        tokens = {key: _token_text(v) for key, v in config.items() if key.endswith("_token")}
        return {key: token for key, token in tokens.items() if token is not None}

    def end_tokens(self, tokenizer: Tokenizer) -> set[int]:
        """Every end token that any file names: one may end a document, and another a turn."""
        ids = []
        for place in self.places:
            named = GenerationConfig([place])._named("eos_token_id")
            ids += [token for value in named for token in as_list(value)]
            for name in _TOKENIZER_CONFIGS:
                if text := _token_text(read_config(place, name).get("eos_token")):
                    ids.append(tokenizer.token_to_id(text))
        return set(filter(_is_count, ids))

    def stop_strings(self) -> list[str]:
        return as_list(self.settings.get("stop_strings"))

    def start_tokens(self) -> list[int]:
        """What an encoder-decoder's decoder reads first."""
        named = self._named("decoder_start_token_id") + self._named("bos_token_id")
        if not named or not _is_phrase(as_list(named[0])):
            raise InputError(
                "the model's config has no decoder_start_token_id, which begins each text"
            )
        return as_list(named[0])

    def context_length(self) -> int | None:
        """The most tokens that a causal model takes."""
        keys = ("max_position_embeddings", "n_positions", "context_length")
        return _first_length(*(length for key in keys for length in self._named(key)))

    def positions(self, side: str) -> int | None:
        """The most tokens that the "encoder" or "decoder" takes. T5's have no limit."""
        config = _without_nulls(self.model_config.get(side)) or self.model_config
        own = config.get("max_source_positions" if side == "encoder" else "max_target_positions")
        return _first_length(own, config.get("max_position_embeddings"))

    def architecture(self) -> str:
        return str((self.model_config.get("architectures") or [""])[0])


def _token_text(value: Any) -> str | None:
    """A tokenizer's config gives a token as its text, or as a record that holds it."""
    text = value.get("content") if isinstance(value, dict) else value
    return text if isinstance(text, str) else None

"""A model's tokenizer."""

import codecs
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tokenizers import AddedToken, Tokenizer

from onnxq.errors import InputError
from onnxq.model.config_files import Source, find_file, read_config

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def find_tokenizer(source: Source) -> Tokenizer | None:
    """Like `load_tokenizer`, but None where `source` has no tokenizer."""
    path: Path | None = Path(source)
    if not (os.path.isfile(source) and os.fspath(source).endswith(".json")):
        path = find_file(source, "tokenizer.json")
    if path is None:
        return None
    try:
        tokenizer = Tokenizer.from_buffer(path.read_bytes().removeprefix(codecs.BOM_UTF8))
    except Exception as error:  # tokenizers raises nothing more specific
        raise InputError(f"{path} is not a tokenizer: {error}") from error
    # Some files ask to cut or pad every text; callers choose their own windows.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    if path.name == "tokenizer.json":
        _add_configured_tokens(tokenizer, source)
    return tokenizer


def _add_configured_tokens(tokenizer: Tokenizer, source: Source) -> None:
    """Add the tokens that tokenizer_config.json lists, with its flags, as transformers does."""
    listed = read_config(source, "tokenizer_config.json").get("added_tokens_decoder") or {}
    try:
        tokens = [
            AddedToken(
                entry["content"], **{key: entry[key] for key in _TOKEN_FLAGS if key in entry}
            )
            for _, entry in sorted(listed.items(), key=lambda item: int(item[0]))
        ]
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"the added_tokens_decoder in the tokenizer_config.json of {source} is malformed"
        ) from error
    known = set(map(repr, tokenizer.get_added_tokens_decoder().values()))
    tokenizer.add_tokens([token for token in tokens if repr(token) not in known])


def load_tokenizer(source: Source) -> Tokenizer:
    """The tokenizer in a `.json` file, a folder or a hub repository, or beside a model file."""
    tokenizer = find_tokenizer(source)
    if tokenizer is None:
        place = "beside" if os.path.isfile(source) else "in"
        raise InputError(
            f"there is no tokenizer.json {place} {source}. "
            "Name a file, folder or hub id that has one with --tokenizer"
        )
    return tokenizer


@contextmanager
def tokenizer_errors() -> Iterator[None]:
    """Turn a failure to encode, such as a word outside a closed vocabulary, into an InputError."""
    try:
        yield
    except Exception as error:  # tokenizers raises nothing more specific
        raise InputError(f"the tokenizer cannot encode the text: {error}") from error

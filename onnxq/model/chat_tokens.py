"""Keep the text of messages from becoming control tokens, which only the template may write.

A control token in a message is swapped for a placeholder before the template runs. Afterwards the
template's own control tokens are encoded as such, and what the placeholders stood for as text.
"""

import re
import secrets
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from tokenizers import AddedToken, Tokenizer

from onnxq.model.tokenizer import tokenizer_errors

_MARKUP = re.compile(r"<.+>|\[.+\]")
# Digits come through a template's filters and a tokenizer's normalizer unchanged.
_MARK = str(10**24 + secrets.randbelow(10**24))
_PLACEHOLDER = re.compile(rf"{_MARK}(\d{{9}})")


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(texts, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


class ControlTokens:
    """A tokenizer's special tokens, and its other added tokens that mark up `template`.

    The latter are such as DeepSeek's turn markers, and Qwen's <think> and <tool_call>.
    """

    def __init__(self, tokenizer: Tokenizer, template: str) -> None:
        self._tokenizer = tokenizer
        self._tokens = {
            id: token
            for id, token in tokenizer.get_added_tokens_decoder().items()
            if token.special or (_MARKUP.fullmatch(token.content) and token.content in template)
        }
        self._ids = {token.content: id for id, token in self._tokens.items()}
        self._any = _any_of(self._ids)
        self._special = _any_of(t.content for t in self._tokens.values() if t.special)
        self._beginnings = {text[:end] for text in self._ids for end in range(1, len(text))}
        self._longest = max(map(len, self._ids), default=0)

    def hide(self, value: Any, hidden: list[str], *, keep_markup: bool = False) -> Any:
        """A copy of JSON data with placeholders, whose texts are appended to `hidden`.

        `keep_markup` is for the model's own turns, in which it wrote such tokens itself.
        """

        def placeholder(text: str) -> str:
            hidden.append(text)
            return f"{_MARK}{len(hidden) - 1:09}"

        def copy(item: Any) -> Any:
            if isinstance(item, str):
                pattern = self._special if keep_markup else self._any
                return pattern.sub(lambda match: placeholder(match[0]), item)
            if isinstance(item, list):
                return list(map(copy, item))
            if not isinstance(item, dict):
                return item
            record = {copy(key): copy(entry) for key, entry in item.items()}
            for key in ("text", "content"):  # the next part or message could complete a token
                if isinstance(record.get(key), str):
                    whole, begun, space = self._split_at_beginning(record[key])
                    record[key] = whole + (placeholder(begun) if begun else "") + space
            return record

        return copy(value)

    def _split_at_beginning(self, text: str) -> tuple[str, str, str]:
        """The text, the beginning of a control token at its end, and the space after that."""
        end = len(text.rstrip())
        starts = range(max(end - self._longest, 0), end)
        start = next((at for at in starts if text[at:end] in self._beginnings), end)
        return text[:start], text[start:end], text[end:]

    def encode(self, rendered: str, hidden: list[str]) -> list[int]:
        if not hidden:
            with tokenizer_errors():
                ids = self._tokenizer.encode(rendered, add_special_tokens=False).ids
            # There are more if the normalizer made one, say out of capitals or wide letters.
            if sum(id in self._tokens for id in ids) <= len(self._any.findall(rendered)):
                return ids
        text = self._any.sub(lambda match: _alias(self._ids[match[0]]), rendered)
        text = _PLACEHOLDER.sub(lambda match: hidden[int(match[1])], text)
        tokenizer, originals = self._aliased
        normalize = tokenizer.normalizer.normalize_str if tokenizer.normalizer else str
        ids = []
        with tokenizer_errors():
            encoding = tokenizer.encode(text, add_special_tokens=False)
            for id, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
                letters = self._tokens[id].content if id in self._tokens else None
                # A vocabulary may have it as an ordinary word too. Then it is spelled out.
                if letters and letters in normalize(text[start:end]):
                    ids += [t.id for letter in letters for t in tokenizer.model.tokenize(letter)]
                else:
                    ids.append(originals.get(id, id))
        return ids

    @cached_property
    def _aliased(self) -> tuple[Tokenizer, dict[int, int]]:
        """A tokenizer that knows control tokens only by their aliases, and each alias's real id."""
        tokenizer = Tokenizer.from_str(self._tokenizer.to_str())
        tokenizer.add_special_tokens(list(self._ids))
        tokenizer.encode_special_tokens = True  # which means: as text
        tokenizer.add_tokens(
            [
                AddedToken(_alias(id), lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
                for id, token in self._tokens.items()
            ]
        )
        added = {token.content: id for id, token in tokenizer.get_added_tokens_decoder().items()}
        return tokenizer, {added[_alias(id)]: id for id in self._tokens}


def _alias(id: int) -> str:
    return f"<{id} {_MARK}>"

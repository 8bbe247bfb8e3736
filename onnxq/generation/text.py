"""Tokens turned into text as they come, up to a stop string."""

from collections.abc import Callable, Sequence

from tokenizers import Tokenizer

_UNFINISHED = "\ufffd"  # what the first bytes of a character decode to
_SURROGATES = 0xD800  # decoded text never holds these, so they can stand for special tokens


class TextStream:
    """Gives `emit` only whole characters, and nothing that may turn out to begin a stop string.

    A token's text depends on what precedes it: SentencePiece drops the space before a first word.
    `before` are the tokens that the text continues.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        before: Sequence[int],
        stops: Sequence[str],
        emit: Callable[[str], object] | None,
    ) -> None:
        self._tokenizer, self._emit = tokenizer, emit
        added = tokenizer.get_added_tokens_decoder()
        self._special = {id: token.content for id, token in added.items() if token.special}
        # Special tokens are left out of the text, but a stop string may name some. Each of those is
        # searched as one character of its own, which is removed on the way out.
        named = [id for id, text in self._special.items() if any(text in s for s in stops)]
        self._signs = {id: chr(_SURROGATES + number) for number, id in enumerate(named)}
        self._without_signs = dict.fromkeys(map(ord, self._signs.values()))
        self._stops = {*stops, *map(self._with_signs, stops)}
        self._context, self._pending = list(before), list[int]()
        self._context_text = tokenizer.decode(self._context)
        self._held = ""
        self._pieces: list[str] = []
        self.stopped = False

    def _with_signs(self, text: str) -> str:
        for id, sign in self._signs.items():
            text = text.replace(self._special[id], sign)
        return text

    def add(self, token: int) -> None:
        if token in self._signs:
            self._take(self._pending_text() + self._signs[token])
        elif token not in self._special:
            self._pending.append(token)
            piece = self._pending_text()
            if piece and not piece.endswith(_UNFINISHED):
                self._take(piece)

    def finish(self) -> str:
        """The whole text. An unfinished character at its end reads as U+FFFD."""
        if not self.stopped:
            self._take(self._pending_text())
        self._release(len(self._held))
        return "".join(self._pieces)

    def _pending_text(self) -> str:
        text = self._tokenizer.decode(self._context + self._pending)
        if text.startswith(self._context_text):
            return text[len(self._context_text) :]
        # A stray byte changed how the bytes before it read, but they are out already.
        return self._tokenizer.decode(self._pending)

    def _take(self, piece: str) -> None:
        """Accept `piece` as the pending tokens' text. They are context enough for the next."""
        if self._pending:
            self._context, self._pending = self._pending, []
            self._context_text = self._tokenizer.decode(self._context)
        held = self._held = self._held + piece
        if found := [held.index(stop) for stop in self._stops if stop in held]:
            self._held, self.stopped = held[: min(found)], True
            return
        may_stop = (
            at for at in range(len(held)) for stop in self._stops if stop.startswith(held[at:])
        )
        self._release(next(may_stop, len(held)) if self._stops else len(held))

    def _release(self, count: int) -> None:
        piece, self._held = self._held[:count].translate(self._without_signs), self._held[count:]
        if piece:
            self._pieces.append(piece)
            if self._emit:
                self._emit(piece)

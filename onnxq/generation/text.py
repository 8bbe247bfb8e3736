"""Tokens turned into text as they come, up to a stop string."""

from collections.abc import Callable, Sequence

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

_CONTEXT_TOKENS = 8  # enough to hold a whole character, even as single bytes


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
        self._tokenizer, self._stops, self._emit = tokenizer, stops, emit
        self._stream = self._stream_after(before)
        self._undecoded: list[int] = []
        self._held = ""
        self._pieces: list[str] = []
        self.stopped = False

    def add(self, token: int) -> None:
        self._undecoded.append(token)
        try:
            piece = self._stream.step(self._tokenizer, token)
        except Exception:  # a stray byte changed how the bytes before it read; they are out already
            piece = self._tokenizer.decode(self._undecoded)
            self._stream = self._stream_after([token])
        if piece:
            self._undecoded.clear()
            self._take(piece)

    def finish(self) -> str:
        """The whole text. An unfinished character at its end reads as U+FFFD."""
        if not self.stopped:
            self._take(self._tokenizer.decode(self._undecoded))
        self._release(len(self._held))
        return "".join(self._pieces)

    def _stream_after(self, before: Sequence[int]) -> DecodeStream:
        context = list(before[-_CONTEXT_TOKENS:])
        # DecodeStream would take these for an unfinished character, and give their text again.
        if self._tokenizer.decode(context).endswith("\ufffd"):
            context = []
        return DecodeStream(context, skip_special_tokens=True)

    def _take(self, piece: str) -> None:
        held = self._held = self._held + piece
        if found := [held.index(stop) for stop in self._stops if stop in held]:
            self._held, self.stopped = held[: min(found)], True
            return
        may_stop = (
            at for at in range(len(held)) for stop in self._stops if stop.startswith(held[at:])
        )
        self._release(next(may_stop, len(held)) if self._stops else len(held))

    def _release(self, count: int) -> None:
        piece, self._held = self._held[:count], self._held[count:]
        if piece:
            self._pieces.append(piece)
            if self._emit:
                self._emit(piece)

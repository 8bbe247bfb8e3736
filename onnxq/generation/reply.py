"""One reply: its tokens as they come, when it stops, and its figures."""

import time
from collections.abc import Collection, Iterable
from typing import Any

from onnxq.generation.request import Request
from onnxq.generation.text import TextStream


class Reply:
    """Its clock starts when it is made. `limit` is the most tokens that there is room for."""

    def __init__(
        self, request: Request, text: TextStream, ends: Collection[int], limit: int
    ) -> None:
        self._request, self._text, self._ends, self._limit = request, text, ends, limit
        self._started = time.perf_counter()
        self._tokens: list[int] = []
        self._times: list[float] = []

    def take(self, tokens: Iterable[int]) -> None:
        """Read `tokens` until the reply stops."""
        for token in tokens:
            self._times.append(time.perf_counter() - self._started)
            self._tokens.append(token)
            if token in self._ends:
                break
            self._text.add(token)
            if self._text.stopped or len(self._tokens) == self._limit:
                break

    def result(self, prompt_tokens: int, reused: int = 0) -> dict[str, Any]:
        new, times, whole = self._tokens, self._times, self._text.finish()
        return {
            "text": whole,
            "token_ids": new,
            "stop": "stop_string" if self._text.stopped else self._why_ended(),
            "prompt_tokens": prompt_tokens,
            "reused_tokens": reused,
            "new_tokens": len(new),
            "prefill_tokens_per_second": (prompt_tokens - reused) / times[0],
            "tokens_per_second": (len(new) - 1) / (times[-1] - times[0]) if new[1:] else None,
            "seed": self._request.seed,
        }

    def _why_ended(self) -> str:
        return "end_token" if self._tokens[-1] in self._ends else self._request.why_cut(self._limit)

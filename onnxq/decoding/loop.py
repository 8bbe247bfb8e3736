"""One sequence of tokens, fed to a causal model."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from onnxq.decoding.decoder import Decoder
from onnxq.errors import InputError
from onnxq.model.interface import Interface
from onnxq.running import runtime

NOT_FINITE = -1


class Steps(Protocol):
    """A way to run the graph and carry its state."""

    def reserve(self, slots: int, used: int) -> None: ...

    def rewind(self, length: int) -> int:
        """Forget all but `length` tokens, or more if need be. Returns how many are kept."""

    def run(self, ids: Sequence[int], start: int) -> None: ...

    def logits(self) -> np.ndarray:
        """[tokens, vocabulary] from the last run. It may hold the last token alone."""

    def greedy(self) -> int | None:
        """The likeliest token, if the graph picks it."""


class CopyingSteps:
    """For any graph: each step's presents are the next one's pasts."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder

    def reserve(self, slots: int, used: int) -> None:
        """Each step makes its own room."""

    def rewind(self, length: int) -> int:
        if length < self._decoder.length:
            self._decoder.reset()
        return self._decoder.length

    def run(self, ids: Sequence[int], start: int) -> None:
        self._logits = self._decoder.step([ids] * (self._decoder.inputs.fixed_batch or 1))[0]

    def logits(self) -> np.ndarray:
        return self._logits

    def greedy(self) -> None:
        return None


class Loop:
    """`begin` a text, `append` to it, and ask for the `logits` or `greedy` token that follow it."""

    def __init__(self, steps: Steps, interface: Interface, chunk: int, longest: int | None) -> None:
        self.steps = steps
        self.inputs = interface.text_inputs()
        logits = interface.outputs[interface.logits_name() or ""]
        sizes = filter(None, (interface.vocabulary, logits.size(-1)))
        self.vocabulary = min(sizes, default=None)
        self.tokens: list[int] = []
        self.narrowed = False  # whether the cache is narrower than the model's, unasked
        self.longest = longest if self.inputs.state else self.inputs.fixed_length
        # Without state every run reads the whole text, so there is nothing to gain by chunks.
        self._chunk = (1 if self.inputs.fixed_length else chunk) if self.inputs.state else None

    @property
    def cache_type(self) -> str | None:
        return next((s.past.dtype.name for s in self.inputs.state if s.kind == "cache"), None)

    def begin(self, ids: Sequence[int], room: int = 0) -> int:
        """Make `ids` the text, with `room` for more. Returns how many the cache held already."""
        pairs = zip(self.tokens, ids[:-1], strict=False)  # the last is run again, for its logits
        shared = next(
            (at for at, (old, new) in enumerate(pairs) if old != new),
            min(len(self.tokens), len(ids) - 1),
        )
        self.rewind(shared)
        kept = len(self.tokens)
        with runtime.ort_errors("there is no room for the cache"):
            self.steps.reserve(len(ids) + room, kept)
        self.append(ids[kept:])
        return kept if self.inputs.state else 0

    def rewind(self, length: int = 0) -> None:
        """Keep at most the first `length` tokens."""
        del self.tokens[self.steps.rewind(min(length, len(self.tokens))) :]

    def append(self, ids: Sequence[int]) -> None:
        length = len(self.tokens) + len(ids)
        if self.longest and length > self.longest:
            raise InputError(f"the model takes {self.longest} tokens; got {length}")
        chunk = self._chunk or len(ids)
        with runtime.ort_errors("the model failed on this text"):
            for start in range(0, len(ids), chunk):
                part = ids[start : start + chunk]
                self.steps.run(part, len(self.tokens))
                self.tokens += part

    def logits(self) -> np.ndarray:
        """The next token's scores, valid until the next run."""
        return self.steps.logits()[-1]

    def greedy(self) -> int:
        """The likeliest next token, or NOT_FINITE if the largest logit is not."""
        if (picked := self.steps.greedy()) is not None:
            return picked
        scores = self.logits().astype(np.float32, copy=False)
        best = int(scores.argmax())  # a NaN counts as the largest
        return best if np.isfinite(scores[best]) else NOT_FINITE

    def score(self, ids: Sequence[int], step: int = 1) -> np.ndarray:
        """The logits after each of `ids`, as a new text fed `step` tokens at a time.

        A step above 1 needs a loop that was opened with `every_token`.
        """
        self.rewind()
        self.steps.reserve(len(ids), 0)
        step, rows = min(step, self._chunk or step), []
        for start in range(0, len(ids), step):
            self.append([int(token) for token in ids[start : start + step]])
            rows.append(self.steps.logits().astype(np.float32))
        scores = np.concatenate(rows)
        if len(scores) != len(ids):
            raise InputError("the model scores only the last token of a step")
        return scores

"""A batch of texts, fed to a decoder. Each has a row, and a lone text is a batch of one."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from onnxq.decoding.encoder import Encoder
from onnxq.decoding.steps import NOT_FINITE, GraphSteps, HostScores, Row, Steps
from onnxq.errors import InputError, warn
from onnxq.model.interface import Interface, Sample
from onnxq.model.ports import Port
from onnxq.running import runtime

__all__ = ["NOT_FINITE", "Loop"]


class Loop:
    """`begin` a text, `append` to it, and ask for the `logits` or `greedy` token that follow it.

    `interfaces` describes the bundle's graphs by role, as its files declare them.
    """

    def __init__(
        self,
        steps: Steps,
        interfaces: Mapping[str, Interface] | None = None,
        encoder: Encoder | None = None,
    ) -> None:
        self.steps, self.interfaces, self._encoder = steps, dict(interfaces or {}), encoder
        self.inputs, self.has_state = steps.inputs, steps.has_state
        self.vocabulary, self.longest = steps.vocabulary, steps.longest
        # If the cache is narrower than the model's, unasked: opens steps with the model's own.
        self.wider_steps: Callable[[], Steps] | None = None
        self.checks_guesses = steps.checks_guesses
        self._proved_passes: set[int] = set()  # by their count of tokens
        self._rows = [Row()]

    @property
    def cache_type(self) -> str | None:
        state = self.steps.inputs.state
        return next((each.past.dtype.name for each in state if each.kind == "cache"), None)

    @property
    def source_port(self) -> Port | None:
        """What the encoder reads: input_ids, input_features, pixel_values or the like."""
        return self._encoder.source_port if self._encoder else None

    @property
    def tokens(self) -> list[int]:
        """The text of the first row."""
        return self._rows[0].tokens

    def encode(self, source: ArrayLike, mask: ArrayLike | None = None) -> Sample:
        """Run the encoder on a batch of one, for `begin`'s `source`. `mask` is 0 at padding."""
        assert self._encoder
        return self._encoder.run(source, mask)

    def begin(
        self, ids: Sequence[int], room: int = 0, *, source: Sample | None = None, row: int = 0
    ) -> int:
        """Make `ids` the text of a row, with `room` for more, and forget the rows after it.

        Returns how many of the tokens the cache held already, in this row or an earlier one.
        """
        ids, rows = list(ids), self._rows
        rows[:] = [*rows, Row()][: row + 1]
        self._check_length(len(ids))
        for number, other in enumerate(rows[:row]):
            if self._has_read(other, ids, source):
                self.reserve(len(ids) + room)
                self.move(number, row)
                return len(ids) - 1 if self.has_state else 0
        shared = [self._reusable(each, ids, source) for each in rows]
        best = max(shared) if self.steps.can_rewind else shared[row]
        self.rewind(shared[row], source=source, row=row)
        self.reserve(len(ids) + room)
        if best > shared[row]:
            self._copy(shared.index(best), row, best)
        kept = len(rows[row].tokens)
        self.append(ids[kept:], row=row)
        return kept if self.has_state else 0

    def rewind(self, length: int = 0, *, source: Sample | None = None, row: int = 0) -> None:
        """Keep at most the first `length` tokens. A row that keeps none gets `source`."""
        held = self._rows[row]
        if 0 < length < len(held.tokens) and self.steps.can_rewind:
            held.tokens, held.scores = held.tokens[:length], None
        elif length < len(held.tokens) or not length:
            self._rows[row] = Row(source=source)

    def append(self, ids: Sequence[int], *, scored: int = 1, row: int = 0) -> None:
        """Feed a row more tokens. The last `scored` of them, all in one chunk, get logits."""
        held = len(self._rows[row].tokens)
        self._check_length(held + len(ids))
        if self._must_reread(self._rows[row], len(ids)):
            ids, held = [*self._rows[row].tokens, *ids], 0
            self.rewind(row=row)
        # An encoder-decoder's first graph takes any number of tokens.
        chunk = len(ids) if self._encoder and not held else self.steps.chunk or len(ids)
        for part in self._chunks(list(ids), held, chunk):
            self._run(row, [part], min(scored, len(part)))

    def append_guesses(self, ids: list[int]) -> bool:
        """Score each of `ids` in one pass of the first row, if it gives the bits that steps would.

        Otherwise this returns False, and leaves the text as it was. Not every kernel does give
        them, so the first pass of each size is held against a step.
        """
        held, lengths = len(self.tokens), self.steps.lengths
        end = held + len(ids)
        if self.longest and end > self.longest:
            return False
        if lengths:
            runs = [(held, end), *((at, at + 1) for at in range(held, end))]
            if len({self._rows[0].behaviour, *(lengths.behaviour(*run) for run in runs)}) > 1:
                return False
        try:
            if len(ids) not in self._proved_passes:
                self._run(0, [ids[:1]], 1)
                alone = self.logits().copy()
                self.rewind(held)
            self._run(0, [ids], len(ids))
            if len(ids) in self._proved_passes or np.array_equal(self.logits(at=0), alone):
                self._proved_passes.add(len(ids))
                return True
        except InputError:
            pass  # if the fault is not the pass's, the step that follows meets it too
        self.checks_guesses = False
        self.rewind(held)
        return False

    def step(self, tokens: Sequence[int]) -> None:
        """Feed a token to each of the first rows, in as few runs as the graph allows."""
        if len(tokens) == 1:
            self.append(tokens)
            return
        for _, group in itertools.groupby(range(len(tokens)), self._batch_key):
            for rows in _pieces(list(group), self.steps.widest):
                if len(rows) == 1:
                    self.append([tokens[rows[0]]], row=rows[0])
                    continue
                self._check_length(max(len(self._rows[row].tokens) for row in rows) + 1)
                self._run(rows[0], [[tokens[row]] for row in rows], 1)

    def reserve(self, slots: int) -> None:
        """Make room for texts of this length, which saves growing the cache on the way."""
        with runtime.ort_errors("there is no room for the cache"):
            self.steps.reserve(slots, self._rows)

    def length(self, row: int) -> int:
        return len(self._rows[row].tokens)

    def move(self, source: int, target: int) -> None:
        """Put the text of one row in place of another's."""
        self._copy(source, target, self.length(source))

    def logits(self, row: int = 0, at: int = -1) -> np.ndarray:
        """The scores that follow one of the row's scored tokens, valid until the next run."""
        return self.scored_logits(row)[at]

    def scored_logits(self, row: int = 0) -> np.ndarray:
        held = self._rows[row]
        assert held.scores is not None
        return held.scores.logits(held.index)

    def greedy(self, row: int = 0, at: int = -1) -> int:
        """The token that the `logits` favour, or NOT_FINITE if the largest is not."""
        held = self._rows[row]
        assert held.scores is not None
        return held.scores.greedy(held.index, at)

    def score(self, ids: Sequence[int], step: int = 1, source: Sample | None = None) -> np.ndarray:
        """The logits after each of `ids`, as a new text fed `step` tokens at a time."""
        self._check_length(len(ids))
        self._rows[:] = [Row(source=source)]
        self.reserve(len(ids))
        scores = []
        for part in self._chunks([*map(int, ids)], 0, min(step, self.steps.chunk or step)):
            self._run(0, [part], len(part))
            scores.append(self.scored_logits().astype(np.float32))
        if sum(map(len, scores)) != len(ids):
            raise InputError("the model scores only the last token of a step")
        return np.concatenate(scores)

    def feeds(self, ids: Sequence[int]) -> Sample:
        """What the graph would be fed if `ids` came next, in a loop that is not in place."""
        assert isinstance(self.steps, GraphSteps) and not self.steps.cache
        return self.steps.feeds(self._rows[0], list(ids))

    def widen_cache(self) -> None:
        """Read every text again with the model's own type of cache."""
        assert self.wider_steps
        warn("the logits are not finite with a float16 cache, so the model's own type is used")
        rows, self._rows = self._rows, [Row()]
        self.steps, self.wider_steps = self.wider_steps(), None
        for number, row in enumerate(rows):
            self._rows[number:] = [Row()]
            if row.tokens:
                self.begin(row.tokens, source=row.source, row=number)

    def _run(self, first: int, ids: list[list[int]], scored: int) -> None:
        rows = self._rows[first : first + len(ids)]
        if cache := self.steps.cache:
            slots = max([len(row.tokens) for row in rows]) + len(ids[0])
            if slots > cache.slots:
                self.reserve(slots)
        with runtime.ort_errors("the model failed on this text"):
            scores = self.steps.run(first, rows, ids, scored)
        for index, row in enumerate(rows):
            if lengths := self.steps.lengths:
                now = lengths.behaviour(len(row.tokens), len(row.tokens) + len(ids[index]))
                row.behaviour = now if not row.tokens or row.behaviour == now else None
            row.tokens += ids[index]
            row.scores, row.index = scores, index

    def _has_read(self, row: Row, ids: list[int], source: Sample | None) -> bool:
        """Whether a copy of the row, with its scores, saves reading `ids` at all."""
        is_scored = isinstance(row.scores, HostScores)  # a fixed step's may be written over
        return is_scored and not self.steps.lengths and row.tokens == ids and row.source is source

    def _reusable(self, row: Row, ids: list[int], source: Sample | None) -> int:
        """How many tokens of `ids` the row holds as a run over all of them would leave them."""
        shared = _shared_length(row.tokens, ids[:-1])  # the last is run again, for its logits
        if lengths := self.steps.lengths:
            whole = lengths.behaviour(0, len(ids))
            if not row.behaviour == whole == lengths.behaviour(shared, len(ids)):
                return 0
        return shared if row.source is source else 0

    def _must_reread(self, row: Row, new: int) -> bool:
        lengths, held = self.steps.lengths, len(row.tokens)
        if not lengths or not lengths.must_reread(held, held + new):
            return False
        return row.behaviour != lengths.behaviour(0, held + new)  # it may be cut from a longer text

    def _chunks(self, ids: list[int], held: int, chunk: int) -> list[list[int]]:
        if not self.steps.lengths or len(ids) <= chunk:
            return _pieces(ids, chunk)
        ends = self.steps.lengths.cuts(held, held + len(ids), chunk)
        return [ids[start - held : end - held] for start, end in itertools.pairwise([held, *ends])]

    def _copy(self, source: int, target: int, length: int) -> None:
        if self.steps.cache:
            self.steps.cache.copy_row(source, target, length)
        original = self._rows[source]
        self._rows[target] = replace(original, tokens=original.tokens[:length])

    def _batch_key(self, number: int) -> object:
        """Equal for the rows that can share a run."""
        row, lengths = self._rows[number], self.steps.lengths
        held = len(row.tokens)
        if lengths and (self._must_reread(row, 1) or not self.steps.mixes_lengths):
            return number
        if self.steps.mixes_lengths:
            return lengths and lengths.behaviour(held, held + 1)
        return held, [array.shape for array in (row.source or {}).values()]

    def _check_length(self, length: int) -> None:
        if self.longest and length > self.longest:
            raise InputError(f"the model takes {self.longest} tokens; got {length}")


def _shared_length(first: list[int], second: list[int]) -> int:
    differences = (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def _pieces(items: list[int], size: int | None) -> list[list[int]]:
    size = size or len(items)
    return [items[start : start + size] for start in range(0, len(items), size)]

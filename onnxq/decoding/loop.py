"""A batch of texts, fed to a decoder. Each has a row, and a lone text is a batch of one."""

import itertools
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from onnxq.decoding import prefixes
from onnxq.decoding.encoder import Encoder
from onnxq.decoding.steps import NOT_FINITE, GraphSteps, Row, Steps
from onnxq.errors import InputError, warn
from onnxq.model.image_spans import Images
from onnxq.model.interface import Interface, Sample
from onnxq.model.ports import Port
from onnxq.running import runtime

__all__ = ["NOT_FINITE", "Loop"]

_WAITS = object()  # the batch key of a row that takes no token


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
        self._proved_batches: set[int] = set()  # by the bit length of their count of rows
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
        self,
        ids: Sequence[int],
        room: int = 0,
        *,
        source: Sample | None = None,
        images: Images = (),
        row: int = 0,
        exact: bool = False,
    ) -> int:
        """Make `ids` the text of a row, with `room` for more, and forget the rows after it.

        Returns how many of the tokens the cache held already, in this row or an earlier one.
        With `exact`, only those are reused that leave the result a new loop's, bit for bit.
        """
        ids, rows = list(ids), self._rows
        rows[:] = [*rows, Row()][: row + 1]
        self._check_length(len(ids))
        self._check_images(images, len(ids))
        prompt = prefixes.Prompt(ids, source, images)
        for number, other in enumerate(rows[:row]):
            if prefixes.has_read(self.steps, other, prompt):
                self.reserve(len(ids) + room)
                self.move(number, row)
                return len(ids) - 1 if self.has_state else 0
        shared = [prefixes.reusable(self.steps, each, prompt, exact) for each in rows]
        best = max(shared) if self.steps.can_rewind else shared[row]
        self.rewind(shared[row], source=source, row=row)
        self.reserve(len(ids) + room)
        if best > shared[row]:
            self._copy(shared.index(best), row, best)
        kept = self.length(row)
        rows[row].images, rows[row].prompt_ends = images, []
        self.append(ids[kept:], row=row)
        if exact or not kept:
            rows[row].prompt_ends = prefixes.prompt_ends(self.steps, images, 0, len(ids))
        return kept if self.has_state else 0

    def rewind(self, length: int = 0, *, source: Sample | None = None, row: int = 0) -> None:
        """Keep at most the first `length` tokens. A row that keeps none gets `source`."""
        held = self._rows[row]
        if 0 < length < len(held.tokens) and self.steps.can_rewind:
            held.tokens, held.scores = held.tokens[:length], None
            held.images = [image for image in held.images if image.start < length]
            held.prompt_ends = [end for end in held.prompt_ends if end <= length]
        elif length < len(held.tokens) or not length:
            self._rows[row] = Row(source=source)

    def append(self, ids: Sequence[int], *, scored: int = 1, row: int = 0) -> None:
        """Feed a row more tokens. The last `scored` of them, all in one chunk, get logits."""
        held = self.length(row)
        self._check_length(held + len(ids))
        if len(ids) == 1 and not self.steps.lengths:
            self._run(row, [[ids[0]]], 1)
            return
        if not len(ids):
            return
        if self._must_reread(self._rows[row], len(ids)):
            ids, held = [*self._rows[row].tokens, *ids], 0
            self._rows[row] = Row(images=self._rows[row].images)
        total = held + len(ids)
        if self._encoder and not held:  # its first graph takes any number of tokens
            ends = [total]
        else:
            ends = prefixes.prompt_ends(self.steps, self._rows[row].images, held, total)
        for start, end in itertools.pairwise([held, *ends]):
            self._run(row, [list(ids[start - held : end - held])], min(scored, end - start))

    def append_guesses(self, ids: list[int]) -> bool:
        """Score each of `ids` in one pass of the first row, if it gives the bits that steps would.

        Otherwise this returns False, and leaves the text as it was. Not every kernel does give
        them, so the first pass of each size is held against a step.
        """
        held, lengths = len(self.tokens), self.steps.lengths
        end = held + len(ids)
        if self.longest and end > self.longest:
            return False
        # CUDA's attention divides its work by the cache's size, which must grow where steps would.
        if self.steps.cache and end > self.steps.cache.slots:
            return False
        if lengths:
            runs = [(held, end), *((at, at + 1) for at in range(held, end))]
            if len({self._rows[0].behaviour, *(lengths.behaviour(*run) for run in runs)}) > 1:
                return False
        try:
            if len(ids) not in self._proved_passes:
                alone = self._logits_of_a_step(0, ids[0])
            self._run(0, [ids], len(ids))
            if len(ids) in self._proved_passes or np.array_equal(self.logits(at=0), alone):
                self._proved_passes.add(len(ids))
                return True
        except InputError:
            pass  # if the fault is not the pass's, the step that follows meets it too
        self.checks_guesses = False
        self.rewind(held)
        return False

    def step(self, tokens: Sequence[int | None]) -> None:
        """Feed a token to each of the first rows, in as few runs as the graph allows.

        A row with None waits.
        """
        if len(tokens) == 1 and tokens[0] is not None:
            self.append([tokens[0]])
            return

        def batch_key(row: int) -> object:
            return _WAITS if tokens[row] is None else self._batch_key(row)

        for _, group in itertools.groupby(range(len(tokens)), batch_key):
            pairs = [(row, token) for row in group if (token := tokens[row]) is not None]
            width = self.steps.widest or len(tokens)
            for start in range(0, len(pairs), width):
                rows, ids = zip(*pairs[start : start + width], strict=True)
                if len(rows) == 1 or not self._step_together(rows, ids):
                    for row, token in zip(rows, ids, strict=True):
                        self.append([token], row=row)

    def reserve(self, slots: int, rows: int = 0) -> None:
        """Make room for `rows` texts of this length, which saves growing the cache on the way."""
        spare = [Row()] * (rows - len(self._rows))
        with runtime.ort_errors("there is no room for the cache"):
            self.steps.reserve(slots, self._rows + spare)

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

    def score(
        self, ids: Sequence[int], step: int = 1, source: Sample | None = None, images: Images = ()
    ) -> np.ndarray:
        """The logits after each of `ids`, as a new text fed `step` tokens at a time."""
        self._check_length(len(ids))
        self._check_images(images, len(ids))
        self._rows[:] = [Row(source=source, images=images)]
        self.reserve(len(ids))
        scores, tokens = [], [*map(int, ids)]
        chunk = min(step, self.steps.chunk or step)
        ends = prefixes.run_ends(self.steps, images, 0, len(tokens), chunk)
        for start, end in itertools.pairwise([0, *ends]):
            self._run(0, [tokens[start:end]], end - start)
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
                self.begin(row.tokens, source=row.source, images=row.images, row=number)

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

    def _step_together(self, rows: Sequence[int], tokens: Sequence[int]) -> bool:
        """False, with the rows as they were, if one run would not give them a lone step's bits."""
        self._check_length(max(map(self.length, rows)) + 1)
        ids, size = [[token] for token in tokens], len(rows).bit_length()
        if not self.steps.same_bits.proves_batches or size in self._proved_batches:
            self._run(rows[0], ids, 1)
            return True
        alone = self._logits_of_a_step(rows[-1], tokens[-1])
        before = [self._rows[row].copy() for row in rows]
        self._run(rows[0], ids, 1)
        if np.array_equal(self.logits(rows[-1]), alone, equal_nan=True):
            self._proved_batches.add(size)
            return True
        self._rows[rows[0] : rows[-1] + 1] = before
        self.steps.widest = 1
        return False

    def _logits_of_a_step(self, row: int, token: int) -> np.ndarray:
        """The step is taken back."""
        before = self._rows[row].copy()
        self._run(row, [[token]], 1)
        logits = self.logits(row).copy()
        self._rows[row] = before
        return logits

    def _must_reread(self, row: Row, new: int) -> bool:
        lengths, held = self.steps.lengths, len(row.tokens)
        if not lengths or not lengths.must_reread(held, held + new):
            return False
        return row.behaviour != lengths.behaviour(0, held + new)  # it may be cut from a longer text

    def _copy(self, source: int, target: int, length: int) -> None:
        if self.steps.cache:
            self.steps.cache.copy_row(source, target, length)
        self._rows[target] = self._rows[source].copy(length)

    def _batch_key(self, number: int) -> object:
        """Equal for the rows that can share a run."""
        row, lengths = self._rows[number], self.steps.lengths
        held = len(row.tokens)
        if lengths and (self._must_reread(row, 1) or not self.steps.mixes_lengths):
            return number
        if self.steps.mixes_lengths:
            return lengths and lengths.behaviour(held, held + 1)
        return held, [array.shape for array in (row.source or {}).values()]

    def _check_images(self, images: Images, length: int) -> None:
        if not images:
            return
        if not self.inputs.features:
            raise InputError("the model takes no images")
        width, end = self.inputs.features.size(2), 0
        for image in images:
            if not end <= image.start < image.end <= length:
                raise InputError("the images must lie within the prompt, in order")
            if image.features.shape[1:] != (width,):
                raise InputError(
                    f"the decoder takes image features of [tokens, {width}]; "
                    f"got {list(image.features.shape)}"
                )
            end = image.end

    def _check_length(self, length: int) -> None:
        if self.longest and length > self.longest:
            raise InputError(f"the model takes {self.longest} tokens; got {length}")

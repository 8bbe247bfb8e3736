"""The token loop: continue any number of prompts, as many at a time as fit in a batch."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from onnxq.decoding.lookup import Lookup
from onnxq.decoding.loop import NOT_FINITE, Loop
from onnxq.errors import CheckFailed, InputError
from onnxq.model.image_spans import Images
from onnxq.model.interface import ENCODED, Sample

# Picks the next token, given a float32 copy of the logits and the text so far. It is called once
# for each token, in order.
Choose = Callable[[np.ndarray, list[int]], int]

_ROOM = 512  # cache slots set aside for a reply; a longer one makes more
_BATCH_BYTES = 2 << 30  # of KV cache. A prompt that would take a batch past this waits for room.


@dataclass(eq=False)
class Continuation:
    """A prompt to continue by at most `limit` tokens, and what has come of it."""

    prompt: list[int]
    limit: int
    ends: Collection[int] = ()
    choose: Choose | None = None  # None is greedy, for which the logits stay on their device
    source: Sample | None = None  # from `Loop.encode`
    logprobs: bool = False
    images: Images = ()

    tokens: list[int] = field(default_factory=list, init=False)
    log_probabilities: list[float] = field(default_factory=list, init=False)
    reused: int = field(default=0, init=False)  # tokens of the prompt that the cache held
    finished: bool = field(default=False, init=False)
    error: InputError | CheckFailed | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        self.text = list(self.prompt)  # and then the tokens
        self.lookup = Lookup(self.text)

    def stop(self) -> None:
        self.finished = True

    def fail(self, error: InputError | CheckFailed) -> None:
        self.error, self.finished = error, True

    @property
    def room(self) -> int:
        return min(self.limit - 1, _ROOM)  # the last token is never fed back


def decode_one(loop: Loop, continuation: Continuation, lookup: bool = True) -> Iterator[int]:
    """Each new token as it comes."""
    for _ in decode(loop, [continuation], lookup=lookup):
        if continuation.error:
            raise continuation.error
        yield continuation.tokens[-1]


def decode(
    loop: Loop, continuations: Iterable[Continuation], rows: int = 16, lookup: bool = True
) -> Iterator[Continuation]:
    """Yield a continuation after each new token, or once with its `error`, as the others go on.

    The next is taken from `continuations` only when one of the `rows` is free. Each gets what it
    would alone in a new loop, but the first may go on from the loop's text, as a chat's turn does.
    With `lookup`, a text that is alone in the batch has its next tokens guessed and checked.
    """
    waiting = iter(continuations)
    upcoming: Continuation | None = None
    batch: list[Continuation] = []  # by row; the loop holds each text but for its last token
    is_first = True
    while True:
        # Where only texts of one length share a run, a latecomer would run alone.
        is_open = loop.steps.mixes_lengths or not batch
        most = 1 if loop.steps.widest == 1 else rows
        while is_open and len(batch) < most and (upcoming := upcoming or next(waiting, None)):
            if batch and not _fits(loop, [*batch, upcoming]):
                break
            if len(batch) == 1 and loop.steps.cache:
                _make_room(loop, upcoming, most)
            batch.append(upcoming)
            upcoming = None
            yield _start(loop, batch[-1], len(batch) - 1, exact=not is_first)
            is_first = False
            _drop_finished(loop, batch)
        if not batch:
            return
        first = batch[0]
        may_guess = lookup and len(batch) == 1 and loop.checks_guesses
        guesses = first.lookup.guess(first.limit - len(first.tokens) - 1) if may_guess else []
        if guesses and loop.append_guesses([first.text[-1], *guesses]):
            yield from _accept(loop, first, guesses)
        else:
            yield from _step(loop, batch)
        _drop_finished(loop, batch)


def _fits(loop: Loop, batch: list[Continuation]) -> bool:
    slots = max(max(len(each.text), len(each.prompt) + each.room) for each in batch)
    # Cross-attention holds as much for each place of the encoder's as a token takes.
    slots += max(each.source[ENCODED].shape[1] if each.source else 0 for each in batch)
    return len(batch) * slots * loop.steps.token_bytes <= _BATCH_BYTES


def _make_room(loop: Loop, second: Continuation, rows: int) -> None:
    """Where a whole batch's cache is small, have it now: each doubling copies it and binds anew."""
    slots = len(second.prompt) + second.room
    if rows * max(slots, loop.length(0)) * loop.steps.token_bytes <= _BATCH_BYTES // 8:
        loop.reserve(slots, rows)


def _drop_finished(loop: Loop, batch: list[Continuation]) -> None:
    """The last row moves into each gap, so that one run can take the rest."""
    for row in reversed(range(len(batch))):
        if batch[row].finished:
            last = batch.pop()
            if row < len(batch):
                batch[row] = last
                loop.move(len(batch), row)


def _start(loop: Loop, continuation: Continuation, row: int, exact: bool) -> Continuation:
    try:
        continuation.reused = loop.begin(
            continuation.prompt,
            continuation.room,
            source=continuation.source,
            images=continuation.images,
            row=row,
            exact=exact,
        )
    except InputError as error:
        continuation.fail(error)
    else:
        _pick(loop, continuation, row)
    return continuation


def _step(loop: Loop, batch: list[Continuation]) -> Iterator[Continuation]:
    stepping = dict(enumerate(batch))
    if not loop.steps.mixes_lengths:  # the shortest texts catch up, and then all share a run
        shortest = min(len(each.text) for each in batch)
        stepping = {row: each for row, each in stepping.items() if len(each.text) == shortest}
    failures = {}
    try:
        loop.step([each.text[-1] if row in stepping else None for row, each in enumerate(batch)])
    except InputError:  # find out whose fault it is
        for row, each in stepping.items():
            try:
                if loop.length(row) < len(each.text):
                    loop.append(each.text[-1:], row=row)
            except InputError as error:
                failures[row] = error
    for row, each in stepping.items():
        if each.finished:  # stopped since an earlier row was yielded
            continue
        if row in failures:
            each.fail(failures[row])
        else:
            _pick(loop, each, row)
        yield each


def _accept(loop: Loop, continuation: Continuation, guesses: list[int]) -> Iterator[Continuation]:
    """Pick each token as a step would, for as long as the guess before it was right."""
    right = 0
    while True:
        _pick(loop, continuation, 0)
        yield continuation
        length = len(continuation.text)
        if continuation.finished or loop.tokens[length - 1 : length] != continuation.text[-1:]:
            break
        right += 1
    continuation.lookup.learn(len(guesses), right)
    loop.rewind(length - 1)


def _pick(loop: Loop, continuation: Continuation, row: int) -> None:
    """Add the next token to a continuation, or fail it."""
    at = len(continuation.text) - loop.length(row) - 1  # -1, unless the row ends in guesses
    token = _choice(loop, continuation, row, at)
    # A key or value may be too large for the type that we chose in place of the model's.
    if token == NOT_FINITE and loop.wider_steps:
        loop.rewind(len(continuation.text), row=row)
        loop.widen_cache()
        _pick(loop, continuation, row)
        return
    if token == NOT_FINITE:
        continuation.fail(CheckFailed("the model's logits hold NaN or infinity"))
        return
    if continuation.logprobs:
        continuation.log_probabilities.append(log_probability(loop.logits(row, at), token))
    continuation.text.append(token)
    continuation.tokens.append(token)
    if token in continuation.ends or len(continuation.tokens) == continuation.limit:
        continuation.stop()


def _choice(loop: Loop, continuation: Continuation, row: int, at: int) -> int:
    if continuation.choose is None:
        return loop.greedy(row, at)
    scores = loop.logits(row, at).astype(np.float32)
    if not np.isfinite(scores.max()):
        return NOT_FINITE
    return continuation.choose(scores, continuation.text)


def log_probability(logits: np.ndarray, token: int) -> float:
    scores = logits.astype(np.float32)
    scores -= scores.max()
    return float(scores[token] - np.log(np.exp(scores).sum(dtype=np.float64)))

"""Run replies and transcripts through the decoding loop, alone or many at a time."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Protocol

from onnxq.decoding import Continuation, decode
from onnxq.decoding.generator import Generator
from onnxq.errors import CheckFailed, InputError

Result = dict[str, Any]
Failure = InputError | CheckFailed | OSError


class Job(Protocol):
    def continuations(self) -> Iterator[Continuation]:
        """What to decode. Each is finished before the next is asked for."""

    def on_token(self) -> None:
        """The current continuation has a new token. This may stop it."""

    def result(self) -> Result: ...


class _Running(NamedTuple):
    number: int
    job: Job
    continuations: Iterator[Continuation]


def only_result(outcomes: Iterable[Result | Failure]) -> Result:
    (outcome,) = outcomes
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def run_jobs(
    generator: Generator, jobs: Iterable[Job | InputError], *, rows: int, lookup: bool
) -> Iterator[Result | Failure]:
    """Each job's outcome, in order, as soon as it is known. Jobs are taken as rows come free."""
    unstarted = enumerate(jobs)
    ready: deque[Continuation] = deque()
    running: dict[Continuation, _Running] = {}
    outcomes: dict[int, Result | Failure] = {}
    given = 0

    def advance(each: _Running) -> None:
        try:
            if (continuation := next(each.continuations, None)) is None:
                outcomes[each.number] = each.job.result()
            else:
                running[continuation] = each
                ready.append(continuation)
        except (InputError, CheckFailed, OSError) as error:
            outcomes[each.number] = error

    def has_work() -> bool:
        while not ready and (numbered := next(unstarted, None)):
            number, job = numbered
            if isinstance(job, InputError):
                outcomes[number] = job
            else:
                advance(_Running(number, job, job.continuations()))
        return bool(ready)

    def work() -> Iterator[Continuation]:
        while has_work():
            yield ready.popleft()

    def next_outcomes() -> Iterator[Result | Failure]:
        nonlocal given
        while given in outcomes:
            yield outcomes.pop(given)
            given += 1

    # Once the loop has found no more work, a job's later continuations wait for another round.
    while has_work():
        for continuation in decode(generator.loop, work(), rows=rows, lookup=lookup):
            if continuation.error:
                outcomes[running.pop(continuation).number] = continuation.error
            else:
                running[continuation].job.on_token()
                if continuation.finished:
                    advance(running.pop(continuation))
            yield from next_outcomes()
    yield from next_outcomes()

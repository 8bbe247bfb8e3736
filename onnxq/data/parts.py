"""One fixed split of any data, into a part to fit weights on and a fifth to judge them by.

It depends on neither the seed nor the model, so all the graphs of a bundle hold out the same.
"""

from collections.abc import Iterable, Iterator
from typing import Literal, TypeVar

Item = TypeVar("Item")
Part = Literal["all", "fitted", "held"]

PERIOD = 5  # so data of fewer items is all fitted
_FIRST_RUN, _LONGEST_RUN = 32, 2048  # characters; the longest is about a window of tokens


def is_in(part: Part, index: int) -> bool:
    return part == "all" or (index % PERIOD == PERIOD - 1) == (part == "held")


def items_in(part: Part, items: Iterable[Item]) -> Iterator[Item]:
    return (item for index, item in enumerate(items) if is_in(part, index))


def lines_in(part: Part, lines: Iterable[str]) -> Iterator[str]:
    """Lines are split in runs, to keep their context. The first are short, for a small file."""
    run, length, wanted = 0, 0, _FIRST_RUN
    for line in lines:
        if is_in(part, run):
            yield line
        length += len(line.strip())
        if length >= wanted:
            run, length = run + 1, 0
            if run % PERIOD == 0:
                wanted = min(2 * wanted, _LONGEST_RUN)

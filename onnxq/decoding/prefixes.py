"""Where a prompt is cut into runs, and how much of it a row has read already."""

from typing import NamedTuple

from onnxq.decoding.steps import HostScores, Row, Steps
from onnxq.model.image_spans import Images, first_difference, image_around
from onnxq.model.interface import Sample


class Prompt(NamedTuple):
    ids: list[int]
    source: Sample | None
    images: Images


def run_ends(
    steps: Steps, images: Images, start: int, end: int, chunk: int, shortest: int = 1
) -> list[int]:
    """Where each run ends that reads the tokens from `start` to `end`, about `chunk` at a time."""
    cuts, cut = [], start
    while True:
        cut += chunk
        if image := image_around(_uncut(steps, images), cut):
            cut = image.end
        if end - cut < shortest:
            break
        cuts.append(cut)
    if steps.lengths and cuts:
        cuts = steps.lengths.cuts(start, end, cuts)
    return [*cuts, end]


def prompt_ends(steps: Steps, images: Images, start: int, end: int) -> list[int]:
    """`run_ends` for a prompt, with the graph's own size of chunk."""
    chunk = steps.chunk or end - start
    return run_ends(steps, images, start, end, chunk, min(steps.same_bits.shortest_chunk, chunk))


def has_read(steps: Steps, row: Row, prompt: Prompt) -> bool:
    """Whether a copy of the row, with its scores, saves reading the prompt at all."""
    is_scored = isinstance(row.scores, HostScores)  # a fixed step's may be written over
    if not is_scored or steps.lengths or row.source is not prompt.source:
        return False
    length = len(prompt.ids)
    is_same = row.tokens == prompt.ids and first_difference(row.images, prompt.images) >= length
    return is_same and row.prompt_ends[-1:] == [length]


def reusable(steps: Steps, row: Row, prompt: Prompt, exact: bool) -> int:
    """How many tokens of the prompt the row holds as a run over all of them would leave them.

    With `exact`, to the last bit.
    """
    if row.source is not prompt.source:
        return 0
    shared = _shared_length(row.tokens, prompt.ids[:-1])  # the last is run again, for its logits
    shared = int(min(shared, first_difference(row.images, prompt.images)))
    if exact:
        shared = _with_the_same_bits(steps, row, prompt, shared)
    if image := image_around(_uncut(steps, prompt.images), shared):
        shared = image.start
    if lengths := steps.lengths:
        whole = lengths.behaviour(0, len(prompt.ids))
        if not row.behaviour == whole == lengths.behaviour(shared, len(prompt.ids)):
            return 0
    return shared


def _with_the_same_bits(steps: Steps, row: Row, prompt: Prompt, shared: int) -> int:
    """Tokens that steps have added never count: their arithmetic is not a prompt's."""
    if steps.same_bits.shares_whole_chunks:
        own_ends = prompt_ends(steps, prompt.images, 0, len(prompt.ids))
        same_runs = own_ends[: _shared_length(own_ends, row.prompt_ends)]
        return max((end for end in same_runs if end <= shared), default=0)
    shortest, read = steps.same_bits.shortest_chunk, max(row.prompt_ends, default=0)
    if min(read, len(prompt.ids)) < shortest:
        return 0
    return min(shared, read, len(prompt.ids) - shortest)


def _uncut(steps: Steps, images: Images) -> Images:
    """With token types, as in Gemma 3, the tokens of an image all see each other."""
    return images if steps.inputs.token_types else ()


def _shared_length(first: list[int], second: list[int]) -> int:
    differences = (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))

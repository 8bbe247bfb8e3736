"""The images of a prompt: each is a run of placeholder tokens, whose embeddings it replaces."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from onnxq.errors import InputError

Grid = tuple[int, int, int]  # an image's tokens along time, rows and columns


@dataclass(frozen=True, eq=False)
class ImageSpan:
    """The vision encoder's `features` [tokens, hidden], for the tokens from `start` on.

    Only a decoder with three rows of positions, as Qwen-VL's, needs the `grid`.
    """

    start: int
    features: np.ndarray
    grid: Grid | None = None

    def __post_init__(self) -> None:
        if self.grid is not None and math.prod(self.grid) != len(self.features):
            raise InputError(
                f"an image has {len(self.features)} tokens, and a grid of {list(self.grid)}"
            )

    @property
    def end(self) -> int:
        return self.start + len(self.features)

    def equals(self, other: "ImageSpan") -> bool:
        if (self.start, self.grid) != (other.start, other.grid):
            return False
        return self.features is other.features or np.array_equal(self.features, other.features)


Images = Sequence[ImageSpan]  # of one text, in order


def image_spans(
    ids: ArrayLike, image_token: int, features: np.ndarray, grids: Sequence[Grid] | None = None
) -> list[ImageSpan]:
    """Share `features` [..., hidden] out among the runs of `image_token`. Each run has a grid."""
    features = features.reshape(-1, features.shape[-1])
    is_image = np.asarray(ids) == image_token
    if is_image.sum() != len(features):
        raise InputError(
            f"the prompt has {is_image.sum()} image tokens, and its images have {len(features)}"
        )
    runs = np.flatnonzero(np.diff(is_image, prepend=False, append=False)).reshape(-1, 2).tolist()
    if grids is not None and len(grids) != len(runs):
        raise InputError(f"the prompt has places for {len(runs)} images; got {len(grids)}")
    spans, used = [], 0
    for number, (start, end) in enumerate(runs):
        grid = None
        if grids is not None:
            frames, rows, columns = map(int, grids[number])
            grid = (frames, rows, columns)
        spans.append(ImageSpan(start, features[used : used + end - start], grid))
        used += end - start
    return spans


def is_image(images: Images, start: int, end: int) -> np.ndarray:
    """A flag for each of the tokens from `start` to `end`."""
    flags = np.zeros(end - start, bool)
    for image in images:
        flags[max(image.start - start, 0) : max(image.end - start, 0)] = True
    return flags


def put_features(embeddings: np.ndarray, images: Images, start: int) -> None:
    """Overwrite the placeholders among `embeddings`, which are of the tokens from `start` on."""
    for image in images:
        first, end = max(image.start, start), min(image.end, start + len(embeddings))
        if first < end:
            features = image.features[first - image.start : end - image.start]
            embeddings[first - start : end - start] = features


def grid_positions(images: Images, start: int, end: int) -> np.ndarray:
    """Qwen-VL's positions [3, tokens]: time, row and column. For text all three count on."""
    positions = np.tile(np.arange(max([end, *(image.end for image in images)])), (3, 1))
    for image in images:
        if image.grid is None:
            raise InputError("the model numbers an image's rows and columns, so it needs its grid")
        first = int(positions[0, image.start])
        positions[:, image.start : image.end] = first + np.indices(image.grid).reshape(3, -1)
        positions[:, image.end :] -= skipped_positions([image])
    return positions[:, start:end]


def skipped_positions(images: Images) -> int:
    """How far the text after these lags its slots: a grid takes only its longest side."""
    return sum(len(image.features) - max(image.grid) for image in images if image.grid)


def first_difference(first: Images, second: Images) -> float:
    """Where the first image starts that only one of two texts has; infinity if there is none."""
    for one, other in zip(first, second, strict=False):
        if not one.equals(other):
            return min(one.start, other.start)
    unpaired = [*first[len(second) :], *second[len(first) :]]
    return unpaired[0].start if unpaired else math.inf


def image_around(images: Images, cut: int) -> ImageSpan | None:
    """The image that a cut before this token would divide."""
    return next((image for image in images if image.start < cut < image.end), None)

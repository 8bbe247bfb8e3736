"""What the graphs of a vision-language model read for one prompt.

A prompt's sample holds its ids, the vision encoder's inputs for all of its images, and the keys
below. The ids are 0 where an image goes, since its placeholder may lie past the embedding's table.
"""

from collections.abc import Sequence

import numpy as np

from onnxq.graph import Model
from onnxq.model.bundle import VISION, Bundle, graphs_beside, open_bundle
from onnxq.model.image_spans import ImageSpan, image_spans
from onnxq.model.interface import IDS, Interface, Sample

IS_IMAGE = "onnxq.is_image"  # [1, tokens]
IS_ANSWER = "onnxq.is_answer"  # [1, tokens]: whether the logits there choose a token of the answer
GRIDS = "onnxq.grids"  # [images, 3]: Qwen-VL's tokens along time, rows and columns

PIXELS, TILE_MASK, FEATURES = "pixel_values", "pixel_attention_mask", "image_features"
PATCH_GRIDS = ("grid_thw", "image_grid_thw")  # exporters differ
_ENCODER_INPUTS = (PIXELS, TILE_MASK, *PATCH_GRIDS)
_TILED_RANK = 5  # [batch, tiles, channels, height, width]


def is_vision_language_part(model: Model) -> bool:
    return model.path is not None and VISION in (graphs_beside(model.path) or ())


def vision_language_bundle(model: Model) -> Bundle | None:
    """The vision-language model that a graph's file is a part of, if it is."""
    if model.path and is_vision_language_part(model):
        return open_bundle(model.path, whole=True)
    return None


def encoder_inputs(prompt: Sample) -> Sample:
    """Empty if the prompt has no image."""
    return {name: prompt[name] for name in _ENCODER_INPUTS if name in prompt}


def joined(images: Sequence[Sample]) -> Sample:
    """The vision encoder's inputs for several images."""
    axis = 1 if images[0][PIXELS].ndim == _TILED_RANK else 0
    return {name: np.concatenate([image[name] for image in images], axis) for name in images[0]}


def encoder_runs(inputs: Sample) -> list[Sample]:
    """The vision encoder's inputs a tile or an image at a time, which is what bounds its memory."""
    if grid := next((name for name in PATCH_GRIDS if name in inputs), None):
        patches = np.split(inputs[PIXELS], np.cumsum(inputs[grid].prod(axis=1))[:-1])
        return [{PIXELS: own, grid: inputs[grid][[at]]} for at, own in enumerate(patches)]
    axis = 1 if inputs[PIXELS].ndim == _TILED_RANK else 0
    return [
        {name: array.take([at], axis) for name, array in inputs.items()}
        for at in range(inputs[PIXELS].shape[axis])
    ]


def spans_of(prompt: Sample, features: np.ndarray | None) -> list[ImageSpan]:
    """`features` are the vision encoder's for all of the prompt's images, if it has any."""
    if features is None:
        return []
    grids = [tuple(grid) for grid in prompt[GRIDS].tolist()] if GRIDS in prompt else None
    return image_spans(prompt[IS_IMAGE][0], True, features, grids)


def with_answer(prompt: Sample, answer: Sequence[int] | np.ndarray) -> Sample:
    """The text that the decoder has read when it chooses the last token of `answer`."""
    ids = np.append(prompt[IDS], answer[:-1]).astype(np.int64)[None]
    given, places = prompt[IDS].size, np.arange(ids.size)[None]
    is_image = np.pad(prompt[IS_IMAGE], ((0, 0), (0, ids.size - given)))
    return prompt | {IDS: ids, IS_IMAGE: is_image, IS_ANSWER: places >= given - 1}


def decoder_sample(
    decoder: Interface, text: Sample, embeddings: np.ndarray, spans: Sequence[ImageSpan] = ()
) -> Sample:
    """The decoder's inputs for the whole of `text`, given the `embeddings` [1, tokens, hidden]."""
    described = {key: text[key] for key in (IDS, IS_IMAGE, IS_ANSWER) if key in text}
    return described | decoder.embedded_feeds(embeddings[0], spans)


def answer_rows(logits: np.ndarray, sample: Sample) -> np.ndarray:
    """Those that choose the answer, if the sample has one. No model is trained on the others."""
    is_answer = sample.get(IS_ANSWER)
    if is_answer is None or logits.shape[:-1] != is_answer.shape:
        return logits
    return logits[is_answer]

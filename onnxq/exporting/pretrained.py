"""Example inputs for Hugging Face models, and the graph of one that runs once: an encoder."""

import inspect
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from PIL import Image

from onnxq.data.image_processor import PIXELS, find_image_processor
from onnxq.errors import InputError, warn
from onnxq.exporting.quiet import first_line
from onnxq.exporting.subject import Subject, Tensors, Trial, to_numpy
from onnxq.exporting.support import refuse

# The traced sizes differ from each other and from every checked size, so none is pinned unseen.
BATCH, LENGTH, PAST = 2, 5, 4
_LONG_TEXT = 37
_USUAL_SIDE = 224
SAMPLES_A_STEP = 1000  # about what makes one of an audio encoder's positions
TOKEN_AXES = {0: "batch", 1: "sequence"}
_CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params")


def accepted(model: Any, inputs: Tensors) -> Tensors:
    parameters = inspect.signature(model.forward).parameters
    return {name: value for name, value in inputs.items() if name in parameters}


def random_ids(vocabulary: int, *shape: int) -> torch.Tensor:
    return torch.randint(vocabulary, shape, generator=torch.Generator().manual_seed(sum(shape)))


def random_tokens(model: Any, *shape: int) -> torch.Tensor:
    return random_ids(model.config.get_text_config().vocab_size, *shape)


def cache_argument(model: Any) -> str:
    parameters = inspect.signature(model.forward).parameters
    return next((name for name in _CACHE_ARGUMENTS if name in parameters), "cache")


def context_length(model: Any) -> int | None:
    """The most tokens that the config says the model is made for."""
    configs = (model.config, model.config.get_text_config())
    names = ("max_position_embeddings", "max_target_positions")
    limits = [getattr(config, name, None) or 0 for config in configs for name in names]
    return min((limit for limit in limits if limit > 2), default=None)


def long_text(model: Any) -> int:
    limit = context_length(model)
    return min(_LONG_TEXT, limit - 2) if limit else _LONG_TEXT


def padded_mask(length: int, steps: int = 0) -> torch.Tensor:
    """A full row, one padded on the left and one on the right; then `steps` more real tokens."""
    mask = torch.ones(3, length + steps, dtype=torch.int64)
    mask[1, :3] = mask[2, length - 2 : length] = 0
    return mask


def run_model(model: Any, inputs: dict[str, Any]) -> Tensors:
    result = model(**inputs, return_dict=True)
    return {name: value for name, value in result.items() if isinstance(value, torch.Tensor)}


def first_run(model: Any, inputs: dict[str, Any]) -> Tensors:
    try:
        return run_model(model, inputs)
    except Exception as error:  # the model's own code
        names = ", ".join(name for name in inputs if name != "use_cache")
        refuse(model.config, f"it does not run on {names} ({first_line(error)})")


def _text_inputs(model: Any, mask: torch.Tensor) -> Tensors:
    inputs = {"input_ids": random_tokens(model, *mask.shape), "attention_mask": mask}
    end = getattr(model.config, "eos_token_id", None)
    if getattr(model.config, "is_encoder_decoder", False) and isinstance(end, int):
        # BART and T5 classify a text by its end token, of which each row must have as many.
        ids = inputs["input_ids"]
        ids[ids == end] = (end + 1) % model.config.vocab_size
        ids[torch.arange(len(ids)), mask.cumsum(1).argmax(1)] = end
    types = getattr(model.config, "type_vocab_size", 0) or 0
    if types > 1:  # tokenizers of models with a single type do not produce the input
        inputs["token_type_ids"] = inputs["input_ids"] % types
    return accepted(model, inputs)


def input_image_size(model: Any, source: str | None) -> tuple[int, int]:
    """What the model's own processor makes of a square image; else the size in its config."""
    try:
        if processor := find_image_processor([source] if source else []):
            square = Image.new("RGB", (_USUAL_SIDE, _USUAL_SIDE))
            height, width = processor(square)[PIXELS].shape[-2:]
            return height, width
    except InputError as error:
        warn(f"the export takes images of the size in config.json: {error}")
    named = getattr(model.config, "image_size", None) or _USUAL_SIDE
    return (named, named) if isinstance(named, int) else (named[0], named[1])


def image_inputs(model: Any, batch: int, size: tuple[int, int]) -> Tensors:
    shape = (batch, getattr(model.config, "num_channels", 3), *size)
    pixels = torch.randn(shape, generator=torch.Generator().manual_seed(batch))
    return {"pixel_values": pixels.to(model.dtype)}


def waveform_inputs(model: Any, batch: int, samples: int) -> Tensors:
    sound = torch.randn(batch, samples, generator=torch.Generator().manual_seed(samples))
    return {"input_values": sound.to(model.dtype)}


def encoder_subject(model: Any, source: str | None) -> Subject:
    """A model that runs once over a text, an image or a sound. `source` has its processor."""
    if model.main_input_name == "pixel_values":
        images = partial(image_inputs, model, size=input_image_size(model, source))
        inputs, free = images(BATCH), {0: "batch"}
        cases = {"one image": images(1), "three images": images(3)}
    elif model.main_input_name == "input_values":
        sounds = partial(waveform_inputs, model)
        inputs, free = sounds(BATCH, 9 * SAMPLES_A_STEP), {0: "batch", 1: "samples"}
        cases = {
            "long sound": sounds(1, 37 * SAMPLES_A_STEP),
            "batch": sounds(3, 7 * SAMPLES_A_STEP),
        }
    else:
        inputs, free = _text_inputs(model, torch.ones(BATCH, LENGTH).long()), TOKEN_AXES
        cases = {
            "long text": _text_inputs(model, torch.ones(1, long_text(model)).long()),
            "padded batch": _text_inputs(model, padded_mask(7)),
        }
    options = {"use_cache": False} if getattr(model.config, "use_cache", False) else {}
    outputs = list(first_run(model, inputs | options))

    def call(values: list[torch.Tensor]) -> list[torch.Tensor]:
        return list(run_model(model, dict(zip(inputs, values, strict=True)) | options).values())

    def trials(session: Any) -> Iterator[Trial]:
        for case, example in cases.items():
            feeds = {name: to_numpy(value) for name, value in example.items()}
            results = zip(session.run(outputs, feeds), call(list(example.values())), strict=True)
            mask = feeds.get("attention_mask")
            for name, (actual, expected) in zip(outputs, results, strict=True):
                per_token = mask is not None and actual.shape[:2] == mask.shape
                real = mask == 1 if per_token else ...
                yield Trial(case, name, actual[real], to_numpy(expected)[real])

    return Subject(model, inputs, outputs, call, trials, dict.fromkeys(inputs, free))

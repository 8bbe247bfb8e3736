"""Inputs, outputs and checks for the three kinds of Hugging Face model."""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch

from onnxq.decoding.decoder import Decoder
from onnxq.exporting.quiet import first_line
from onnxq.exporting.state import KEY, VALUE, Tensors, TracedCache, part_of
from onnxq.exporting.subject import Subject, Trial, to_numpy
from onnxq.exporting.substitutes import substituted
from onnxq.exporting.support import check_layers, check_rehearsal, refuse

# The traced sizes differ from each other and from every checked size, so none is pinned unseen.
BATCH, LENGTH, PAST = 2, 5, 4
_LONG_TEXT = 37
TOKEN_AXES = {0: "batch", 1: "sequence"}
_CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params")


def _accepted(model: Any, inputs: Tensors) -> Tensors:
    parameters = inspect.signature(model.forward).parameters
    return {name: value for name, value in inputs.items() if name in parameters}


def random_ids(vocabulary: int, *shape: int) -> torch.Tensor:
    return torch.randint(vocabulary, shape, generator=torch.Generator().manual_seed(sum(shape)))


def _random_ids(model: Any, *shape: int) -> torch.Tensor:
    return random_ids(model.config.get_text_config().vocab_size, *shape)


def cache_argument(model: Any) -> str:
    parameters = inspect.signature(model.forward).parameters
    return next((name for name in _CACHE_ARGUMENTS if name in parameters), "cache")


def long_text(model: Any) -> int:
    names = ("max_position_embeddings", "max_target_positions")
    limit = min(filter(None, (getattr(model.config, name, None) for name in names)), default=0)
    return min(_LONG_TEXT, limit - 2) if limit > 2 else _LONG_TEXT


def padded_mask(length: int, steps: int = 0) -> torch.Tensor:
    """A full row, one padded on the left and one on the right; then `steps` more real tokens."""
    mask = torch.ones(3, length + steps, dtype=torch.int64)
    mask[1, :3] = mask[2, length - 2 : length] = 0
    return mask


def _run(model: Any, inputs: dict[str, Any]) -> Tensors:
    result = model(**inputs, return_dict=True)
    return {name: value for name, value in result.items() if isinstance(value, torch.Tensor)}


def _first_run(model: Any, inputs: dict[str, Any]) -> Tensors:
    try:
        return _run(model, inputs)
    except Exception as error:  # the model's own code
        names = ", ".join(name for name in inputs if name != "use_cache")
        refuse(model.config, f"it does not run on {names} ({first_line(error)})")


def _causal_inputs(model: Any, ids: torch.Tensor, mask: torch.Tensor) -> Tensors:
    positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :].contiguous()
    inputs = {"input_ids": ids, "attention_mask": mask, "position_ids": positions}
    return _accepted(model, inputs)


def _causal_trials(model: Any, session: Any) -> Iterator[Trial]:
    """torch always reads the whole text at once, so no cache code is checked against itself."""
    long = long_text(model)
    texts = (
        (torch.ones(1, long).long(), {"one token": 1, "long step": long - 1}),
        (padded_mask(7, 3), {"padded batch": 7, "cached step": 1, "two-token step": 2}),
    )
    for mask, steps in texts:
        ids = _random_ids(model, *mask.shape)
        expected = _run(model, _causal_inputs(model, ids, mask) | {"use_cache": False})["logits"]
        decoder = Decoder(session)
        for case, count in steps.items():
            new = np.s_[:, decoder.length : decoder.length + count]
            real = to_numpy(mask[new]) == 1
            actual = decoder.step(to_numpy(ids[new]), real.astype(np.int64))
            case = case if decoder.inputs.cache else case.replace("cached", "further")
            yield Trial(case, "logits", actual[real], to_numpy(expected[new])[real])


def check_causal(model: Any) -> None:
    """Refuses a model that could not be traced even without a cache."""

    def run(length: int) -> None:
        ids = _random_ids(model, BATCH, length)
        _first_run(model, _causal_inputs(model, ids, torch.ones_like(ids)) | {"use_cache": False})

    check_layers(model)
    with substituted(model):
        check_rehearsal(model, run)


def causal_subject(model: Any) -> Subject:
    ids = _random_ids(model, BATCH, LENGTH)
    inputs = _causal_inputs(model, ids, torch.ones_like(ids))

    def call(values: list[torch.Tensor]) -> list[torch.Tensor]:
        return [_run(model, dict(zip(inputs, values, strict=True), use_cache=False))["logits"]]

    axes = dict.fromkeys([*inputs, "logits"], TOKEN_AXES)
    return Subject(model, inputs, ["logits"], call, lambda s: _causal_trials(model, s), axes)


def cached_subject(model: Any) -> Subject:
    argument = cache_argument(model)
    past = _example_state(model, argument)
    growing = [name for name in past if part_of(name) in (KEY, VALUE)]
    mask = torch.ones(BATCH, PAST + LENGTH, dtype=torch.int64)
    tokens = _causal_inputs(model, _random_ids(model, BATCH, LENGTH), mask)

    def call(values: list[torch.Tensor]) -> list[torch.Tensor]:
        cache = TracedCache(dict(zip(past, values[len(tokens) :], strict=True)))
        arguments: dict[str, Any] = dict(zip(tokens, values, strict=False))
        if not growing and "attention_mask" in arguments:  # it then masks new tokens only
            length = arguments["input_ids"].shape[1]
            arguments["attention_mask"] = arguments["attention_mask"][:, -length:]
        logits = _run(model, arguments | {"use_cache": True, argument: cache})["logits"]
        return [logits, *map(cache.tensors().__getitem__, past)]

    axes = dict.fromkeys([*tokens, "logits"], TOKEN_AXES)
    axes["attention_mask"] = {0: "batch", 1: "total_sequence"}
    for name in past:
        for stem, length in (("past_key_values", "past_sequence"), ("present", "total_sequence")):
            axes[f"{stem}.{name}"] = {0: "batch", 2: length} if name in growing else {0: "batch"}
    pasts = {f"past_key_values.{name}": value for name, value in past.items()}
    outputs = ["logits", *(f"present.{name}" for name in past)]
    return Subject(model, tokens | pasts, outputs, call, lambda s: _causal_trials(model, s), axes)


def _example_state(model: Any, argument: str) -> Tensors:
    cache, inputs = TracedCache({}), {"input_ids": _random_ids(model, BATCH, PAST)}
    try:
        with substituted(model):
            _run(model, inputs | {"use_cache": True, argument: cache})
        tensors = cache.tensors()
        growing = [tensors[name] for name in tensors if part_of(name) in (KEY, VALUE)]
        is_plain = tensors and all(t.ndim == 4 and t.shape[2] == PAST for t in growing)
    except Exception:  # the model's own code, which wants a cache of another kind
        is_plain = False
    if not is_plain:
        reason = "its cache is neither keys and values nor a recurrent state that onnxq knows"
        refuse(model.config, reason, "Leave the cache out with --no-cache")
    return {name: tensor.contiguous() for name, tensor in tensors.items()}


def _text_inputs(model: Any, mask: torch.Tensor) -> Tensors:
    inputs = {"input_ids": _random_ids(model, *mask.shape), "attention_mask": mask}
    end = getattr(model.config, "eos_token_id", None)
    if getattr(model.config, "is_encoder_decoder", False) and isinstance(end, int):
        # BART and T5 classify a text by its end token, of which each row must have as many.
        ids = inputs["input_ids"]
        ids[ids == end] = (end + 1) % model.config.vocab_size
        ids[torch.arange(len(ids)), mask.cumsum(1).argmax(1)] = end
    types = getattr(model.config, "type_vocab_size", 0) or 0
    if types > 1:  # tokenizers of models with a single type do not produce the input
        inputs["token_type_ids"] = inputs["input_ids"] % types
    return _accepted(model, inputs)


def image_size(model: Any, preprocessor: dict[str, Any]) -> tuple[int, int]:
    """What the preprocessor makes, if the model takes it; DINOv2's config names a larger size."""
    cropped = preprocessor.get("do_center_crop") and preprocessor.get("crop_size")
    made: Any = cropped or preprocessor.get("size")
    with suppress(KeyError, RuntimeError, TypeError, ValueError):
        size = (made, made) if isinstance(made, int) else (made["height"], made["width"])
        _run(model, image_inputs(model, 1, size))
        return size
    named = getattr(model.config, "image_size", None) or 224
    return (named, named) if isinstance(named, int) else (named[0], named[1])


def image_inputs(model: Any, batch: int, size: tuple[int, int]) -> Tensors:
    shape = (batch, getattr(model.config, "num_channels", 3), *size)
    pixels = torch.randn(shape, generator=torch.Generator().manual_seed(batch))
    return {"pixel_values": pixels.to(model.dtype)}


def encoder_subject(model: Any, preprocessor: dict[str, Any]) -> Subject:
    """A text or image model that runs once over its input."""
    if model.main_input_name == "pixel_values":
        images = partial(image_inputs, model, size=image_size(model, preprocessor))
        inputs, free = images(BATCH), {0: "batch"}
        cases = {"one image": images(1), "three images": images(3)}
    else:
        inputs, free = _text_inputs(model, torch.ones(BATCH, LENGTH).long()), TOKEN_AXES
        cases = {
            "long text": _text_inputs(model, torch.ones(1, long_text(model)).long()),
            "padded batch": _text_inputs(model, padded_mask(7)),
        }
    options = {"use_cache": False} if getattr(model.config, "use_cache", False) else {}
    outputs = list(_first_run(model, inputs | options))

    def call(values: list[torch.Tensor]) -> list[torch.Tensor]:
        return list(_run(model, dict(zip(inputs, values, strict=True)) | options).values())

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

"""Inputs, outputs and checks for the three kinds of Hugging Face model."""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers

from onnxq.errors import InputError
from onnxq.exporting.quiet import first_line
from onnxq.exporting.subject import Subject, Trial, to_numpy
from onnxq.running.decoder import Decoder

Tensors = dict[str, torch.Tensor]

# The traced sizes differ from each other and from every checked size, so none is pinned unseen.
_BATCH, _LENGTH, _PAST = 2, 5, 4
_LONG_TEXT = 37
_TOKEN_AXES = {0: "batch", 1: "sequence"}


def _accepted(model: Any, inputs: Tensors) -> Tensors:
    parameters = inspect.signature(model.forward).parameters
    return {name: value for name, value in inputs.items() if name in parameters}


def _random_ids(model: Any, *shape: int) -> torch.Tensor:
    vocabulary = model.config.get_text_config().vocab_size
    return torch.randint(vocabulary, shape, generator=torch.Generator().manual_seed(sum(shape)))


def _long_text(model: Any) -> int:
    limit = getattr(model.config, "max_position_embeddings", None) or 0
    return min(_LONG_TEXT, limit - 2) if limit > 2 else _LONG_TEXT


def _padded_mask(length: int, steps: int = 0) -> torch.Tensor:
    """A full row, one padded on the left and one on the right; then `steps` more real tokens."""
    mask = torch.ones(3, length + steps, dtype=torch.int64)
    mask[1, :3] = mask[2, length - 2 : length] = 0
    return mask


def _run(model: Any, inputs: dict[str, Any]) -> Tensors:
    result = model(**inputs, return_dict=True)
    return {name: value for name, value in result.items() if isinstance(value, torch.Tensor)}


def _first_run(model: Any, inputs: dict[str, Any], hint: str = "") -> Tensors:
    try:
        return _run(model, inputs)
    except Exception as error:  # the model's own code
        names = ", ".join(name for name in inputs if name != "use_cache")
        raise InputError(
            f"unsupported architecture '{model.config.model_type}': it does not run on "
            f"{names} ({first_line(error)}){hint}"
        ) from error


def _causal_inputs(model: Any, ids: torch.Tensor, mask: torch.Tensor) -> Tensors:
    positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :].contiguous()
    inputs = {"input_ids": ids, "attention_mask": mask, "position_ids": positions}
    return _accepted(model, inputs)


def _causal_trials(model: Any, session: Any) -> Iterator[Trial]:
    """torch always reads the whole text at once, so no cache code is checked against itself."""
    long = _long_text(model)
    texts = (
        (torch.ones(1, long).long(), {"one token": 1, "long step": long - 1}),
        (_padded_mask(7, 3), {"padded batch": 7, "cached step": 1, "two-token step": 2}),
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


def causal_subject(model: Any) -> Subject:
    ids = _random_ids(model, _BATCH, _LENGTH)
    inputs = _causal_inputs(model, ids, torch.ones_like(ids))
    _first_run(model, inputs | {"use_cache": False})

    def call(values: list[torch.Tensor]) -> list[torch.Tensor]:
        return [_run(model, dict(zip(inputs, values, strict=True), use_cache=False))["logits"]]

    axes = dict.fromkeys([*inputs, "logits"], _TOKEN_AXES)
    return Subject(model, inputs, ["logits"], call, lambda s: _causal_trials(model, s), axes)


def cached_subject(model: Any) -> Subject:
    parameters = inspect.signature(model.forward).parameters
    cache_argument = "cache" if "cache" in parameters else "past_key_values"
    past = _example_cache(model, cache_argument)
    mask = torch.ones(_BATCH, _PAST + _LENGTH, dtype=torch.int64)
    tokens = _causal_inputs(model, _random_ids(model, _BATCH, _LENGTH), mask)

    def call(values: list[torch.Tensor]) -> list[torch.Tensor]:
        # Without a config the cache keeps every token, and masks alone apply sliding windows.
        cache, pasts = transformers.DynamicCache(), values[len(tokens) :]
        for layer, pair in enumerate(zip(pasts[0::2], pasts[1::2], strict=True)):
            cache.update(*pair, layer)
        arguments = dict(zip(tokens, values, strict=False), use_cache=True)
        logits = _run(model, arguments | {cache_argument: cache})["logits"]
        return [logits, *_cache_tensors(cache).values()]

    pasts = {f"past_key_values.{name}": value for name, value in past.items()}
    presents = [f"present.{name}" for name in past]
    axes = (
        dict.fromkeys([*tokens, "logits"], _TOKEN_AXES)
        | {"attention_mask": {0: "batch", 1: "total_sequence"}}
        | {name: {0: "batch", 2: "past_sequence"} for name in pasts}
        | {name: {0: "batch", 2: "total_sequence"} for name in presents}
    )
    outputs = ["logits", *presents]
    return Subject(model, tokens | pasts, outputs, call, lambda s: _causal_trials(model, s), axes)


def _cache_tensors(cache: Any) -> Tensors:
    return {
        f"{index}.{part}": tensor
        for index, layer in enumerate(cache.layers)
        for part, tensor in (("key", layer.keys), ("value", layer.values))
    }


def _example_cache(model: Any, argument: str) -> Tensors:
    cache, hint = transformers.DynamicCache(), "; --no-cache may work"
    ids = _random_ids(model, _BATCH, _PAST)
    _first_run(model, {"input_ids": ids, "use_cache": True, argument: cache}, hint)
    tensors = _cache_tensors(cache)
    if not tensors or any(
        t is None or t.ndim != 4 or t.shape[2] != _PAST for t in tensors.values()
    ):
        kind = model.config.model_type
        raise InputError(f"unsupported architecture '{kind}': it has no plain KV cache{hint}")
    return {name: tensor.contiguous() for name, tensor in tensors.items()}


def _text_inputs(model: Any, mask: torch.Tensor) -> Tensors:
    inputs = {"input_ids": _random_ids(model, *mask.shape), "attention_mask": mask}
    types = getattr(model.config, "type_vocab_size", 0) or 0
    if types > 1:  # tokenizers of models with a single type do not produce the input
        inputs["token_type_ids"] = inputs["input_ids"] % types
    return _accepted(model, inputs)


def _image_size(model: Any, preprocessor: dict[str, Any]) -> tuple[int, int]:
    """What the preprocessor makes, if the model takes it; DINOv2's config names a larger size."""
    cropped = preprocessor.get("do_center_crop") and preprocessor.get("crop_size")
    made: Any = cropped or preprocessor.get("size")
    with suppress(KeyError, RuntimeError, TypeError, ValueError):
        size = (made, made) if isinstance(made, int) else (made["height"], made["width"])
        _run(model, _image_inputs(model, 1, size))
        return size
    named = getattr(model.config, "image_size", None) or 224
    return (named, named) if isinstance(named, int) else (named[0], named[1])


def _image_inputs(model: Any, batch: int, size: tuple[int, int]) -> Tensors:
    shape = (batch, getattr(model.config, "num_channels", 3), *size)
    pixels = torch.randn(shape, generator=torch.Generator().manual_seed(batch))
    return {"pixel_values": pixels.to(model.dtype)}


def encoder_subject(model: Any, preprocessor: dict[str, Any]) -> Subject:
    """A text or image model that runs once over its input."""
    if model.main_input_name == "pixel_values":
        images = partial(_image_inputs, model, size=_image_size(model, preprocessor))
        inputs, free = images(_BATCH), {0: "batch"}
        cases = {"one image": images(1), "three images": images(3)}
    else:
        inputs, free = _text_inputs(model, torch.ones(_BATCH, _LENGTH).long()), _TOKEN_AXES
        cases = {
            "long text": _text_inputs(model, torch.ones(1, _long_text(model)).long()),
            "padded batch": _text_inputs(model, _padded_mask(7)),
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

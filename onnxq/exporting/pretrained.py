"""Inputs, outputs and checks for the three kinds of Hugging Face model."""

import inspect
from collections.abc import Iterator
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from PIL import Image

from onnxq.data.image_processor import PIXELS, find_image_processor
from onnxq.errors import InputError, warn
from onnxq.exporting import rope
from onnxq.exporting.quiet import first_line
from onnxq.exporting.state import KEY, VALUE, TracedCache, part_of
from onnxq.exporting.subject import Subject, Tensors, Trial, to_numpy
from onnxq.exporting.substitutes import substituted
from onnxq.exporting.support import check_layers, check_rehearsal, refuse

# The traced sizes differ from each other and from every checked size, so none is pinned unseen.
BATCH, LENGTH, PAST = 2, 5, 4
_LONG_TEXT = 37
_USUAL_SIDE = 224
SAMPLES_A_STEP = 1000  # about what makes one of an audio encoder's positions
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


def _causal_trials(model: Any, past: Tensors, session: Any) -> Iterator[Trial]:
    """torch always reads the whole text at once, so no cache code is checked against itself."""
    long = long_text(model)
    texts = (
        (torch.ones(1, long).long(), {"one token": 1, "long step": long - 1}),
        (padded_mask(7, 3), {"padded batch": 7, "cached step": 1, "two-token step": 2}),
    )
    for mask, steps in texts:
        if not past or mask.shape[1] > (rope.first_change(model) or mask.shape[1]):
            # Keys that were cached before RoPE's frequencies changed would rightly differ.
            steps = {"padded batch" if len(mask) > 1 else "long text": mask.shape[1]}
        ids = _random_ids(model, *mask.shape)
        expected = _run(model, _causal_inputs(model, ids, mask) | {"use_cache": False})["logits"]
        state = {name: _empty_state(name, tensor, len(ids)) for name, tensor in past.items()}
        for (case, count), end in zip(steps.items(), accumulate(steps.values()), strict=True):
            new = np.s_[:, end - count : end]
            tokens = _causal_inputs(model, ids[new], mask[:, :end])
            feeds = {name: to_numpy(tensor) for name, tensor in tokens.items()}
            feeds |= {f"past_key_values.{name}": array for name, array in state.items()}
            actual, *presents = session.run(None, feeds)
            state = dict(zip(state, presents, strict=True))
            real = to_numpy(mask[new]) == 1
            yield Trial(case, "logits", actual[real], to_numpy(expected[new])[real])


def _empty_state(name: str, example: torch.Tensor, batch: int) -> np.ndarray:
    shape = [batch, *example.shape[1:]]
    if part_of(name) in (KEY, VALUE):
        shape[2] = 0
    return to_numpy(example.new_zeros(shape))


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
    return Subject(model, inputs, ["logits"], call, partial(_causal_trials, model, {}), axes)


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
    return Subject(model, tokens | pasts, outputs, call, partial(_causal_trials, model, past), axes)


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

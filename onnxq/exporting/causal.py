"""Inputs, outputs and checks for a decoder's graph, with or without a KV cache."""

from collections.abc import Iterator
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from onnxq.exporting import pretrained, rope
from onnxq.exporting.pretrained import BATCH, LENGTH, PAST, TOKEN_AXES, run_model
from onnxq.exporting.state import KEY, VALUE, TracedCache, part_of
from onnxq.exporting.subject import Subject, Tensors, Trial, to_numpy
from onnxq.exporting.substitutes import substituted
from onnxq.exporting.support import check_layers, check_rehearsal, refuse
from onnxq.model.interface import MASK


class Decoder:
    """How a causal model's graph takes a text: as token ids, unless a subclass says otherwise."""

    def __init__(self, model: Any) -> None:
        self.model = model

    def text(self, mask: torch.Tensor) -> Tensors:
        """The inputs for a random text with this padding, as transformers takes them."""
        ids = pretrained.random_tokens(self.model, *mask.shape)
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        inputs = {"input_ids": ids, MASK: mask, "position_ids": positions}
        return pretrained.accepted(self.model, inputs)

    def axes(self, name: str) -> dict[int, str]:
        """The free axes of one of the text's inputs."""
        return TOKEN_AXES

    def logits(self, inputs: Tensors, **options: Any) -> torch.Tensor:
        """What is traced."""
        return run_model(self.model, inputs | options)["logits"]


def _step(decoder: Decoder, text: Tensors, start: int, end: int) -> Tensors:
    """The inputs that read a text from `start` to `end`. The mask covers earlier tokens too."""
    inputs = {}
    for name, tensor in text.items():
        axis = next(axis for axis, label in decoder.axes(name).items() if label == "sequence")
        inputs[name] = tensor.index_select(axis, torch.arange(0 if name == MASK else start, end))
    return inputs


def _trials(decoder: Decoder, past: Tensors, session: Any) -> Iterator[Trial]:
    """torch always reads the whole text at once, so no cache code is checked against itself."""
    model = decoder.model
    long = pretrained.long_text(model)
    texts = (
        (torch.ones(1, long).long(), {"one token": 1, "long step": long - 1}),
        (pretrained.padded_mask(7, 3), {"padded batch": 7, "cached step": 1, "two-token step": 2}),
    )
    for mask, steps in texts:
        batch, length = mask.shape
        if not past or length > (rope.first_change(model) or length):
            # Keys that were cached before RoPE's frequencies changed would rightly differ.
            steps = {"padded batch" if batch > 1 else "long text": length}
        text = decoder.text(mask)
        expected = run_model(model, text | {"use_cache": False})["logits"]
        state = {name: _empty_state(name, tensor, batch) for name, tensor in past.items()}
        for (case, count), end in zip(steps.items(), accumulate(steps.values()), strict=True):
            tokens = _step(decoder, text, end - count, end)
            feeds = {name: to_numpy(tensor) for name, tensor in tokens.items()}
            feeds |= {f"past_key_values.{name}": array for name, array in state.items()}
            actual, *presents = session.run(None, feeds)
            state = dict(zip(state, presents, strict=True))
            new = np.s_[:, end - count : end]
            real = to_numpy(mask[new]) == 1
            yield Trial(case, "logits", actual[real], to_numpy(expected[new])[real])


def _empty_state(name: str, example: torch.Tensor, batch: int) -> np.ndarray:
    shape = [batch, *example.shape[1:]]
    if part_of(name) in (KEY, VALUE):
        shape[2] = 0
    return to_numpy(example.new_zeros(shape))


def decoder_subject(decoder: Decoder, cache: bool) -> Subject:
    _check_traceable(decoder)
    return _cached_subject(decoder) if cache else _uncached_subject(decoder)


def _check_traceable(decoder: Decoder) -> None:
    """Refuses a model that could not be traced even without a cache."""
    model = decoder.model

    def run(length: int) -> None:
        text = decoder.text(torch.ones(BATCH, length, dtype=torch.int64))
        pretrained.first_run(model, text | {"use_cache": False})

    check_layers(model)
    with substituted(model):
        check_rehearsal(model, run)


def _uncached_subject(decoder: Decoder) -> Subject:
    inputs = decoder.text(torch.ones(BATCH, LENGTH, dtype=torch.int64))

    def call(values: list[torch.Tensor]) -> list[torch.Tensor]:
        return [decoder.logits(dict(zip(inputs, values, strict=True)), use_cache=False)]

    axes = {name: decoder.axes(name) for name in inputs} | {"logits": TOKEN_AXES}
    return Subject(decoder.model, inputs, ["logits"], call, partial(_trials, decoder, {}), axes)


def _cached_subject(decoder: Decoder) -> Subject:
    model = decoder.model
    argument = pretrained.cache_argument(model)
    past = _example_state(model, argument)
    growing = [name for name in past if part_of(name) in (KEY, VALUE)]
    text = decoder.text(torch.ones(BATCH, PAST + LENGTH, dtype=torch.int64))
    tokens = _step(decoder, text, PAST, PAST + LENGTH)

    def call(values: list[torch.Tensor]) -> list[torch.Tensor]:
        cache = TracedCache(dict(zip(past, values[len(tokens) :], strict=True)))
        inputs = dict(zip(tokens, values, strict=False))
        if not growing and MASK in inputs:  # it then masks new tokens only
            length = values[0].shape[1]
            inputs[MASK] = inputs[MASK][:, -length:]
        logits = decoder.logits(inputs, use_cache=True, **{argument: cache})
        return [logits, *map(cache.tensors().__getitem__, past)]

    axes = {name: decoder.axes(name) for name in tokens} | {"logits": TOKEN_AXES}
    axes[MASK] = {0: "batch", 1: "total_sequence"}
    for name in past:
        for stem, length in (("past_key_values", "past_sequence"), ("present", "total_sequence")):
            axes[f"{stem}.{name}"] = {0: "batch", 2: length} if name in growing else {0: "batch"}
    pasts = {f"past_key_values.{name}": value for name, value in past.items()}
    outputs = ["logits", *(f"present.{name}" for name in past)]
    return Subject(model, tokens | pasts, outputs, call, partial(_trials, decoder, past), axes)


def _example_state(model: Any, argument: str) -> Tensors:
    cache, inputs = TracedCache({}), {"input_ids": pretrained.random_tokens(model, BATCH, PAST)}
    try:
        with substituted(model):
            run_model(model, inputs | {"use_cache": True, argument: cache})
        tensors = cache.tensors()
        growing = [tensors[name] for name in tensors if part_of(name) in (KEY, VALUE)]
        is_plain = tensors and all(t.ndim == 4 and t.shape[2] == PAST for t in growing)
    except Exception:  # the model's own code, which wants a cache of another kind
        is_plain = False
    if not is_plain:
        reason = "its cache is neither keys and values nor a recurrent state that onnxq knows"
        refuse(model.config, reason, "Leave the cache out with --no-cache")
    return {name: tensor.contiguous() for name, tensor in tensors.items()}

"""Inputs, outputs and checks for the three graphs of an encoder-decoder, as optimum names them."""

from collections.abc import Iterator
from typing import Any

import torch
import transformers
from transformers.modeling_outputs import BaseModelOutput

from onnxq.exporting import pretrained
from onnxq.exporting.pretrained import BATCH, LENGTH, PAST, SAMPLES_A_STEP
from onnxq.exporting.quiet import first_line
from onnxq.exporting.state import TracedCache
from onnxq.exporting.subject import Subject, Tensors, Trial, to_numpy
from onnxq.exporting.substitutes import substituted
from onnxq.exporting.support import check_layers, check_rehearsal, refuse
from onnxq.model.interface import ENCODED, ENCODER_MASK

_SOURCE_LENGTH = 9  # when traced; like the other traced sizes, it is no checked size
_SOURCE_AXES = {0: "batch", 1: "encoder_sequence"}
_FRAMES_A_STEP = 8  # about what makes one of an audio encoder's positions


def subjects(model: Any, source: str | None, cache: bool) -> list[Subject]:
    """The encoder, the decoder and, with a cache, the decoder with past."""
    check_layers(model)
    sources = _Sources(model, source)

    def rehearse(length: int) -> None:
        try:
            _decode(model, _target(model, BATCH, length) | sources.encoded(BATCH, length), None)
        except Exception as error:  # the model's own code
            reason = f"it does not run on {sources.name} and tokens ({first_line(error)})"
            refuse(model.config, reason)

    with substituted(model):
        check_rehearsal(model, rehearse)
        found = [_encoder_subject(model, sources), _decoder_subject(model, sources, cache)]
        return [*found, _with_past_subject(model, sources)] if cache else found


class _Sources:
    """Random inputs for the encoder."""

    def __init__(self, model: Any, source: str | None) -> None:
        self._model, self._encoder = model, model.get_encoder()
        self.name: str = getattr(self._encoder, "main_input_name", model.main_input_name)
        self._config = getattr(self._encoder, "config", model.config)
        self._is_whisper = self._config.model_type == "whisper"  # it takes 30 s, and bins first
        self.has_length = self.name != "pixel_values" and not self._is_whisper
        if self.name == "pixel_values":
            self._size = pretrained.input_image_size(self._encoder, source)

    def inputs(self, batch: int, length: int) -> Tensors:
        """Of a batch of three texts, two are padded."""
        config = self._config
        if self.name == "input_ids":
            mask = pretrained.padded_mask(length) if batch == 3 else torch.ones(batch, length)
            ids = pretrained.random_ids(config.vocab_size, batch, length)
            return {"input_ids": ids, "attention_mask": mask.long()}
        if self.name == "pixel_values":
            return pretrained.image_inputs(self._encoder, batch, self._size)
        if self.name == "input_values":
            return pretrained.waveform_inputs(self._model, batch, length * SAMPLES_A_STEP)
        if self._is_whisper:
            shape = (config.num_mel_bins, 2 * config.max_source_positions)
        else:
            shape = (length * _FRAMES_A_STEP, config.input_feat_per_channel * config.input_channels)
        sound = torch.randn((batch, *shape), generator=torch.Generator().manual_seed(length))
        return {self.name: sound.to(self._model.dtype)}

    def encode(self, inputs: Tensors) -> torch.Tensor:
        return self._encoder(**inputs, return_dict=True).last_hidden_state

    def encoded(self, batch: int, length: int) -> Tensors:
        """The decoder's inputs that come from the encoder."""
        inputs = self.inputs(batch, length)
        mask = {ENCODER_MASK: inputs["attention_mask"]} if "attention_mask" in inputs else {}
        return {ENCODED: self.encode(inputs).contiguous()} | mask

    def cases(self) -> dict[str, tuple[int, int]]:
        """The batch and length of each check."""
        return {"long input": (1, pretrained.long_text(self._model)), "batch": (3, 7)}


def _target(model: Any, batch: int, length: int) -> Tensors:
    """Without the first few tokens, since some models number positions around the padding token."""
    vocabulary = len(model.get_output_embeddings().weight)
    return {"input_ids": pretrained.random_ids(vocabulary, batch, length).clamp(min=3)}


def _decode(model: Any, inputs: Tensors, past: Tensors | None) -> Tensors:
    """The logits and, given a `past`, the whole cache. Its tensors are named like 0.decoder.key."""
    options: dict[str, Any] = {"use_cache": past is not None}
    if ENCODER_MASK in inputs:
        options["attention_mask"] = inputs[ENCODER_MASK]
    caches = {} if past is None else {side: _cache(past, side) for side in ("decoder", "encoder")}
    if caches:
        both = transformers.EncoderDecoderCache(*caches.values())
        options[pretrained.cache_argument(model)] = both
    encoded = BaseModelOutput(last_hidden_state=inputs[ENCODED])
    encoded.attention_mask = None  # Moonshine's encoder returns one
    result = model(
        decoder_input_ids=inputs["input_ids"], encoder_outputs=encoded, return_dict=True, **options
    )
    state = {
        name.replace(".", f".{side}.", 1): tensor
        for side, cache in caches.items()
        for name, tensor in cache.tensors().items()
    }
    by_layer = sorted(state.items(), key=lambda item: int(item[0].split(".")[0]))
    return {"logits": result.logits} | dict(by_layer)


def _cache(past: Tensors, side: str) -> TracedCache:
    own = f".{side}."
    return TracedCache({name.replace(own, "."): t for name, t in past.items() if own in name})


def _first_state(model: Any, inputs: Tensors) -> Tensors:
    lengths = {"decoder": inputs["input_ids"].shape[1], "encoder": inputs[ENCODED].shape[1]}
    try:
        _, *state = _decode(model, inputs, {}).items()
        is_plain = all(t.ndim == 4 and t.shape[2] == lengths[n.split(".")[1]] for n, t in state)
    except Exception:  # the model's own code, which wants a cache of another kind
        state, is_plain = [], False
    if not is_plain or not any(".encoder." in name for name, _ in state):
        reason = "its cache is not the keys and values of self- and cross-attention"
        refuse(model.config, reason, "Leave the cache out with --no-cache")
    return {name: tensor.contiguous() for name, tensor in state}


def _axes(sources: _Sources, state: Tensors, new_length: str) -> dict[str, dict[int, str]]:
    def of_source(axis: int) -> dict[int, str]:
        return {0: "batch"} | ({axis: "encoder_sequence"} if sources.has_length else {})

    axes = dict.fromkeys(("input_ids", "logits"), pretrained.TOKEN_AXES)
    axes |= {ENCODED: of_source(1), ENCODER_MASK: of_source(1)}
    for name in state:
        for stem, length in (("past_key_values", "past_sequence"), ("present", new_length)):
            axes[f"{stem}.{name}"] = of_source(2) if "encoder" in name else {0: "batch", 2: length}
    return axes


def _feeds(inputs: Tensors) -> dict[str, Any]:
    return {name: to_numpy(tensor) for name, tensor in inputs.items()}


def _encoder_subject(model: Any, sources: _Sources) -> Subject:
    inputs = sources.inputs(BATCH, _SOURCE_LENGTH)

    def call(values: list[torch.Tensor]) -> list[torch.Tensor]:
        return [sources.encode(dict(zip(inputs, values, strict=True)))]

    def trials(session: Any) -> Iterator[Trial]:
        for case, size in sources.cases().items():
            example = sources.inputs(*size)
            feeds = _feeds(example)
            real = feeds["attention_mask"] == 1 if "attention_mask" in feeds else ...
            actual, expected = session.run(None, feeds)[0], to_numpy(sources.encode(example))
            yield Trial(case, "last_hidden_state", actual[real], expected[real])

    axes = dict.fromkeys(inputs, _SOURCE_AXES if sources.has_length else {0: "batch"})
    return Subject(model, inputs, ["last_hidden_state"], call, trials, axes)


def _decoder_subject(model: Any, sources: _Sources, cache: bool) -> Subject:
    inputs = _target(model, BATCH, LENGTH) | sources.encoded(BATCH, _SOURCE_LENGTH)
    state = _first_state(model, inputs) if cache else {}
    outputs = ["logits", *(f"present.{name}" for name in state)]

    def call(values: list[torch.Tensor]) -> list[torch.Tensor]:
        named = dict(zip(inputs, values, strict=True))
        return list(_decode(model, named, {} if cache else None).values())

    def trials(session: Any) -> Iterator[Trial]:
        for case, (batch, length) in sources.cases().items():
            example = _target(model, batch, 1 if batch == 1 else 6) | sources.encoded(batch, length)
            results = zip(
                session.run(None, _feeds(example)), call([*example.values()]), strict=True
            )
            for name, (actual, expected) in zip(outputs, results, strict=True):
                yield Trial(case, name, actual, to_numpy(expected))

    return Subject(model, inputs, outputs, call, trials, _axes(sources, state, "sequence"))


def _with_past_subject(model: Any, sources: _Sources) -> Subject:
    """The encoder's cache comes in at every step, and never goes out again."""
    encoded = sources.encoded(BATCH, _SOURCE_LENGTH)
    state = _first_state(model, _target(model, BATCH, PAST) | encoded)
    hidden = encoded.pop(ENCODED)
    width, dtype = hidden.shape[2], hidden.dtype
    growing = [name for name in state if ".decoder." in name]
    crossed = next(name for name in state if name not in growing)
    tokens = _target(model, BATCH, LENGTH) | encoded

    def call(values: list[torch.Tensor]) -> list[torch.Tensor]:
        past = dict(zip(state, values[len(tokens) :], strict=True))
        batch, _, length, _ = past[crossed].shape
        stand_in = torch.zeros(batch, length, width, dtype=dtype)  # only its shape is read
        result = _decode(model, dict(zip(tokens, values, strict=False)) | {ENCODED: stand_in}, past)
        return [result[name] for name in ("logits", *growing)]

    def trials(session: Any) -> Iterator[Trial]:
        """torch reads the whole text at once, so no cache code is checked against itself."""
        for batch, length in sources.cases().values():
            ids, read = _target(model, batch, length)["input_ids"], sources.encoded(batch, length)
            expected = to_numpy(_decode(model, {"input_ids": ids} | read, None)["logits"])
            past = _first_state(model, {"input_ids": ids[:, :1]} | read)
            feeds = _feeds({name: read[name] for name in encoded} | _as_pasts(past))
            for case, new in (("cached step", slice(1, 2)), ("long step", slice(2, None))):
                logits, *presents = session.run(None, feeds | {"input_ids": to_numpy(ids[:, new])})
                feeds |= _as_pasts(dict(zip(growing, presents, strict=True)))
                yield Trial(case, "logits", logits, expected[:, new])

    outputs = ["logits", *(f"present.{name}" for name in growing)]
    axes = _axes(sources, state, "total_sequence")
    return Subject(model, tokens | _as_pasts(state), outputs, call, trials, axes)


def _as_pasts(state: dict[str, Any]) -> dict[str, Any]:
    return {f"past_key_values.{name}": value for name, value in state.items()}

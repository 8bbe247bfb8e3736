"""Samples for one graph of an encoder-decoder, from the text, audio or images that it reads."""

from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from onnxq.data.arrays import array_samples
from onnxq.data.examples import example_samples
from onnxq.data.images import ImageSamples
from onnxq.data.npz import open_npz
from onnxq.data.recordings import audio_samples, reads_audio
from onnxq.errors import InputError
from onnxq.files import PathLike
from onnxq.generation.answers import (
    Answer,
    answer,
    decoder_samples,
    is_decoder,
    longest_source,
    sources,
)
from onnxq.generation.encoder_decoder import EncoderDecoderWriter
from onnxq.graph import Model, load
from onnxq.model.bundle import ENCODER, graphs_beside
from onnxq.model.interface import ENCODED, IDS, Interface, Sample
from onnxq.terminal import progress

_ENCODER_ROWS = 16384
_DECODER_ROWS = 4096  # fewer, since each has to be written first
_TEXTS_CONSIDERED = 8192
_MOST_SAMPLES = 1024
_MOST_BYTES = 1 << 28
_ANSWERS_A_TEXT = 4


def encoder_decoder_samples(
    model: Model,
    source: PathLike,
    needed: int,
    tokenizer: PathLike | None,
    seed: int,
    check_only: bool,
    provider: str = "cpu",
) -> list[Sample] | None:
    """None if `model` is no graph of such a folder, or can read `source` as any model does."""
    graphs = graphs_beside(model.path) if model.path else None
    if graphs is None:
        return None
    interface = Interface(model.proto.graph)
    if source == "self":
        raise InputError("an encoder-decoder needs inputs: give --calibration text or audio")
    if is_decoder(interface):
        if _is_npz(source) and ENCODED in open_npz(source):
            return None
    elif _is_npz(source) or not interface.tokens:
        return None

    writer = EncoderDecoderWriter(graphs, tokenizer=tokenizer, provider=provider)
    encoder = Interface(load(graphs[ENCODER]).proto.graph)
    inputs = _encoder_samples(source, encoder, writer, graphs[ENCODER], seed)
    if check_only:
        return list(islice(inputs, 1))
    if not is_decoder(interface):
        return _enough(inputs, max(_ENCODER_ROWS, needed))
    answers = _answers(writer, sources(writer, inputs), bool(encoder.tokens), seed)
    return _enough(decoder_samples(writer, interface, answers), max(_DECODER_ROWS, needed))


def _is_npz(source: PathLike) -> bool:
    return Path(source).suffix.lower() == ".npz"


def _encoder_samples(
    source: PathLike, encoder: Interface, writer: EncoderDecoderWriter, place: Path, seed: int
) -> Iterable[Sample]:
    if _is_npz(source):
        return array_samples(source, encoder)
    if reads_audio(encoder):
        return audio_samples(source, encoder, [place], seed)
    if not encoder.tokens:
        return ImageSamples(source, encoder, [place], seed)
    texts = example_samples(source, writer.prompts.tokenizer, longest_source(writer), encoder)
    samples = list(islice(texts, _TEXTS_CONSIDERED))
    if not samples:
        raise InputError(f"{source} holds no text to calibrate on")
    return [samples[index] for index in np.random.default_rng(seed).permutation(len(samples))]


def _answers(
    writer: EncoderDecoderWriter, inputs: Iterator[np.ndarray], is_text: bool, seed: int
) -> Iterator[Answer]:
    """Speech has one right transcript, but a text can be answered again in other words."""
    if not is_text:
        return (answer(writer, source) for source in inputs)
    random = np.random.default_rng(seed)
    texts = list(inputs) * _ANSWERS_A_TEXT
    return (answer(writer, text, int(random.integers(1 << 32))) for text in texts)


def _enough(samples: Iterable[Sample], wanted: int) -> list[Sample]:
    """The first samples that hold `wanted` tokens, or as many as time and memory allow."""
    chosen, tokens = [], 0
    sizes: dict[int, int] = {}  # by array, as steps share the encoder's cache
    with progress("Preparing the calibration data", wanted) as advance:
        for sample in islice(samples, _MOST_SAMPLES):
            chosen.append(sample)
            sizes |= {id(array): array.nbytes for array in sample.values()}
            tokens += (count := sample[IDS].size)
            advance(count)
            if tokens >= wanted or sum(sizes.values()) > _MOST_BYTES:
                break
    if not chosen:
        raise InputError("the model ends its answer to all of the calibration data at once")
    return chosen

"""Compare two encoder-decoders' folders, each as one model.

The reference answers each input. The candidate is scored on that answer, a token at a time through
its caches, and then writes its own.
"""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from onnxq.comparison.error_rates import TextTotals
from onnxq.comparison.limits import Limits
from onnxq.comparison.outputs import OutputTotals
from onnxq.comparison.samples import Data, counted, encoder_samples
from onnxq.comparison.verdict import is_same_model
from onnxq.data.recordings import audio_clips
from onnxq.data.text import read_records
from onnxq.decoding.encoder_decoder import Decoding
from onnxq.errors import CheckFailed, InputError
from onnxq.generation.answers import Answer, answer, sources
from onnxq.generation.encoder_decoder import EncoderDecoderWriter
from onnxq.graph import Model, load
from onnxq.model.bundle import DECODER, ENCODER, Graphs
from onnxq.model.interface import ENCODED
from onnxq.terminal import progress

_EXAMPLES = 32


def load_graphs(graphs: Graphs) -> dict[str, Model]:
    return {role: load(path) for role, path in graphs.items()}


def compare_folders(
    reference: Graphs, candidate: Graphs, data: Data, limits: Limits, provider: str
) -> dict[str, Any]:
    limits.check_model(("cosine", "kl", "top1_agreement", "word_error_rate"))
    places = [candidate[ENCODER], reference[ENCODER]]
    tokenizer = data.tokenizer_place(places)
    ours, theirs = (
        EncoderDecoderWriter(graphs, tokenizer=tokenizer, provider=provider)
        for graphs in (reference, candidate)
    )
    if ours.model.source_port.name != theirs.model.source_port.name:
        names = (writer.model.source_port.name for writer in (ours, theirs))
        raise InputError("the reference reads {}, and the candidate {}".format(*names))
    inputs, count = counted(_inputs(data, ours, places), data.count(_EXAMPLES))

    totals, texts = OutputTotals(theirs.model.interfaces[DECODER]), TextTotals()
    with progress("Comparing", count or 1) as advance:
        for source, transcript in islice(inputs, count or None):
            expected = answer(ours, source)
            actual = _scores(theirs, expected._replace(encoded=theirs.model.encode(source)))
            totals.add({}, _scores(ours, expected), actual)
            texts.add(_text(ours, expected), _own_text(theirs, source), transcript)
            advance(1 if count else 0)
    if not totals.samples:
        raise InputError(f"{data.text or 'the data'} holds no text to compare on")

    models = load_graphs(reference), load_graphs(candidate)
    result = {
        "reference": str(reference[ENCODER].parent),
        "candidate": str(candidate[ENCODER].parent),
        "reference_bytes": _size(models[0]),
        "candidate_bytes": _size(models[1]),
        "data": data.kind,
        "more_examples": data.kind != "random" and next(inputs, None) is not None,
        "cache": None,
        **totals.figures(),
        "task": "encoder-decoder",
        "task_output": "logits",
        **texts.figures(),
    }
    failures = limits.broken(result)
    if all(
        is_same_model(models[0][role], models[1][role]) for role in reference.keys() & candidate
    ):
        failures = ["both sides are the same model: name the quantized folder as the candidate"]
    return result | {"passed": not failures, "failures": failures}


def _inputs(
    data: Data, writer: EncoderDecoderWriter, places: list[Path]
) -> Iterator[tuple[np.ndarray, str | None]]:
    """What the encoder reads, and what is truly said in it if that is known."""
    if data.audio is None:
        yield from ((each, None) for each in sources(writer, encoder_samples(data, writer, places)))
        return
    for sample, file in audio_clips(
        data.audio, writer.model.interfaces[ENCODER], places, data.seed
    ):
        (source,) = sources(writer, [sample])
        yield source, None if file is None else " ".join(line for (line,) in read_records(file))


def _scores(writer: EncoderDecoderWriter, text: Answer) -> dict[str, np.ndarray]:
    """The logits for each token of `text`, by the steps that `generate` takes."""
    decoding = Decoding(writer.model, text.encoded)
    logits = [decoding.step([text.opening])[:, -1:]]
    logits += [decoding.step([text.tokens[:-1]])] if text.tokens[:-1] else []
    return {"logits": np.concatenate(logits, axis=1), ENCODED: text.encoded[ENCODED]}


def _text(writer: EncoderDecoderWriter, text: Answer) -> str:
    return writer.prompts.tokenizer.decode([t for t in text.tokens if t not in writer.ends])


def _own_text(writer: EncoderDecoderWriter, source: np.ndarray) -> str:
    try:
        return _text(writer, answer(writer, source))
    except CheckFailed:  # its logits are NaN, so it writes nothing
        return ""


def _size(models: dict[str, Model]) -> int:
    """Graphs may share a data file."""
    return sum(
        file.stat().st_size for file in {f for model in models.values() for f in model.files}
    )

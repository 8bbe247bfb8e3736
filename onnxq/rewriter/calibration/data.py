"""From `--calibration` to samples."""

import math
import os
from collections.abc import Callable, Iterable
from itertools import islice
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from onnxq.data.arrays import ArraySamples, array_samples
from onnxq.data.text import read_documents
from onnxq.data.tokenizer import find_tokenizer, load_tokenizer
from onnxq.data.windows import added_tokens, longest_window, token_samples, token_windows
from onnxq.errors import InputError
from onnxq.graph import Model, find_weights
from onnxq.rewriter.calibration.inputs import image_samples, paired_samples
from onnxq.rewriter.calibration.judging import ROWS_PER_CHANNEL
from onnxq.rewriter.calibration.sampling import sample_tokens
from onnxq.rewriter.calibration.stages import Stage, find_stages
from onnxq.running.interface import IDS, MASK, Interface, Sample
from onnxq.running.probing.pieces import Values, cut_graph, run_through
from onnxq.running.task import reads_images

FilePath = str | os.PathLike[str]

_TOKENS = 16384
_SAMPLED_TOKENS = 12288
_WINDOWS_CONSIDERED = 8192  # a larger file is not read to its end
_STAGES_A_PIECE = 8
_MOST_ARRAY_BYTES = 1 << 28
_LEAST_REAL_SHARE = 1 / 16  # of tokens that are not padding; bounds the memory that padding takes


def load_samples(
    model: Model,
    source: FilePath,
    *,
    tokenizer: FilePath | None = None,
    seed: int = 0,
    check_only: bool = False,
) -> list[Sample]:
    """Samples from text, records, arrays or images, or from the model itself if `source` is "self".

    With `check_only` the model is spared writing its text.
    """
    interface = Interface(model.proto.graph)
    uses = (use for weight in find_weights(model) if not weight.reason for use in weight.uses)
    stages = find_stages(model, uses)
    needed = ROWS_PER_CHANNEL * max((stage.uses[0].k for stage in stages), default=0)
    seed %= 1 << 64
    if Path(source).suffix.lower() == ".npz":
        samples = array_samples(source, interface)
        rows = _rows_a_sample(model, interface, stages, samples)
        return _chosen_samples(samples, math.ceil(max(_TOKENS, needed) / rows), seed)
    is_self = source == "self"
    if not is_self and not os.path.exists(source):
        raise InputError(f"{source}: no such calibration file (the other choice is 'self')")
    if not is_self and reads_images(interface):
        return image_samples(
            model,
            source,
            lambda sample: _rows_a_sample(model, interface, stages, [sample]),
            max(_TOKENS, needed),
            seed,
        )
    interface.text_inputs()
    encoder = _tokenizer(model, tokenizer, required=not is_self)
    run = _runner(model, interface, stages)
    if is_self and not interface.is_causal(run):
        raise InputError(
            "only a causal language model can sample its own text; "
            "give --calibration a text, .jsonl or .npz file"
        )
    if is_self and check_only:
        return []
    length = longest_window(interface, run)
    wanted = max(_SAMPLED_TOKENS if is_self else _TOKENS, needed)
    if is_self:
        prefix = added_tokens(encoder)[0] if encoder else []
        tokens = sample_tokens(model, run, prefix, wanted, length, seed)
        # Joining the texts shows calibration the later positions too.
        windows = np.split(tokens, range(length, len(tokens), length))
    else:
        assert encoder is not None
        if pairs := paired_samples(source, encoder, length, interface, run, wanted, seed):
            return pairs
        windows = _chosen_windows(source, encoder, length, wanted, seed)
    return list(token_samples(windows, interface))


def _tokenizer(model: Model, named: FilePath | None, *, required: bool) -> Tokenizer | None:
    if place := named or model.path:
        return (load_tokenizer if required or named else find_tokenizer)(place)
    if required:
        raise InputError("calibrating a model in memory on text needs --tokenizer")
    return None


def _runner(model: Model, interface: Interface, stages: list[Stage]) -> Callable[[Sample], Values]:
    """A way to run the model without loading all of it."""
    stops = [[stage.input] for stage in stages[::_STAGES_A_PIECE]]
    results = [tensor for tensor in model.graph.outputs if tensor.name in interface.results]
    pieces = cut_graph(model, [*stops, results])

    def run(sample: Sample) -> Values:
        outputs = run_through(pieces, interface.feeds(sample), close=True)
        return {name: value for name, value in outputs.items() if isinstance(value, np.ndarray)}

    return run


def _rows_a_sample(
    model: Model, interface: Interface, stages: list[Stage], samples: Iterable[Sample]
) -> float:
    """The most rows that a product meets in a sample, which only a run tells of images."""
    if IDS in (first := next(iter(samples))):
        masks = [sample.get(MASK, np.ones(1)) != 0 for sample in islice(samples, 16)]
        return first[IDS].size * max(float(np.mean(masks)), _LEAST_REAL_SHARE)
    values: Values = interface.feeds(first)
    pieces, most = cut_graph(model, [[stage.input] for stage in stages]), 1
    for stage, piece in zip(stages, pieces, strict=True):
        values = run_through([piece], values, close=True)
        most = max(most, len(stage.rows(values, first)))
    return most


def _chosen_samples(samples: ArraySamples, wanted: int, seed: int) -> list[Sample]:
    """Samples from all over the file. They are read in its order, and returned shuffled."""
    size = sum(array.nbytes for array in samples[0].values())
    count = min(wanted, len(samples), -(-_MOST_ARRAY_BYTES // max(size, 1)))
    chosen = np.random.default_rng(seed).choice(len(samples), count, replace=False)
    read = {index: samples[index] for index in sorted(chosen)}
    return [read[index] for index in chosen]


def _chosen_windows(
    path: FilePath, tokenizer: Tokenizer, length: int, wanted: int, seed: int
) -> list[np.ndarray]:
    """Windows from all over the file, since its first pages have one subject."""
    documents = read_documents(path, blank_lines=False)
    cut = token_windows(documents, tokenizer, length, special_tokens=True)
    windows = list(islice(cut, _WINDOWS_CONSIDERED))
    if not windows:
        raise InputError(f"{path} holds no text to calibrate on")
    order = np.random.default_rng(seed).permutation(len(windows))
    totals = np.cumsum([len(windows[index]) for index in order])
    return [windows[index] for index in order[: np.searchsorted(totals, wanted) + 1]]

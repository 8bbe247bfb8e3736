"""How much of `--calibration` is used, and which parts of it."""

import math
import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from onnxq.analysis.weights import find_weights
from onnxq.data.answers import is_decoder
from onnxq.data.arrays import ArraySamples
from onnxq.data.parts import Part
from onnxq.data.sources import Data, Run, Samples, kind_of, open_samples
from onnxq.data.windows import added_tokens, longest_window, token_samples
from onnxq.errors import InputError, warn
from onnxq.files import PathLike
from onnxq.graph import Model
from onnxq.model.bundle import MODEL, Bundle, graphs_beside, open_bundle
from onnxq.model.interface import IDS, MASK, Interface, Sample
from onnxq.model.tokenizer import find_tokenizer, load_tokenizer
from onnxq.rewriter.calibration.judging import ROWS_PER_CHANNEL
from onnxq.rewriter.calibration.own_text import sample_tokens
from onnxq.rewriter.calibration.stages import Stage, find_stages, operand
from onnxq.rewriter.journal import Journal
from onnxq.running.probing.pieces import Values, cut_graph, run_through
from onnxq.terminal import progress

_TOKENS = 16384
_SAMPLED_TOKENS = 12288
_ANSWERED_TOKENS = 4096  # for a decoder; fewer, since each has to be written first
_OWN_SHARE = 3 / 8  # tokens of the model's own text, for each of the user's
_MOST_WEIGHTS_TO_BLEND = 1.5e9  # by default, since the model must be loaded whole to write
_TEXTS_CONSIDERED, _PAIRS_CONSIDERED = 8192, 4096  # a larger file is not read to its end
# A Conv meets enough rows in one image, but all of one scene. A short clip is mostly silence.
_FEWEST = {"image": 32, "clip": 16}
_STAGES_A_PIECE = 8
_MOST_DECODER_SAMPLES, _MOST_BYTES = 1024, 1 << 28
_LEAST_REAL_SHARE = 1 / 16  # of tokens that are not padding; bounds the memory that padding takes


def load_samples(
    model: Model,
    source: PathLike,
    *,
    tokenizer: PathLike | None = None,
    seed: int = 0,
    check_only: bool = False,
    blend: bool | None = None,
    provider: str = "cpu",
    journal: Journal | None = None,
    part: Part = "all",
) -> list[Sample]:
    """The samples to fit `model` to: from a file or folder, or its own text if `source` is "self".

    With `check_only` the model is spared writing any text.
    """
    interface, journal, seed = Interface(model.proto.graph), journal or Journal(), seed % (1 << 64)
    stages, run = _stages(model), piecewise_runner(model, provider)
    needed = ROWS_PER_CHANNEL * max((stage.uses[0].k for stage in stages), default=0)
    bundle = Bundle({MODEL: model}, model.path)
    if model.path and graphs_beside(model.path):
        bundle = open_bundle(model.path, whole=True)

    def own_windows(length: int, count: int) -> list[np.ndarray]:
        prefix = _text_prefix(model, tokenizer)
        write = partial(sample_tokens, model, run, prefix, count, length, seed, provider)
        tokens = journal.array("text", write)
        # Joining the texts shows calibration the later positions too.
        return np.split(tokens, range(length, len(tokens), length))

    if source == "self" and not bundle.is_vision_language:
        _check_writes_text(bundle, interface, run)
        if check_only:
            return []
        windows = own_windows(longest_window(interface, run), max(_SAMPLED_TOKENS, needed))
        return list(token_samples(windows, interface))
    if source != "self" and not os.path.exists(source):
        raise InputError(f"{source}: no such calibration file (the other choice is 'self')")
    kind = "random" if source == "self" else kind_of(source, bundle)  # made-up images, then
    data = Data(kind, source, tokenizer, seed=seed, part=part, brief=True)
    samples = open_samples(data, bundle, interface, run, provider=provider, calibrating=True)
    wanted = max(_TOKENS, needed)

    if samples.is_answered:
        items = _shuffled(samples, seed) if samples.unit == "line" else iter(samples.items)
        if check_only:
            return [next(items)]
        return _take_tokens(samples.feed(items), max(_ANSWERED_TOKENS, needed))
    if samples.unit == "prompt":  # for a vision encoder, or the embedding beside it
        return list(islice(samples, 1 if check_only or interface.tokens else _FEWEST["image"]))
    if samples.unit == "line":
        return _take_tokens(_shuffled(samples, seed), wanted)
    rows_a_sample = partial(_rows_a_sample, model, interface, stages, provider)
    if isinstance(samples.items, ArraySamples):
        return _take_arrays(samples.items, math.ceil(wanted / rows_a_sample(samples)), seed)
    if samples.unit in _FEWEST:
        rest = iter(samples)
        first = next(rest)
        batch = len(next(iter(first.values())))
        # A convolutional network's one MatMul meets a single row an image, so bytes count too.
        affordable = _MOST_BYTES / sum(array.nbytes for array in first.values())
        enough = min(wanted / rows_a_sample([first]), affordable)
        count = math.ceil(max(enough, _FEWEST[samples.unit] / batch))
        return [first, *islice(rest, count - 1)]

    blends = samples.is_causal and blend is not False and not check_only
    if blends and not blend and _weight_count(stages) > _MOST_WEIGHTS_TO_BLEND:
        journal.note("--blend would add the model's own text, but has to load all of the model.")
        blends = False
    if blends:
        wanted = max(_TOKENS, math.ceil(wanted / (1 + _OWN_SHARE)))
    windows = list(_shuffled(samples, seed))
    count = int(np.searchsorted(np.cumsum([len(window) for window in windows]), wanted)) + 1
    chosen = windows[:count]
    if blends:
        list(samples.feed(chosen))  # refuse the wrong tokenizer before the slow work
        chosen = _blended(chosen, partial(own_windows, samples.window_length), journal)
    return list(samples.feed(chosen))


def _stages(model: Model) -> list[Stage]:
    weights = (weight for weight in find_weights(model) if not weight.reason)
    return find_stages(model, (use for weight in weights for use in weight.uses))


def _check_writes_text(bundle: Bundle, interface: Interface, run: Run) -> None:
    if not bundle.is_single:
        raise InputError("an encoder-decoder needs inputs: give --calibration text or audio")
    interface.text_inputs()
    if not interface.is_causal(run):
        raise InputError(
            "only a causal language model can sample its own text; "
            "give --calibration a text, .jsonl or .npz file"
        )


def _text_prefix(model: Model, named: PathLike | None) -> list[int]:
    """The tokens that begin each text, if there is a tokenizer to say."""
    tokenizer = load_tokenizer(named) if named else model.path and find_tokenizer(model.path)
    return added_tokens(tokenizer)[0] if tokenizer else []


def _weight_count(stages: list[Stage]) -> int:
    return sum(use.n * use.k for stage in stages for use in stage.uses)


def _blended(
    given: list[np.ndarray], own_windows: Callable[[int], list[np.ndarray]], journal: Journal
) -> list[np.ndarray]:
    """The model's own text stands for all that it knows, so the fit suits more than one domain."""
    count = sum(map(len, given))
    try:
        own = own_windows(math.ceil(_OWN_SHARE * count))
    except InputError as error:
        warn(f"calibrating on your text alone, since the model cannot write its own: {error}")
        return given
    journal.note(
        f"Added {sum(map(len, own)):,} tokens of the model's own text to {count:,} of yours. "
        "To fit yours alone: --no-blend"
    )
    # Evenly mixed, because runs of them serve as held-out data and as probes.
    places = np.concatenate([np.linspace(0, 1, len(part), endpoint=False) for part in (given, own)])
    windows = given + own
    return [windows[index] for index in np.argsort(places, kind="stable")]


def piecewise_runner(model: Model, provider: str = "cpu") -> Run:
    """A way to run the model without loading all of it."""
    interface, stages = Interface(model.proto.graph), _stages(model)
    stops = [[stage.input] for stage in stages[::_STAGES_A_PIECE]]
    results = [tensor for tensor in model.graph.outputs if tensor.name in interface.results]
    # These are then read where they are mapped, and not copied into each new session.
    weights = {operand(use) for stage in stages for use in stage.uses}
    pieces = cut_graph(model, [*stops, results], weights, provider)

    def run(sample: Sample) -> dict[str, np.ndarray]:
        outputs = run_through(pieces, interface.feeds(sample), close=True)
        return {name: value for name, value in outputs.items() if isinstance(value, np.ndarray)}

    return run


def _rows_a_sample(
    model: Model,
    interface: Interface,
    stages: list[Stage],
    provider: str,
    samples: Iterable[Sample],
) -> float:
    """The most rows that a MatMul meets in a sample, which only a run tells of images."""
    if IDS in (first := next(iter(samples))):
        masks = [sample.get(MASK, np.ones(1)) != 0 for sample in islice(samples, 16)]
        return first[IDS].size * max(float(np.mean(masks)), _LEAST_REAL_SHARE)
    values: Values = interface.feeds(first)
    pieces, most = cut_graph(model, [[stage.input] for stage in stages], provider=provider), 1
    for stage, piece in zip(stages, pieces, strict=True):
        values = run_through([piece], values, close=True)
        most = max(most, len(stage.rows(values, first)))
    return most


def _shuffled(samples: Samples, seed: int) -> Iterator[Any]:
    """Windows or lines from all over the file, since its first pages have one subject."""
    items = list(islice(samples.items, _PAIRS_CONSIDERED if samples.task else _TEXTS_CONSIDERED))
    return (items[index] for index in np.random.default_rng(seed).permutation(len(items)))


def _take_tokens(samples: Iterator[Sample], wanted: int) -> list[Sample]:
    """The first samples that hold `wanted` tokens, or as many as memory allows."""
    chosen, tokens, size = [], 0, 0
    counted: set[int] = set()  # arrays, as a decoder's steps share the encoder's KV cache
    with progress("Preparing the calibration data", wanted) as advance:
        for sample in samples:
            chosen.append(sample)
            size += sum(array.nbytes for array in sample.values() if id(array) not in counted)
            counted.update(map(id, sample.values()))
            count = int(np.count_nonzero(sample[MASK])) if MASK in sample else sample[IDS].size
            tokens += count
            advance(count)
            has_most = is_decoder(sample) and len(chosen) == _MOST_DECODER_SAMPLES
            if tokens >= wanted or size > _MOST_BYTES or has_most:
                break
    if not chosen:
        raise InputError("the model ends its answer to all of the calibration data at once")
    return chosen


def _take_arrays(samples: ArraySamples, wanted: int, seed: int) -> list[Sample]:
    """Samples from all over the file. They are read in its order, and returned shuffled."""
    size = sum(array.nbytes for array in samples[0].values())
    count = min(wanted, len(samples), math.ceil(_MOST_BYTES / max(size, 1)))
    chosen = np.random.default_rng(seed).choice(len(samples), count, replace=False)
    read = {index: samples[index] for index in sorted(chosen)}
    return [read[index] for index in chosen]

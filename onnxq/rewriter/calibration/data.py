"""From `--calibration` to samples."""

import math
import os
from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from onnxq.data.arrays import ArraySamples, array_samples
from onnxq.data.text import read_documents
from onnxq.data.windows import added_tokens, longest_window, token_samples, token_windows
from onnxq.errors import InputError, warn
from onnxq.files import PathLike
from onnxq.graph import Model, find_weights
from onnxq.model.interface import IDS, MASK, Interface, Sample
from onnxq.model.tokenizer import find_tokenizer, load_tokenizer
from onnxq.rewriter.calibration.encoder_decoder import encoder_decoder_samples
from onnxq.rewriter.calibration.inputs import media_samples, paired_samples, reads_media
from onnxq.rewriter.calibration.judging import ROWS_PER_CHANNEL
from onnxq.rewriter.calibration.own_text import sample_tokens
from onnxq.rewriter.calibration.stages import Stage, find_stages, operand
from onnxq.rewriter.journal import Journal
from onnxq.running.probing.pieces import Values, cut_graph, run_through

_TOKENS = 16384
_SAMPLED_TOKENS = 12288
_OWN_SHARE = 3 / 8  # tokens of the model's own text, for each of the user's
_MOST_WEIGHTS_TO_BLEND = 1.5e9  # by default, since the model must be loaded whole to write
_WINDOWS_CONSIDERED = 8192  # a larger file is not read to its end
_STAGES_A_PIECE = 8
_MOST_ARRAY_BYTES = 1 << 28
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
) -> list[Sample]:
    """Samples from text, records, arrays or images, or from the model itself if `source` is "self".

    With `check_only` the model is spared writing its text.
    """
    interface, journal = Interface(model.proto.graph), journal or Journal()
    uses = (use for weight in find_weights(model) if not weight.reason for use in weight.uses)
    stages = find_stages(model, uses)
    needed = ROWS_PER_CHANNEL * max((stage.uses[0].k for stage in stages), default=0)
    seed %= 1 << 64
    if answered := encoder_decoder_samples(
        model, source, needed, tokenizer, seed, check_only, provider
    ):
        return answered
    if Path(source).suffix.lower() == ".npz":
        samples = array_samples(source, interface)
        rows = _rows_a_sample(model, interface, stages, samples, provider)
        return _chosen_samples(samples, math.ceil(max(_TOKENS, needed) / rows), seed)
    is_self = source == "self"
    if not is_self and not os.path.exists(source):
        raise InputError(f"{source}: no such calibration file (the other choice is 'self')")
    if not is_self and reads_media(interface):
        return media_samples(
            model,
            source,
            lambda sample: _rows_a_sample(model, interface, stages, [sample], provider),
            max(_TOKENS, needed),
            seed,
        )
    interface.text_inputs()
    encoder = _tokenizer(model, tokenizer, required=not is_self)
    run = _runner(model, interface, stages, provider)
    if is_self and not interface.is_causal(run):
        raise InputError(
            "only a causal language model can sample its own text; "
            "give --calibration a text, .jsonl or .npz file"
        )
    if is_self and check_only:
        return []
    length = longest_window(interface, run)
    wanted = max(_SAMPLED_TOKENS if is_self else _TOKENS, needed)

    def own_windows(count: int) -> list[np.ndarray]:
        prefix = added_tokens(encoder)[0] if encoder else []
        write = partial(sample_tokens, model, run, prefix, count, length, seed, provider)
        tokens = journal.array("text", write)
        # Joining the texts shows calibration the later positions too.
        return np.split(tokens, range(length, len(tokens), length))

    if is_self:
        return list(token_samples(own_windows(wanted), interface))
    assert encoder is not None
    if pairs := paired_samples(source, encoder, length, interface, run, wanted, seed):
        return pairs
    blends = blend is not False and not check_only and interface.is_causal(run)
    if blends and not blend and _weight_count(stages) > _MOST_WEIGHTS_TO_BLEND:
        journal.note("--blend would add the model's own text, but has to load all of the model.")
        blends = False
    if blends:
        wanted = max(_TOKENS, math.ceil(wanted / (1 + _OWN_SHARE)))
    windows = _chosen_windows(source, encoder, length, wanted, seed)
    if blends:
        list(token_samples(windows, interface))  # refuse the wrong tokenizer before the slow work
        windows = _blended(windows, own_windows, journal)
    return list(token_samples(windows, interface))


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


def _tokenizer(model: Model, named: PathLike | None, *, required: bool) -> Tokenizer | None:
    if place := named or model.path:
        return (load_tokenizer if required or named else find_tokenizer)(place)
    if required:
        raise InputError("calibrating a model in memory on text needs --tokenizer")
    return None


def _runner(
    model: Model, interface: Interface, stages: list[Stage], provider: str
) -> Callable[[Sample], Values]:
    """A way to run the model without loading all of it."""
    stops = [[stage.input] for stage in stages[::_STAGES_A_PIECE]]
    results = [tensor for tensor in model.graph.outputs if tensor.name in interface.results]
    # These are then read where they are mapped, and not copied into each new session.
    weights = {operand(use) for stage in stages for use in stage.uses}
    pieces = cut_graph(model, [*stops, results], weights, provider)

    def run(sample: Sample) -> Values:
        outputs = run_through(pieces, interface.feeds(sample), close=True)
        return {name: value for name, value in outputs.items() if isinstance(value, np.ndarray)}

    return run


def _rows_a_sample(
    model: Model,
    interface: Interface,
    stages: list[Stage],
    samples: Iterable[Sample],
    provider: str,
) -> float:
    """The most rows that a product meets in a sample, which only a run tells of images."""
    if IDS in (first := next(iter(samples))):
        masks = [sample.get(MASK, np.ones(1)) != 0 for sample in islice(samples, 16)]
        return first[IDS].size * max(float(np.mean(masks)), _LEAST_REAL_SHARE)
    values: Values = interface.feeds(first)
    pieces, most = cut_graph(model, [[stage.input] for stage in stages], provider=provider), 1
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
    path: PathLike, tokenizer: Tokenizer, length: int, wanted: int, seed: int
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

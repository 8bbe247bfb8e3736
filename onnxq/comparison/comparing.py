"""`onnxq.compare`: choose the samples, run both models on them, and judge the result."""

import os
from collections.abc import Iterator, Sequence, Sized
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from onnxq.comparison.by_site import BundleSites
from onnxq.comparison.html_report import report_page
from onnxq.comparison.limits import Limits
from onnxq.comparison.measuring import open_pair
from onnxq.comparison.runners import is_torch_source
from onnxq.comparison.verdict import missing_evidence
from onnxq.data.arrays import Arrays
from onnxq.data.image_prompts import holds_images
from onnxq.data.listing import visible_files
from onnxq.data.sources import Data, Samples, open_samples
from onnxq.errors import InputError, warn
from onnxq.files import PathLike, check_outputs, write_file
from onnxq.graph import ModelSource
from onnxq.model.bundle import MODEL, Bundle, open_bundle
from onnxq.model.config_files import own_files
from onnxq.model.vision_language import FEATURES
from onnxq.terminal import progress

_WINDOWS = 8
_EXAMPLES = 200  # enough for neighbours and ranks to mean something
_ANSWERS = 32
_IMAGE_PROMPTS = 8  # one photo may be as much work as all of those


def compare(
    reference: ModelSource,
    candidate: ModelSource,
    *,
    text: PathLike | None = None,
    inputs: Arrays | None = None,
    images: PathLike | None = None,
    audio: PathLike | None = None,
    windows: int | None = None,
    window_length: int | None = None,
    tokenizer: PathLike | None = None,
    seed: int = 0,
    provider: str = "cpu",
    cache: str | None = None,
    task: str = "auto",
    pooling: str | None = None,
    max_kl: float | None = None,
    min_cosine: float | None = None,
    min_pooled_cosine: float | None = None,
    min_neighbour_overlap: float | None = None,
    min_agreement: float | None = None,
    min_rank_correlation: float | None = None,
    max_word_error_rate: float | None = None,
    by_site: bool = False,
    html: PathLike | None = None,
) -> dict[str, Any]:
    """Run both models on `text`, named `inputs`, `images` or `audio`, or else on random inputs.

    A vision-language model takes both: `text` then holds the prompts that go with the `images`.
    `reference` may also be a Hugging Face id or folder. A broken limit raises nothing, nor does a
    run that measured nothing: the result has `passed` false, and says why in `failures`.
    """
    questions, text = (None, text) if images is None else (text, None)
    kind, source = _named_data(text=text, inputs=inputs, images=images, audio=audio)
    data = Data(kind, source, tokenizer, window_length, seed, task, pooling, questions=questions)
    if windows is not None and windows < 0:
        raise InputError(f"--windows must be 0 (all) or more; got {windows}")
    limits = Limits(
        max_kl=max_kl,
        min_cosine=min_cosine,
        min_pooled_cosine=min_pooled_cosine,
        min_neighbour_overlap=min_neighbour_overlap,
        min_agreement=min_agreement,
        min_rank_correlation=min_rank_correlation,
        max_word_error_rate=max_word_error_rate,
    )
    whole, original = (None, None) if is_torch_source(reference) else _open_reference(reference)
    original_file = original.entry.path if original else None
    quantized = open_bundle(candidate, rewritten=True, other_than=original_file)
    _check_options_apply(data, quantized, whole or quantized)
    if html is not None:
        _check_writable(Path(html), [quantized, whole or quantized], data)
    if (by_site or html is not None) and original is None:
        raise InputError("--by-site and --html need the ONNX file that was rewritten as REFERENCE")

    paths = quantized.entry.path, original_file if original else str(reference)
    places = [path for path in paths if path]
    answering_tokenizer = None if quantized.is_single else data.tokenizer_place(places)
    pair = open_pair(original or str(reference), quantized, provider, cache, answering_tokenizer)
    sites = BundleSites(original, quantized, provider) if original and (by_site or html) else None
    if kind == "random":  # which shows only gross faults, so it should not take long
        data = replace(data, brief=True)
    samples = open_samples(
        data, whole or quantized, pair.interface, pair.run, places=places, provider=provider
    )
    count = _count(windows, samples, quantized)
    has_examples = samples.unit in ("line", "image") or not quantized.is_single

    figures, items = pair.new_figures(samples.task, samples.is_causal), iter(samples.items)
    with progress("Comparing", count or 1) as advance:
        for fed in pair.add(samples.feed(islice(items, count)), figures):
            limits.check_model(figures.offered)
            # Sites are slow to measure, and many examples tell no more of them than a few windows.
            if sites and not (has_examples and sites.has_enough):
                sites.add(fed)
            advance(1 if count and not samples.is_answered else 0)
    if not figures.samples:
        raise InputError("the data gives the model nothing to read")
    if quantized.is_vision_language and FEATURES not in figures.differences:
        warn("none of the prompts has an image, so the vision encoder is not measured")

    result = {
        "reference": _name(original) if original else str(reference),
        "candidate": _name(quantized),
        "reference_bytes": original.size if original else None,
        "candidate_bytes": quantized.size,
        "data": data.kind,
        "more_examples": has_examples and data.kind != "random" and _has_more(items),
        "cache": pair.cache_type,
        **figures.result(ranks=data.kind != "random"),
    }
    failures = missing_evidence(figures, original, quantized) or limits.broken(result)
    result |= {"passed": not failures, "failures": failures}
    if sites:
        result["sites"] = sites.ranking(effects=html is not None)
    if html is not None:
        write_file(html, report_page(result).encode())
    return result


def _named_data(**sources: Any) -> tuple[str, Any]:
    """The kind of data that was given, and where it is."""
    given = [kind for kind, source in sources.items() if source is not None]
    if len(given) > 1:
        raise InputError(f"give --{given[0]} or --{given[1]}, not both")
    return (given[0], sources[given[0]]) if given else ("random", None)


def _check_options_apply(data: Data, compared: Bundle, whole: Bundle) -> None:
    if data.questions and not (whole.is_vision_language and holds_images(data.source)):
        raise InputError("give --text or --images, not both")
    has_task = data.pooling or data.task != "auto"
    if compared.is_encoder_decoder and has_task:
        raise InputError("--task and --pooling do not apply to an encoder-decoder")
    if compared.is_vision_language and (has_task or data.window_length or data.kind == "inputs"):
        raise InputError(
            "--task, --pooling, --window-length and --inputs do not apply to a vision-language "
            "model: give it --images, or prompts with --text"
        )


def _open_reference(source: ModelSource) -> tuple[Bundle, Bundle]:
    """The whole model, and what is compared of it. A file may name one graph of several."""
    whole = open_bundle(source, whole=True)
    if not whole.is_single and isinstance(source, str | os.PathLike):
        for graph in whole.graphs.values():
            if graph.path and graph.path.samefile(source):
                return whole, Bundle({MODEL: graph}, graph.path)
    return whole, whole


def _count(wanted: int | None, samples: Samples, model: Bundle) -> int | None:
    """How many items to read, or None for all that there turn out to be."""
    if wanted is None and (samples.unit == "prompt" or model.is_vision_language):
        wanted = _IMAGE_PROMPTS
    elif wanted is None and not model.is_single:
        wanted = _WINDOWS if samples.unit == "random" else _ANSWERS
    elif wanted is None and samples.unit != "array":
        has_examples = samples.unit in ("line", "image") and not samples.is_answered
        wanted = _EXAMPLES if has_examples else _WINDOWS
    if isinstance(samples.items, Sized):
        return min(wanted or len(samples.items), len(samples.items))
    return wanted or (_WINDOWS if samples.unit == "random" else None)


def _has_more(items: Iterator[object]) -> bool:
    try:
        return next(items, None) is not None
    except InputError:  # a fault further on is no fault of the samples that were asked for
        return True


def _check_writable(path: Path, models: Sequence[Bundle], data: Data) -> None:
    """Refuse a page that would replace a file which the comparison reads."""
    if path.is_dir() or not path.absolute().parent.is_dir():
        raise InputError(f"cannot write {path}: it must name a file in a folder that exists")
    options = data.source, data.questions, data.tokenizer
    named = [Path(each) for each in options if isinstance(each, str | os.PathLike)]
    read = [*named, *(file for model in models for file in model.files)]
    read += [found for file in read if file.exists() for found in own_files(file).values()]
    if data.kind in ("images", "audio"):
        read += [file for file in visible_files(data.source) if file.suffix.lower() != ".html"]
    check_outputs([path], read)


def _name(model: Bundle) -> str | None:
    return str(model.path) if model.path else None

"""`onnxq.compare`: choose the samples, run both models on them, and judge the result."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from onnxq.comparison.by_site import SiteTotals
from onnxq.comparison.embeddings import POOLINGS, usual_pooling
from onnxq.comparison.encoder_decoder import compare_folders, load_graphs
from onnxq.comparison.limits import Limits
from onnxq.comparison.outputs import OutputTotals, paired_outputs
from onnxq.comparison.report import report_page
from onnxq.comparison.runners import OnnxRunner, Runner, is_torch_source, torch_runner
from onnxq.comparison.samples import (
    WINDOWS,
    Data,
    answer_samples,
    other_samples,
    text_samples,
)
from onnxq.comparison.verdict import missing_evidence
from onnxq.data.arrays import Arrays
from onnxq.data.images import SUFFIXES
from onnxq.data.listing import visible_files
from onnxq.data.windows import WINDOW
from onnxq.errors import InputError, check_choice, some
from onnxq.files import PathLike, check_outputs, write_file
from onnxq.generation.answers import is_decoder
from onnxq.graph import Model, ModelSource, load
from onnxq.model.bundle import Graphs, find_graphs, graphs_beside
from onnxq.model.config_files import find_companions
from onnxq.model.interface import IDS, Interface, Sample
from onnxq.model.task import KINDS, Task, find_task, text_probe
from onnxq.terminal import progress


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

    `reference` may also be a Hugging Face id or folder. A broken limit raises nothing, nor does a
    run that measured nothing: the result has `passed` false, and says why in `failures`.
    """
    data = Data(text, inputs, images, audio, windows, window_length, tokenizer, seed)
    limits = Limits(
        max_kl=max_kl,
        min_cosine=min_cosine,
        min_pooled_cosine=min_pooled_cosine,
        min_neighbour_overlap=min_neighbour_overlap,
        min_agreement=min_agreement,
        min_rank_correlation=min_rank_correlation,
        max_word_error_rate=max_word_error_rate,
    )
    check_choice("--task", task, ("auto", *KINDS, "other"))
    check_choice("--pooling", pooling or "mean", POOLINGS)
    if not (folders := _folders(reference, candidate)):
        if text is not None and task == "auto" and not pooling and limits.are_set_on_windows:
            task = "other"
        options = _FileOptions(provider, cache, task, pooling, by_site, html)
        result = _compare_files(reference, candidate, data, limits, options)
    elif by_site:
        raise InputError(
            "--by-site compares one graph: name it in each folder, such as the encoder"
        )
    elif cache or pooling or task != "auto":
        raise InputError("--cache, --task and --pooling do not apply to an encoder-decoder")
    else:
        if html is not None:
            models = [model for graphs in folders for model in load_graphs(graphs).values()]
            _check_writable(Path(html), models, data)
        result = compare_folders(*folders, data, limits, provider)
    if html is not None:
        write_file(html, report_page(result).encode())
    return result


def _folders(reference: ModelSource, candidate: ModelSource) -> tuple[Graphs, Graphs] | None:
    """The two sides' graphs, if they are encoder-decoders' folders."""
    ours, theirs = find_graphs(reference), find_graphs(candidate)
    if ours and theirs:
        return ours, theirs
    if theirs and is_torch_source(reference):
        raise InputError(f"export {reference} first, and give that folder as the reference")
    if ours or theirs:
        folder = reference if ours else candidate
        raise InputError(
            f"{folder} is an encoder-decoder's folder, and the other side is not: "
            "give two such folders, or one graph of each"
        )
    return None


class _FileOptions(NamedTuple):
    provider: str
    cache: str | None
    task: str
    pooling: str | None
    by_site: bool
    html: PathLike | None


def _compare_files(
    reference: ModelSource,
    candidate: ModelSource,
    data: Data,
    limits: Limits,
    options: _FileOptions,
) -> dict[str, Any]:
    provider, cache, task, pooling, by_site, html = options
    original = None if is_torch_source(reference) else load(reference)
    quantized = load(_candidate_file(candidate, original))
    interface = Interface(quantized.proto.graph)
    places = [*filter(None, (quantized.path, original.path if original else str(reference)))]
    if html is not None:
        _check_writable(Path(html), [quantized, original], data)
    if (by_site or html is not None) and original is None:
        raise InputError("--by-site and --html need the ONNX file that was rewritten as REFERENCE")
    sites = SiteTotals(original, quantized, provider) if original and (by_site or html) else None

    run_actual = OnnxRunner(quantized, provider, cache)
    run_expected: Runner
    if original:
        run_expected = OnnxRunner(original, provider)
        interface.limits |= run_expected.interface.limits  # plainer in a float graph
    else:
        run_expected = torch_runner(str(reference), interface)

    causal = data.kind in ("text", "inputs") and interface.is_causal(run_expected)
    samples = None
    graphs = graphs_beside(original.path) if original and original.path else None
    if graphs and is_decoder(interface) and data.kind not in ("inputs", "random"):
        samples = answer_samples(data, interface, graphs, places)
    elif data.kind != "text":
        samples = other_samples(data, interface, places)
    probe = samples.first if samples else text_probe(interface)
    found, pooling = _task(interface, probe, (run_expected, run_actual), task, pooling, places)
    samples = samples or text_samples(data, interface, places, run_actual, found, causal)

    totals = OutputTotals(interface, perplexity=causal, task=found, pooling=pooling)
    # Sites are slow to measure, and many short examples tell no more of them than a few windows.
    has_examples = data.kind == "images" or (data.kind == "text" and found is not None)
    site_tokens = 0
    with progress("Comparing", samples.count or 1) as advance:
        for sample in samples:
            totals.add(sample, run_expected(sample), run_actual.through_cache(sample))
            limits.check_model(totals.offered)
            if sites and not (has_examples and site_tokens >= WINDOWS * WINDOW):
                sites.add(sample)
                site_tokens += sample[IDS].size if IDS in sample else WINDOW
            advance(1 if samples.count else 0)

    result = {
        "reference": _name(original) if original else str(reference),
        "candidate": _name(quantized),
        "reference_bytes": _size(original) if original else None,
        "candidate_bytes": _size(quantized),
        "data": data.kind,
        "more_examples": has_examples and samples.has_more(),
        "cache": run_actual.loop and run_actual.loop.cache_type,
        **totals.figures(ranks=data.kind != "random"),
    }
    failures = missing_evidence(totals, original, quantized) or limits.broken(result)
    result |= {"passed": not failures, "failures": failures}
    if sites:
        result["sites"] = sites.ranking(effects=html is not None)
    return result


def _task(
    interface: Interface,
    probe: Sample,
    runners: Sequence[Runner],
    wanted: str,
    pooling: str | None,
    places: Sequence[PathLike],
) -> tuple[Task | None, str | None]:
    """What the outputs that both models have are for, and how to pool the one that is read."""
    outputs = {}
    if wanted in KINDS or (wanted == "auto" and not interface.decodes_with_state):
        pairs = paired_outputs(*(run(probe) for run in runners))
        outputs = {name: actual for name, (_, actual) in pairs.items()}
    if pooling:  # so the tokens' vectors are meant, and not one that the model has pooled
        outputs = {name: array for name, array in outputs.items() if array.ndim == 3}
        if not outputs or wanted not in ("auto", "embedder"):
            raise InputError("--pooling needs an embedder that outputs a vector for each token")
        wanted = "embedder"
    task = find_task(interface, probe, outputs, wanted) if outputs else None
    if task and task.kind == "embedder" and outputs[task.output].ndim == 3:
        return task, pooling or usual_pooling(interface, places)
    return task, None


def _candidate_file(source: ModelSource, reference: Model | None) -> ModelSource:
    """In a folder, the candidate is the rewritten file, where other commands mean the original."""
    if not isinstance(source, str | os.PathLike) or not os.path.isdir(source):
        return source
    found = [*Path(source).glob("*.onnx")] or [*Path(source).glob("onnx/*.onnx")]
    if reference and reference.path:
        found = [path for path in found if not (path.exists() and path.samefile(reference.path))]
    found = [path for path in found if path.name.endswith(".int4.onnx")] or found
    if len(found) > 1:
        names = some(sorted(path.name for path in found))
        raise InputError(f"{source} holds {len(found)} candidates ({names}): name one")
    return found[0] if found else source


def _check_writable(path: Path, models: Sequence[Model | None], data: Data) -> None:
    if path.is_dir() or not path.absolute().parent.is_dir():
        raise InputError(f"cannot write {path}: it must name a file in a folder that exists")
    read = [file for model in models if model for file in model.files]
    named = (data.text, data.inputs, data.audio, data.tokenizer)
    read += [Path(file) for file in named if isinstance(file, str | os.PathLike)]
    read += [found for file in read if file.exists() for found in find_companions(file)]
    if data.images is not None:
        read += [file for file in visible_files(data.images) if file.suffix.lower() in SUFFIXES]
    check_outputs([path], read)


def _name(model: Model) -> str | None:
    return str(model.path) if model.path else None


def _size(model: Model) -> int:
    return sum(file.stat().st_size for file in model.files) or model.proto.ByteSize()

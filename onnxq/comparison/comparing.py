"""`onnxq.compare`: choose the samples, run both models on them, and judge the result."""

import math
import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from onnxq.comparison.by_site import SiteTotals
from onnxq.comparison.outputs import OutputTotals
from onnxq.comparison.report import report_page
from onnxq.comparison.runners import OnnxRunner, Runner, is_torch_source, torch_runner
from onnxq.comparison.verdict import broken_limits, missing_evidence
from onnxq.data.arrays import Arrays, array_samples, random_samples
from onnxq.data.companions import find_companions
from onnxq.data.text import read_documents
from onnxq.data.tokenizer import find_tokenizer, load_tokenizer
from onnxq.data.windows import longest_window, token_samples, token_windows
from onnxq.errors import InputError, some
from onnxq.files import check_outputs, write_file
from onnxq.graph import Model, ModelSource, load
from onnxq.running.interface import Interface, Sample
from onnxq.terminal import progress

FilePath = str | os.PathLike[str]

_WINDOWS = 8
_RANDOM_LENGTH = 32


def compare(
    reference: ModelSource,
    candidate: ModelSource,
    *,
    text: FilePath | None = None,
    inputs: Arrays | None = None,
    windows: int | None = None,
    window_length: int | None = None,
    tokenizer: FilePath | None = None,
    seed: int = 0,
    provider: str = "cpu",
    cache: str | None = None,
    max_kl: float | None = None,
    min_cosine: float | None = None,
    by_site: bool = False,
    html: FilePath | None = None,
) -> dict[str, Any]:
    """Run both models on the file `text`, on named `inputs`, or on seeded random inputs.

    `reference` may also be a Hugging Face id or folder. A broken limit raises nothing, nor does a
    run that measured nothing: the result has `passed` false, and says why in `failures`.
    """
    _check_options(text, inputs, windows, window_length, seed, max_kl, min_cosine)
    original = None if is_torch_source(reference) else load(reference)
    quantized = load(_candidate_file(candidate, original))
    interface = Interface(quantized.proto.graph)
    places = [quantized.path, original.path if original else str(reference)]
    if html is not None:
        _check_writable(Path(html), [quantized, original], [text, inputs, tokenizer])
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

    causal = (text is not None or inputs is not None) and interface.is_causal(run_expected)
    count = _WINDOWS if windows is None else windows
    samples: Iterable[Sample]
    if text is not None:
        interface.text_inputs()
        length = _window_length(window_length, interface, run_actual)
        cut = partial(token_windows, tokenizer=_tokenizer(tokenizer, places), length=length)
        samples = _text_samples(text, cut, causal, count, interface)
    elif inputs is not None:
        given = array_samples(inputs, interface)
        count = min(len(given), windows or len(given))
        samples = islice(given, count)
    else:
        count = count or _WINDOWS
        samples = random_samples(interface, count, window_length or _RANDOM_LENGTH, seed)

    totals = OutputTotals(interface, perplexity=causal)
    with progress("Comparing", count or 1) as advance:
        for sample in samples:
            totals.add(sample, run_expected(sample), run_actual.through_cache(sample))
            if max_kl is not None and not totals.has_logits:
                raise InputError("--max-kl needs a model that outputs logits; use --min-cosine")
            if sites:
                sites.add(sample)
            advance(1 if count else 0)

    result = {
        "reference": _name(original) if original else str(reference),
        "candidate": _name(quantized),
        "reference_bytes": _size(original) if original else None,
        "candidate_bytes": _size(quantized),
        "data": "text" if text is not None else "random" if inputs is None else "inputs",
        "cache": run_actual.loop and run_actual.loop.cache_type,
        **totals.figures(),
    }
    failures = missing_evidence(totals, original, quantized)
    failures = failures or broken_limits(result, max_kl, min_cosine)
    result |= {"passed": not failures, "failures": failures}
    if sites:
        result["sites"] = sites.ranking(effects=html is not None)
    if html is not None:
        write_file(html, report_page(result).encode())
    return result


def _check_options(
    text: FilePath | None,
    inputs: object,
    windows: int | None,
    window_length: int | None,
    seed: int,
    *limits: float | None,
) -> None:
    if text is not None and inputs is not None:
        raise InputError("give --text or --inputs, not both")
    if text is not None and Path(text).suffix.lower() == ".npz":
        raise InputError(f"{text} holds arrays: give it as --inputs")
    if windows is not None and windows < 0:
        raise InputError(f"--windows must be 0 (all) or more; got {windows}")
    if window_length is not None and window_length < 2:
        raise InputError(f"--window-length must be at least 2; got {window_length}")
    if seed < 0:
        raise InputError(f"--seed must be 0 or more; got {seed}")
    if any(limit is not None and math.isnan(limit) for limit in limits):
        raise InputError("a limit cannot be NaN")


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


def _check_writable(path: Path, models: list[Model | None], data: list[object]) -> None:
    if path.is_dir() or not path.absolute().parent.is_dir():
        raise InputError(f"cannot write {path}: it must name a file in a folder that exists")
    read = [file for model in models if model for file in model.files]
    read += [Path(file) for file in data if isinstance(file, str | os.PathLike)]
    beside = [found for file in read if file.exists() for found in find_companions(file)]
    check_outputs([path], [*read, *beside])


def _tokenizer(named: FilePath | None, places: Iterable[FilePath | None]) -> Tokenizer:
    if named is not None:
        return load_tokenizer(named)
    for place in filter(None, places):
        if tokenizer := find_tokenizer(place):
            return tokenizer
    raise InputError("there is no tokenizer.json beside either model. Name one with --tokenizer")


def _window_length(wanted: int | None, interface: Interface, run: Runner) -> int:
    fixed = interface.text_inputs().fixed_length
    if wanted and fixed and wanted > fixed:
        raise InputError(f"the model takes {fixed} tokens, so a window cannot have {wanted}")
    return wanted or longest_window(interface, run)


def _text_samples(
    path: FilePath, cut: Callable[..., Any], causal: bool, count: int, interface: Interface
) -> Iterator[Sample]:
    # Published perplexities use no special tokens, whereas an encoder is lost without its own.
    windows = (w for w in cut(read_documents(path), special_tokens=not causal) if len(w) > 1)
    sample = None
    for sample in token_samples(islice(windows, count or None), interface):
        yield sample
    if sample is None:
        raise InputError(f"{path} holds no text to compare on")


def _name(model: Model) -> str | None:
    return str(model.path) if model.path else None


def _size(model: Model) -> int:
    return sum(file.stat().st_size for file in model.files) or model.proto.ByteSize()

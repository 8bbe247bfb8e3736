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
from onnxq.comparison.report import write_report
from onnxq.comparison.runners import Runner, is_torch_source, onnx_runner, torch_runner
from onnxq.data.arrays import Arrays, array_samples, random_samples
from onnxq.data.text import read_documents
from onnxq.data.tokenizer import find_tokenizer, load_tokenizer
from onnxq.data.windows import is_causal, longest_window, token_samples, token_windows
from onnxq.errors import InputError, warn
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
    max_kl: float | None = None,
    min_cosine: float | None = None,
    by_site: bool = False,
    html: FilePath | None = None,
) -> dict[str, Any]:
    """Run both models on the file `text`, on named `inputs`, or on seeded random inputs.

    `reference` may also be a Hugging Face id or folder. A broken limit raises nothing: the result
    has `passed` false, and says why in `failures`.
    """
    _check_options(text, inputs, windows, window_length, seed, max_kl, min_cosine)
    if text is not None and Path(text).suffix.lower() == ".npz":
        raise InputError(f"{text} holds arrays: give it as --inputs")
    quantized = load(candidate)
    original = None if is_torch_source(reference) else load(reference)
    interface = Interface(quantized.proto.graph)
    if html is not None:
        _check_writable(Path(html), [quantized, original], [text, inputs])
    if (by_site or html is not None) and original is None:
        raise InputError("--by-site and --html need the ONNX file that was rewritten as REFERENCE")
    sites = SiteTotals(original, quantized, provider) if original and (by_site or html) else None

    run_actual = onnx_runner(quantized, provider)
    if original:
        run_expected = onnx_runner(original, provider)
        interface.limits |= Interface(original.proto.graph).limits  # plainer in a float graph
    else:
        run_expected = torch_runner(str(reference), interface)

    causal = (text is not None or inputs is not None) and is_causal(interface, run_expected)
    count = _WINDOWS if windows is None else windows
    samples: Iterable[Sample]
    if text is not None:
        interface.text_inputs()
        places = [quantized.path, original.path if original else str(reference)]
        length = _window_length(window_length, interface, run_actual)
        cut = partial(token_windows, tokenizer=_tokenizer(tokenizer, places), length=length)
        samples = _text_samples(text, cut, causal, count, interface)
    elif inputs is not None:
        samples = array_samples(inputs, interface)[: windows or None]
        count = len(samples)
    else:
        count = count or _WINDOWS
        samples = random_samples(interface, count, window_length or _RANDOM_LENGTH, seed)

    totals = OutputTotals(interface, perplexity=causal)
    with progress("Comparing", count or 1) as advance:
        for sample in samples:
            expected, actual = run_expected(sample), run_actual(sample)
            totals.add(sample, expected, actual)
            if max_kl is not None and not totals.divergence.rows:
                raise InputError("--max-kl needs a model that outputs logits; use --min-cosine")
            if original and totals.samples == 1 and (lost := expected.keys() - actual.keys()):
                warn(f"the candidate has no output named {', '.join(sorted(lost))}")
            del expected, actual  # logits are large
            if sites:
                sites.add(sample)
            advance(1 if count else 0)

    result = {
        "reference": _name(original) if original else str(reference),
        "candidate": _name(quantized),
        "reference_bytes": _size(original) if original else None,
        "candidate_bytes": _size(quantized),
        "data": "text" if text is not None else "random" if inputs is None else "inputs",
        **totals.figures(),
    }
    failures = _failures(result, max_kl, min_cosine)
    result |= {"passed": not failures, "failures": failures}
    if sites:
        result["sites"] = sites.ranking(effects=html is not None)
    if html is not None:
        write_report(result, Path(html))
    return result


def _check_options(
    text: object,
    inputs: object,
    windows: int | None,
    window_length: int | None,
    seed: int,
    *limits: float | None,
) -> None:
    if text is not None and inputs is not None:
        raise InputError("give --text or --inputs, not both")
    if windows is not None and windows < 0:
        raise InputError(f"--windows must be 0 (all) or more; got {windows}")
    if window_length is not None and window_length < 2:
        raise InputError(f"--window-length must be at least 2; got {window_length}")
    if seed < 0:
        raise InputError(f"--seed must be 0 or more; got {seed}")
    if any(limit is not None and math.isnan(limit) for limit in limits):
        raise InputError("a limit cannot be NaN")


def _check_writable(path: Path, models: list[Model | None], data: list[object]) -> None:
    if path.is_dir() or not path.absolute().parent.is_dir():
        raise InputError(f"cannot write {path}: it must name a file in a folder that exists")
    read = [file for model in models if model for file in model.files]
    read += [Path(file) for file in data if isinstance(file, str | os.PathLike)]
    if path.exists() and any(file.exists() and path.samefile(file) for file in read):
        raise InputError(f"--html would overwrite {path}, which is being compared")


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


def _failures(result: dict[str, Any], max_kl: float | None, min_cosine: float | None) -> list[str]:
    """Each test is written so that NaN fails it."""
    failures = [
        f"the output '{name}' holds NaN or infinity"
        for name, figures in result["outputs"].items()
        if not math.isfinite(figures["max_error"])
    ]
    if max_kl is not None and not result["kl"] <= max_kl:
        failures.append(f"KL is {result['kl']:.6g}, and the limit is {max_kl:g}")
    if min_cosine is not None and not result["cosine"] >= min_cosine:
        failures.append(f"the cosine is {result['cosine']:.8g}, and the limit is {min_cosine:.8g}")
    return failures

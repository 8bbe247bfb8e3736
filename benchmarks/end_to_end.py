"""A rewritten language model against genai's int4 build, llama.cpp's Q4_0 and the `ort` target.

    python benchmarks/end_to_end.py FLOAT32 INT4 [--gguf FLOAT16.gguf] [--chart FILE.svg]

FLOAT32 and INT4 are folders from onnxruntime-genai's builder, and run in that package. --gguf needs
llama-cpp-python, built for this processor. docs/performance.md has the method and the inputs.
"""

import argparse
import json
import shutil
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime_genai as genai
from chart import bar_chart

import onnxq
from onnxq.cli.bench import show_figures
from onnxq.timing.rounds import Figures, take_turns
from onnxq.timing.worker import seconds_of

PROMPT_TOKENS, NEW_TOKENS, CONTEXT = 128, 32, 256
PREFILL, DECODE = "prefill_tokens_per_second", "decode_tokens_per_second"
OURS, GENAI, LLAMA, ORT = "onnxq", "genai int4", "llama.cpp Q4_0", "onnxq --target ort"
AIMS = [
    (GENAI, PREFILL, "at least 1.6"),
    (GENAI, DECODE, "at least 1.2"),
    (LLAMA, PREFILL, "at least 1.1"),
    (LLAMA, DECODE, "at least 1.2"),
    (ORT, "load_seconds", "at most 0.5"),
    (ORT, "private_bytes", "at most 0.5"),
]


class Genai:
    """A model in onnxruntime-genai, with the two methods of llama-cpp-python that are timed."""

    def __init__(self, folder: Path | str, threads: int, **options: str) -> None:
        config = genai.Config(str(folder))
        decoder = {"session_options": {"intra_op_num_threads": threads, **options}}
        config.overlay(json.dumps({"model": {"decoder": decoder}}))
        self._model = genai.Model(config)

    def reset(self) -> None:
        parameters = genai.GeneratorParams(self._model)
        parameters.set_search_options(max_length=CONTEXT)
        self.eval = genai.Generator(self._model, parameters).append_tokens


def llama_models(source: str, output: Path, threads: int) -> list[Any]:
    """Q4_0 without and with flash attention."""
    import llama_cpp

    llama_cpp._logger.set_verbose(False)
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0
    if llama_cpp.llama_model_quantize(source.encode(), bytes(output), settings):
        raise RuntimeError(f"llama.cpp cannot quantize {source}")
    options = {"n_ctx": CONTEXT, "n_threads": threads, "n_threads_batch": threads, "verbose": False}
    return [llama_cpp.Llama(str(output), flash_attn=on, **options) for on in (False, True)]


def one_turn(model: Any) -> Figures:
    ids = np.random.default_rng(0).integers(100, 10000, PROMPT_TOKENS + NEW_TOKENS).tolist()
    model.reset()
    time.sleep(0.1)  # until the last model's idle threads have stopped spinning
    prefill = seconds_of(model.eval, ids[:PROMPT_TOKENS])
    step = statistics.median(seconds_of(model.eval, [token]) for token in ids[PROMPT_TOKENS:])
    return {PREFILL: PROMPT_TOKENS / prefill, DECODE: 1 / step}


def speeds(options: argparse.Namespace, ours: Path) -> dict[str, Figures]:
    library = Path(shutil.copy(onnxq.library_path(), ours))  # genai loads it only from there
    models = [
        Genai(ours, options.threads, custom_ops_library=library.name),
        Genai(options.int4, options.threads),
    ]
    if options.gguf:
        models += llama_models(options.gguf, ours / "q4_0.gguf", options.threads)
    onnxq_figures, genai_figures, *llamas = take_turns(
        [partial(one_turn, model) for model in models], options.rounds
    )
    results = {OURS: onnxq_figures, GENAI: genai_figures}
    if llamas:
        results[LLAMA] = {key: max(figures[key] for figures in llamas) for key in (PREFILL, DECODE)}
    return results


def report(results: dict[str, Figures]) -> None:
    show_figures([{"model": name, **figures} for name, figures in results.items()])
    for rival, key, aim in AIMS:
        if rival in results:
            print(f"{key} over {rival}: {results[OURS][key] / results[rival][key]:.2f} ({aim})")
    print()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("float32")
    parser.add_argument("int4")
    parser.add_argument("--gguf")
    parser.add_argument("--chart", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, target, "model.onnx") for target in ("onnxq", "ort")]
        for path in paths:
            path.parent.mkdir()
            onnxq.rewrite(options.float32, path, target=path.parent.name)
        report(results := speeds(options, paths[0].parent))
        rows = onnxq.bench(paths, threads=options.threads, prompt_tokens=1, new_tokens=1)["models"]
    starts = [{key: row[key] for key in ("load_seconds", "private_bytes")} for row in rows]
    report(dict(zip((OURS, ORT), starts, strict=True)))
    if options.chart:
        titles = {PREFILL: f"Prefill of {PROMPT_TOKENS}, tokens/s", DECODE: "Decode, tokens/s"}
        panels = {titles[key]: {name: row[key] for name, row in results.items()} for key in titles}
        options.chart.write_text(bar_chart(panels))


if __name__ == "__main__":
    main()

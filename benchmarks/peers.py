"""SmolLM2-135M's speed, size and loss beside genai's int4 build and llama.cpp's files.

It needs onnxruntime-genai, gguf, and llama-cpp-python built for the processor.
"""

from pathlib import Path

import accuracy
import language_models
from accuracy import DEFAULT, GENAI, PLAIN, Quantized
from chart import bar_chart
from contenders import Genai, LlamaCpp, Onnxq
from race import FIGURES, LENGTHS, is_sound, race
from store import THREADS, Store, Table, megabytes

ROUNDS = 4
GGUF = ("llama.cpp Q4_0", "llama.cpp Q4_K_M")
HEADLINE = (DEFAULT, GENAI, *GGUF)

Speeds = dict[str, float]  # by the names in FIGURES, and "peak_bytes"


def runners(store: Store, builds: dict[str, Quantized]) -> dict[str, tuple[type, Path]]:
    genai = language_models.genai_folder(store.checkpoint("smol"), store.folder / "smol", "cpu")
    return {
        **{name: (Onnxq, builds[name].folder / "model.onnx") for name in (DEFAULT, PLAIN)},
        GENAI: (Genai, genai),
        **{name: (LlamaCpp, builds[name].folder / "model.gguf") for name in GGUF},
    }


def pairs(speeds: Speeds, form: str) -> list[str]:
    """Prefill / decode, at each length."""
    return [
        " / ".join(form.format(speeds[f"{phase} {length}"]) for phase in ("prefill", "decode"))
        for length in LENGTHS
    ]


def speed_table(best: dict[str, Speeds]) -> Table:
    rows = [
        [name, *pairs(speeds, "{:,.0f}"), f"{speeds['peak_bytes'] / 1e6:.0f} MB"]
        for name, speeds in best.items()
    ]
    for peer in (GENAI, *GGUF):
        ratios = {key: best[DEFAULT][key] / best[peer][key] for key in best[peer]}
        memory = f"{ratios['peak_bytes']:.2f}×"
        rows.append([f"The default over {peer}", *pairs(ratios, "{:.2f}×"), memory])
    lengths = [f"{length:,} tokens" for length in LENGTHS]
    return [["Prefill / decode, tokens a second", *lengths, "Peak memory"], *rows]


def headline_table(builds: dict[str, Quantized], best: dict[str, Speeds]) -> Table:
    rows = []
    for name in HEADLINE:
        size, kl = megabytes(builds[name].bytes), builds[name].losses["Wiki"]["kl"]
        rows.append([name, size, f"{kl:.3f}", *pairs(best[name], "{:,.0f}")])
    lengths = [f"Prefill / decode, {length:,} tokens" for length in LENGTHS]
    return [["Quantized by", "File", "KL", *lengths], *rows]


def prepare(store: Store) -> None:
    runners(store, accuracy.smol_builds(store))


def tables(store: Store, quick: bool) -> dict[str, Table | str]:
    builds = accuracy.smol_builds(store)
    rounds, longest = (1, 16) if quick else (ROUNDS, max(LENGTHS))
    result = race(runners(store, builds), "cpu", THREADS, rounds, longest)
    if faulty := [row for row in result["settings"] if not is_sound(row)]:
        raise RuntimeError(f"these failed, or computed the wrong logits: {faulty}")
    best = result["best"]
    panels = {
        f"{figure.capitalize()}, tokens/s": {name: best[name][figure] for name in HEADLINE}
        for figure in FIGURES
    }
    return {
        "peers": speed_table(best),
        "headline": headline_table(builds, best),
        "performance.svg": bar_chart(panels),
    }

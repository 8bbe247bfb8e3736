"""SmolLM2-135M's loss with our options and with our peers', and other models' by default.

Nothing here is timed. It needs onnxruntime-genai, llama-cpp-python, gguf and matplotlib.
"""

import io
import json
from dataclasses import dataclass
from pathlib import Path

import language_models
import numpy as np
from encoders import ENCODERS, dynamic_folder, encoder_loss
from store import Store, Table, megabytes, model_bytes, run_module
from text_loss import TEXTS, text_loss

OURS, DEFAULT, PLAIN = "onnxq", "onnxq, the default", "onnxq, `--bits 4`"
GENAI, RTN = "genai's int4 build", "ONNX Runtime's RTN"
SIZE = "92MB"
BUDGET = f"onnxq, `--max-size {SIZE}`"
# llama.cpp's formats, and whether each is made with an importance matrix.
GGUF_FORMATS = {"Q4_0": False, "IQ4_XS": True, "Q4_K_M": True}


@dataclass
class Quantized:
    """One way to quantize SmolLM2-135M."""

    folder: Path
    bytes: int
    is_calibrated: bool
    losses: dict[str, dict[str, float]]  # for each of TEXTS


def scored(store: Store, folder: Path, is_calibrated: bool = False) -> Quantized:
    losses = {text: text_loss(store, "smol", folder, text) for text in TEXTS}
    return Quantized(folder, model_bytes(folder), is_calibrated, losses)


def genai_build(store: Store) -> Quantized:
    source, home = store.checkpoint("smol"), store.folder / "smol"
    return scored(store, language_models.genai_folder(source, home, "cpu", every_token=True))


def rtn_build(store: Store) -> Quantized:
    """ONNX Runtime's quantizer, asymmetric with blocks of 32 and int8 compute, as ours is."""

    def quantize(folder: Path) -> None:
        model, output = store.export("smol") / "model.onnx", folder / "model.onnx"
        files = ("--input_model", model, "--output_model", output)
        settings = ("--block_size", 32, "--symmetric", "False", "--accuracy_level", 4)
        run_module("onnxruntime.quantization.matmul_nbits_quantizer", *files, *settings)

    return scored(store, store.made("smol/ort-rtn", quantize))


def gguf_build(store: Store, format: str) -> Quantized:
    source, is_calibrated = store.checkpoint("smol"), GGUF_FORMATS[format]

    def calibrate() -> dict[str, np.ndarray]:
        from importance import importance  # loads torch, which a later run does without

        return importance(source, store.data("wikitext2-valid.txt"))

    home = store.folder / "smol"
    file = language_models.gguf_file(source, home, format, calibrate if is_calibrated else None)
    return scored(store, file.parent, is_calibrated)


def our_rewrites(store: Store) -> dict[str, Quantized]:
    calibrated = ("--calibration", store.data("wikitext2-valid.txt"), "--max-size", SIZE)
    flags = {DEFAULT: (), PLAIN: ("--bits", "4"), BUDGET: calibrated}
    # Linux counts this process's peak memory in a child's, so they are all made before any scoring.
    folders = {name: store.rewrite("smol", *own) for name, own in flags.items()}
    return {name: scored(store, folder, name == BUDGET) for name, folder in folders.items()}


def smol_builds(store: Store) -> dict[str, Quantized]:
    return {
        **our_rewrites(store),
        GENAI: genai_build(store),
        RTN: rtn_build(store),
        **{f"llama.cpp {format}": gguf_build(store, format) for format in GGUF_FORMATS},
    }


def smol_table(builds: dict[str, Quantized], float_bytes: int) -> Table:
    heading = [
        "Quantized by",
        "Calibration text",
        "File",
        "KL, Wiki",
        "KL, Code",
        "Perplexity, Wiki",
    ]
    perplexity = builds[DEFAULT].losses["Wiki"]["reference_perplexity"]
    rows = [["float32", "", megabytes(float_bytes), "0", "0", f"{perplexity:.2f}"]]
    for name, build in builds.items():
        row = [name, "yes" * build.is_calibrated]
        row += [megabytes(build.bytes), *(f"{build.losses[text]['kl']:.3f}" for text in TEXTS)]
        rows.append([*row, f"{build.losses['Wiki']['perplexity']:.2f}"])
    return [heading, *rows]


def cost_table(builds: dict[str, Quantized]) -> Table:
    rows = []
    for name, build in builds.items():
        if name.startswith(OURS):
            cost = json.loads((build.folder / "cost.json").read_text())
            options = name.removeprefix(f"{OURS}, ")
            figures = [f"{cost['cpu_seconds']:.0f} s", f"{cost['peak_bytes'] / 1e9:.1f} GB"]
            rows.append([options, "yes" * build.is_calibrated, *figures])
    return [["Options", "Calibration text", "CPU time", "Peak memory"], *rows]


def defaults_table(store: Store) -> Table:
    gpt2 = store.rewrite("distilgpt2")
    losses = "; ".join(f"{text_loss(store, 'distilgpt2', gpt2, text)['kl']:.3f}" for text in TEXTS)
    rows = [["DistilGPT2", "KL, Wiki; Code", megabytes(model_bytes(gpt2)), losses, "", ""]]
    for model, title in ENCODERS.items():
        cells = []
        for folder in (store.rewrite(model), dynamic_folder(store, model)):
            measure, figure = encoder_loss(store, model, folder)
            cells += [megabytes(model_bytes(folder)), figure]
        rows.append([title, measure, *cells])
    return [
        ["Model", "Measure", "The default", "Its score", "`quantize_dynamic`", "Its score"],
        *rows,
    ]


def chart(builds: dict[str, Quantized]) -> str:
    """KL on Wiki against bytes, as SVG."""
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure((7, 4.2), layout="constrained")
    axes = figure.subplots()
    for name, build in builds.items():
        if name == RTN:  # at twice the others' size, it would crowd them into a corner
            continue
        point = build.bytes / 1e6, build.losses["Wiki"]["kl"]
        is_ours = name.startswith(OURS)
        axes.plot(*point, "C0o" if is_ours else "C7s")
        label = name.replace("`", "")
        axes.annotate(label, point, (6, 0), textcoords="offset points", va="center")
    axes.set(xlabel="File, MB", ylabel="KL on Wiki, nats", yscale="log")
    axes.set_xlim(right=axes.get_xlim()[1] + 6)  # room for the last label
    axes.yaxis.set_major_locator(matplotlib.ticker.LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.minorticks_off()
    svg = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "onnxq"}):
        figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    return svg.getvalue()


def prepare(store: Store) -> None:
    smol_builds(store)
    defaults_table(store)


def tables(store: Store, quick: bool) -> dict[str, Table | str]:
    builds = smol_builds(store)
    return {
        "smol": smol_table(builds, model_bytes(store.export("smol"))),
        "rewriting": cost_table(builds),
        "defaults": defaults_table(store),
        "accuracy.svg": chart(builds),
    }

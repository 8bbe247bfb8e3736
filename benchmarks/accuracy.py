"""Quantize one model in several ways, and measure what each cost and what it lost.

    python benchmarks/accuracy.py MODEL.onnx --calibration wikitext2-valid.txt \
        --text wikitext2-test.txt [OTHER.txt ...] [--rows default text 106MB ...] \
        [--checkpoint FOLDER] [--keep FOLDER] [--chart accuracy.svg]

A row is one of ROWS, a size for `--max-size`, or one of llama.cpp's formats. Those need the model's
`--checkpoint`, `llama-quantize` on the path, and the gguf package; the chart needs matplotlib.
With `--keep`, the table and the chart also have the rows of earlier runs.

Each row is made by a process of its own, whose time and peak memory are reported. The `ort` rows
are ONNX Runtime's quantizer, asymmetric with blocks of 32 and int8 compute, as ours are.
"""

import argparse
import json
import multiprocessing
import resource
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import onnx

import onnxq

Entry = dict[str, Any]

# Our rows' options. Unless they say otherwise, they have 4 bits and calibrate on the text.
ROWS: dict[str, Entry] = {
    "default": {"calibration": None, "bits": None},
    "int4": {"calibration": None},
    "search": {"calibration": None, "method": "search"},
    "self": {"calibration": "self"},
    "text": {},
    "text-alone": {"blend": False},
    "text-unscaled": {"channel_scales": False},
}
ORT_ROWS = ("ort-rtn", "ort-hqq")
LLAMA_CPP_ROWS = ("IQ4_XS", "Q4_K_M")
PEERS = dict.fromkeys(ORT_ROWS, "ONNX Runtime") | dict.fromkeys(LLAMA_CPP_ROWS, "llama.cpp")
MARKS = {"onnxq": "C0o", "llama.cpp": "C7s", "ONNX Runtime": "C7^"}


def quantize_with_ort(model: Path, output: Path, method: str) -> None:
    from onnxruntime.quantization import matmul_nbits_quantizer as ort

    ort.logger.setLevel("ERROR")
    config = ort.HQQWeightOnlyQuantConfig(block_size=32) if method == "hqq" else None
    quantizer = ort.MatMulNBitsQuantizer(
        onnx.load(model), block_size=32, is_symmetric=False, accuracy_level=4, algo_config=config
    )
    quantizer.process()
    output.with_name(output.name + ".data").unlink(missing_ok=True)  # or it would be appended to
    quantizer.model.save_model_to_file(str(output), use_external_data_format=True)


def make(row: str, output: Path, options: argparse.Namespace) -> Entry:
    """Write the row's file, and say what that took."""
    started = time.perf_counter()
    if row in ORT_ROWS:
        quantize_with_ort(options.model, output, row.removeprefix("ort-"))
    else:
        own = {"bits": 4, **ROWS[row]} if row in ROWS else {"max_size": row}
        own = {"calibration": options.calibration, **own}
        onnxq.rewrite(options.model, output, **own)
    usage = resource.getrusage(resource.RUSAGE_SELF)
    seconds, cpu = time.perf_counter() - started, usage.ru_utime + usage.ru_stime
    return {"cost": f"{seconds:.0f} s, {cpu:.0f} CPU s, {peak_memory():.2f} GB"}


def peak_memory() -> float:
    """Linux's own figure, since getrusage would count the parent's peak too."""
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e9


def measured_rows(folder: Path, options: argparse.Namespace) -> Iterator[tuple[str, Entry]]:
    for row in (row for row in options.rows if row not in LLAMA_CPP_ROWS):
        output = folder / f"{row}.onnx"
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            entry = fresh.submit(make, row, output, options).result()
        entry["bytes"] = sum(file.stat().st_size for file in folder.glob(f"{row}.onnx*"))
        entry["losses"] = {
            text.name: onnxq.compare(options.model, output, text=text, task="other")
            for text in options.text
        }
        yield row, entry
    if formats := [row for row in options.rows if row in LLAMA_CPP_ROWS]:
        from llama_cpp_accuracy import Contender

        contender = Contender(options.checkpoint, options.calibration, folder)
        for row in formats:
            contender.quantize(row, output := folder / f"{row}.gguf")
            losses = {text.name: contender.figures(output, text) for text in options.text}
            yield row, {"cost": "", "bytes": output.stat().st_size, "losses": losses}


def loss_text(result: Entry) -> str:
    if result["kl"] is None:
        return f"cosine {result['cosine']:.5f}, error {result['relative_error']:.2%}"
    text = f"KL {result['kl']:.4f}, top-1 {result['top1_agreement']:.1%}"
    if result.get("perplexity") is not None:
        text += f", perplexity {result['reference_perplexity']:.2f} to {result['perplexity']:.2f}"
    return text


def draw(entries: dict[str, Entry], texts: list[str], path: Path) -> None:
    """KL against bytes, in a panel for each text."""
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure((4.5 * len(texts), 3.6), layout="constrained")
    panels = figure.subplots(1, len(texts), sharey=True, squeeze=False)[0]
    marks = {}
    for text, panel in zip(texts, panels, strict=True):
        for row, entry in entries.items():
            point = entry["bytes"] / 1e6, entry["losses"][text]["kl"]
            tool = PEERS.get(row, "onnxq")
            (marks[tool],) = panel.plot(*point, MARKS[tool])
            gap, side = (-6, "right") if row in PEERS else (6, "left")
            panel.annotate(row, point, (gap, 0), textcoords="offset points", ha=side, va="center")
        panel.set(title=text, xlabel="File, MB", ylabel="KL, nats", yscale="log", xmargin=0.3)
        panel.yaxis.set_major_locator(matplotlib.ticker.LogLocator(subs=(1, 2, 5)))
        panel.yaxis.set_major_formatter("{x:g}")
        panel.minorticks_off()
        panel.label_outer()
    panels[0].legend(marks.values(), marks.keys(), loc="lower left")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "onnxq"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path)
    parser.add_argument("--calibration", type=Path, required=True)
    parser.add_argument("--text", type=Path, nargs="+", required=True)
    parser.add_argument("--rows", nargs="*", default=["default", "text", "106MB", "75MB"])
    parser.add_argument("--checkpoint", type=Path, help="the folder that MODEL was exported from")
    parser.add_argument("--keep", type=Path, help="a folder to leave the files and figures in")
    parser.add_argument("--chart", type=Path, help="an SVG file for KL against bytes")
    options = parser.parse_args()
    if set(options.rows) & set(LLAMA_CPP_ROWS) and not options.checkpoint:
        parser.error("llama.cpp's rows need --checkpoint")

    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        record = folder / "figures.json"
        entries = json.loads(record.read_text()) if record.exists() else {}
        for row, entry in measured_rows(folder, options):
            entries[row] = entry
            record.write_text(json.dumps(entries))
    texts = [text.name for text in options.text]
    print(f"| Row | File | {' | '.join(texts)} | Took |\n|{' --- |' * (len(texts) + 3)}")
    for row, entry in entries.items():
        losses = " | ".join(loss_text(entry["losses"][text]) for text in texts)
        print(f"| {row} | {entry['bytes'] / 1e6:.1f} MB | {losses} | {entry['cost']} |")
    if options.chart:
        draw(entries, texts, options.chart)


if __name__ == "__main__":
    main()

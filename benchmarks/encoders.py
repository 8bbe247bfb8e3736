"""Encoders' default files against float32 and ONNX Runtime's quantize_dynamic.

All of a model's files are timed in turns in one process, on random inputs without padding.
quantize_dynamic is per channel, with a reduced range, on MatMul and Gather.
"""

import logging
import re
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
from cpu_sessions import median_ratio, pinned_session, time_in_turns
from onnxruntime.quantization import QuantType, quantize_dynamic
from store import THREADS, Store, Table, megabytes, model_bytes

import onnxq

ENCODERS = {"minilm": "all-MiniLM-L6-v2", "sst2": "DistilBERT SST-2", "dinov2": "DINOv2-small"}
FLOAT, DYNAMIC, OURS = "float32", "`quantize_dynamic`", "onnxq, the default"
TEXT_SHAPES = ((1, 16), (1, 128), (8, 128))
IMAGE_SHAPES = ((1, 3, 224, 224), (4, 3, 224, 224))
SENTENCES = 250
SECONDS = 5  # for each model and shape

Times = dict[str, list[float]]  # each file's seconds for one run, in each round


def dynamic_folder(store: Store, model: str) -> Path:
    def quantize(folder: Path) -> None:
        logging.disable(logging.WARNING)  # its advice to preprocess
        quantize_dynamic(
            store.export(model) / "model.onnx",
            folder / "model.onnx",
            op_types_to_quantize=["MatMul", "Gather"],
            per_channel=True,
            reduce_range=True,
            weight_type=QuantType.QInt8,
        )

    return store.made(f"{model}/dynamic", quantize)


def sentences(store: Store) -> Path:
    """A file of sentences from all over WikiText-2's test split, one a line."""

    def write(folder: Path) -> None:
        text = store.data("wikitext2-test.txt").read_text("utf-8")
        found = re.findall(r"[A-Z][^.=\n]{40,200} \.", text)
        (folder / "lines.txt").write_text("\n".join(found[:: len(found) // SENTENCES]), "utf-8")

    return store.made("sentences", write) / "lines.txt"


def encoder_loss(store: Store, model: str, folder: Path) -> tuple[str, str]:
    """The name of the measure that fits one of ENCODERS, and the folder's score by it."""
    if model == "dinov2":
        data = {"images": store.data("photos")}
    else:
        data = {"text": sentences(store), "windows": SENTENCES}
    files = (store.export(model) / "model.onnx", folder / "model.onnx")
    result = store.score(folder, "agreement", lambda: onnxq.compare(*files, **data))
    if result["kl"] is None:
        return "Pooled cosine", f"{result['pooled_cosine']:.4f}"
    return "KL; same label", f"{result['kl']:.4f}; {result['top1_agreement']:.1%}"


def feeds(session: onnxruntime.InferenceSession) -> dict[str, dict[str, np.ndarray]]:
    """Random inputs without padding, by their shape."""
    rng = np.random.default_rng(0)
    names = [port.name for port in session.get_inputs()]
    if "pixel_values" in names:
        return {
            f"{shape[0]}×{shape[-1]}px": {"pixel_values": rng.standard_normal(shape, np.float32)}
            for shape in IMAGE_SHAPES
        }

    def values(name: str, shape: tuple[int, int]) -> np.ndarray:
        if name == "input_ids":
            return rng.integers(1000, 20000, shape)
        return np.full(shape, name == "attention_mask", np.int64)

    return {
        f"{shape[0]}×{shape[1]}": {name: values(name, shape) for name in names}
        for shape in TEXT_SHAPES
    }


def repeated(run: Callable[[], object], count: int) -> None:
    for _ in range(count):
        run()


def time_shapes(sessions: dict[str, onnxruntime.InferenceSession], quick: bool) -> dict[str, Times]:
    """By shape. A quick run takes only the smallest."""
    inputs = list(feeds(next(iter(sessions.values()))).items())
    results = {}
    for shape, feed in inputs[:1] if quick else inputs:
        # A short run is repeated, so that it finds the cache as it would if it were alone.
        count = max(1, 256 // next(iter(feed.values())).size)
        runs = [partial(repeated, partial(s.run, None, feed), count) for s in sessions.values()]
        rounds = time_in_turns(runs, 0 if quick else SECONDS)
        results[shape] = {
            name: [seconds / count for seconds in own]
            for name, own in zip(sessions, rounds, strict=True)
        }
    return results


def folders(store: Store, model: str) -> dict[str, Path]:
    dynamic = dynamic_folder(store, model)
    return {OURS: store.rewrite(model), DYNAMIC: dynamic, FLOAT: store.export(model)}


def time_model(store: Store, model: str, quick: bool) -> dict[str, Times]:
    files = {name: folder / "model.onnx" for name, folder in folders(store, model).items()}
    return time_shapes({name: pinned_session(str(files[name]), THREADS) for name in files}, quick)


def headline_table(store: Store, shapes: dict[str, Times]) -> Table:
    """MiniLM's files, each with its speed at the shape where it gains least over float32."""
    rows = []
    for name in (OURS, DYNAMIC):
        folder = folders(store, "minilm")[name]
        speed = min(median_ratio(times[FLOAT], times[name]) for times in shapes.values())
        _, cosine = encoder_loss(store, "minilm", folder)
        rows.append([name, megabytes(model_bytes(folder)), cosine, f"{speed:.2f}×"])
    return [["Quantized by", "File", "Cosine with float32's vectors", "Speed over float32"], *rows]


def prepare(store: Store) -> None:
    for model in ENCODERS:
        for name in (OURS, DYNAMIC):
            encoder_loss(store, model, folders(store, model)[name])


def tables(store: Store, quick: bool) -> dict[str, Table]:
    timed = {model: time_model(store, model, quick) for model in ENCODERS}
    rows = []
    for model, shapes in timed.items():
        for number, (shape, times) in enumerate(shapes.items()):
            ours = f"{statistics.median(times[OURS]) * 1e3:.1f} ms"
            gains = [
                f"{median_ratio(times[other], times[OURS]):.2f}×" for other in (FLOAT, DYNAMIC)
            ]
            rows.append(["" if number else ENCODERS[model], shape, ours, *gains])
    heading = ["Model", "Input", "A run", f"Speed over {FLOAT}", f"Over {DYNAMIC}"]
    return {
        "encoders": [heading, *rows],
        "encoder-headline": headline_table(store, timed["minilm"]),
    }

"""Encoders on stock ONNX Runtime: the default file without onnxq's library, and `--target ort`.

Each model's four files are timed in turns in one process, on random inputs without padding. The
default is set against float32, and `--target ort` against quantize_dynamic, which is per channel
with a reduced range. Accuracy is on WikiText-2's sentences, or on photographs.
"""

from pathlib import Path

import onnxruntime
from cpu_sessions import median_ratio, pinned_options
from encoders import DYNAMIC, ENCODERS, FLOAT, OURS, encoder_loss, folders, time_shapes
from store import THREADS, Store, Table, megabytes, model_bytes

ORT = "`--target ort`"


def all_folders(store: Store, model: str) -> dict[str, Path]:
    return folders(store, model) | {ORT: store.rewrite(model, "--target", "ort")}


def stock_session(folder: Path) -> onnxruntime.InferenceSession:
    options = pinned_options(THREADS)
    options.intra_op_num_threads = THREADS
    return onnxruntime.InferenceSession(folder / "model.onnx", options, ["CPUExecutionProvider"])


def speed_table(store: Store, quick: bool) -> Table:
    pairs = ((OURS, FLOAT), (ORT, FLOAT), (ORT, DYNAMIC))
    rows = []
    for model, title in ENCODERS.items():
        sessions = {name: stock_session(path) for name, path in all_folders(store, model).items()}
        for number, (shape, times) in enumerate(time_shapes(sessions, quick).items()):
            ratios = [f"{median_ratio(times[peer], times[ours]):.2f}×" for ours, peer in pairs]
            rows.append(["" if number else title, shape, *ratios])
    speeds = [f"The default over {FLOAT}", f"{ORT} over {FLOAT}", f"{ORT} over {DYNAMIC}"]
    return [["Without the library", "Input", *speeds], *rows]


def accuracy_table(store: Store) -> Table:
    rows = []
    for model, title in ENCODERS.items():
        paths, cells = all_folders(store, model), []
        for name in (ORT, DYNAMIC):
            measure, score = encoder_loss(store, model, paths[name])
            cells.append(f"{score} in {megabytes(model_bytes(paths[name]))}")
        rows.append([title, measure, *cells])
    return [["Model", "Measure", ORT, DYNAMIC], *rows]


def prepare(store: Store) -> None:
    accuracy_table(store)


def tables(store: Store, quick: bool) -> dict[str, Table]:
    return {"stock": speed_table(store, quick), "stock-accuracy": accuracy_table(store)}

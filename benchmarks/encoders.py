"""Time encoders against float32 and ONNX Runtime's quantize_dynamic, and measure what each lost.

    python benchmarks/encoders.py MODEL.onnx [...] [--text FILE] [--pairs FILE] [--images FOLDER]

All of a model's files are timed in turns in one process. quantize_dynamic is per channel, with a
reduced range; ours are not calibrated. Accuracy is measured for the models whose data is given:
text for an embedder, pairs of texts for a reranker, and images for a vision encoder.
"""

import argparse
import logging
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from cpu_sessions import median_ratio, pinned_session, time_in_turns
from onnxruntime.quantization import QuantType, quantize_dynamic

import onnxq
from onnxq.running.binding import Library

FLOAT, DYNAMIC = "float32", "quantize_dynamic"
OURS: dict[str, dict[str, Any]] = {"default": {}, **{f"--bits {n}": {"bits": n} for n in (4, 6, 8)}}
TEXT_SHAPES = ((1, 16), (1, 128), (8, 128))
IMAGE_SHAPES = ((1, 3, 224, 224), (4, 3, 224, 224))
FIGURES = ("pooled_cosine", "rank_correlation")


def quantized_files(model: Path, folder: Path) -> dict[str, Path]:
    """Writes each file that `folder` lacks."""
    files = {FLOAT: model}
    for name in (DYNAMIC, *OURS):
        path = files[name] = folder / name.strip("-").replace(" ", "") / "model.onnx"
        if path.exists():
            continue
        path.parent.mkdir(parents=True, exist_ok=True)
        if name == DYNAMIC:
            quantize_dynamic(
                model, path, per_channel=True, reduce_range=True, weight_type=QuantType.QInt8
            )
        else:
            onnxq.rewrite(model, path, **OURS[name])
    return files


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


def accuracy(model: Path, candidate: Path, data: dict[str, Path]) -> str:
    result = onnxq.compare(model, candidate, **data)  # type: ignore[arg-type]
    return ", ".join(f"{key} {result[key]:.4f}" for key in FIGURES if result.get(key) is not None)


def data_for(session: onnxruntime.InferenceSession, options: argparse.Namespace) -> dict[str, Path]:
    if session.get_inputs()[0].name == "pixel_values":
        data = {"images": options.images}
    else:
        data = {
            "text": options.pairs if session.get_outputs()[0].name == "logits" else options.text
        }
    return {key: path for key, path in data.items() if path}


def repeated(run: Callable[[], object], count: int) -> None:
    for _ in range(count):
        run()


def report(model: Path, folder: Path, options: argparse.Namespace) -> None:
    files = quantized_files(model, folder)
    sessions = {name: pinned_session(str(path), options.threads) for name, path in files.items()}
    cells: dict[str, list[str]] = {name: [] for name in files}
    inputs = feeds(sessions[FLOAT])
    for feed in inputs.values():
        # A short run is repeated, so that it finds the cache as it would if it were alone.
        count = max(1, 256 // next(iter(feed.values())).size)
        runs = [partial(repeated, partial(s.run, None, feed), count) for s in sessions.values()]
        times = dict(zip(files, time_in_turns(runs, options.seconds), strict=True))
        for name, own in times.items():
            ratios = (median_ratio(times[other], own) for other in (FLOAT, DYNAMIC))
            milliseconds = statistics.median(own) / count * 1e3
            cells[name].append("{:8.2f} {:5.2f} {:5.2f}".format(milliseconds, *ratios))

    data = data_for(sessions[FLOAT], options)
    print(f"\n{model}\n{'':16} {'MB':>5}", *(f"{shape:>20}" for shape in inputs))
    for name, path in files.items():
        size = sum(part.stat().st_size for part in path.parent.glob(f"{path.name}*"))
        lost = accuracy(model, path, data) if data and name != FLOAT else ""
        print(f"{name:16} {size / 1e6:5.1f}", *cells[name], "", lost, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", type=Path, nargs="+", metavar="MODEL")
    parser.add_argument("--text", type=Path, help="sentences, one a line")
    parser.add_argument("--pairs", type=Path, help="queries and passages, as `compare` takes them")
    parser.add_argument("--images", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=3, help="for each shape")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the files for the next run")
    options = parser.parse_args()
    logging.disable(logging.WARNING)  # quantize_dynamic's advice
    instructions = Library(onnxq.library_path()).instruction_set()
    print(f"{instructions}, {options.threads} threads, ONNX Runtime {onnxruntime.__version__}")
    print(f"For each shape: milliseconds, speed over {FLOAT}, and speed over {DYNAMIC}")
    with tempfile.TemporaryDirectory() as temporary:
        for model in options.models:
            name = "-".join(model.resolve().parts[-3:])
            report(model, (options.keep or Path(temporary)) / name, options)


if __name__ == "__main__":
    main()

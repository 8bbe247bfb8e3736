"""`--filters int8` against float32 and ONNX Runtime's quantize_static, on two image classifiers.

Both tools are calibrated on every other one of the photos, and KL is measured on the rest.
quantize_static writes QDQ with uint8 activations and int8 weights, per channel and with a reduced
range, as ONNX Runtime advises for a processor without VNNI. MobileNetV2 is timm's
mobilenetv2_100.ra_in1k. A model's files are timed in turns in one process, on one image.
"""

import logging
import shutil
from functools import partial
from pathlib import Path

import numpy as np
from cpu_sessions import median_ratio, pinned_session, time_in_turns
from mobilenet import write_mobilenet
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static
from store import THREADS, Store, Table, megabytes, model_bytes, run_module

import onnxq
from onnxq.data.images import ImageSamples
from onnxq.graph import load
from onnxq.model.interface import Interface

MODELS = {"resnet": "ResNet-50", "mobilenet": "MobileNetV2"}
FLOAT, STATIC, OURS = "float32", "`quantize_static`", "onnxq, `--filters int8`"
SECONDS = 15  # for each model


class Photos(CalibrationDataReader):
    def __init__(self, folder: Path, model: Path) -> None:
        self._samples = iter(ImageSamples(folder, Interface(load(model).proto.graph), [model], 0))

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._samples, None)


def photos(store: Store, half: str) -> Path:
    """The folder of one half, "calibration" or "test"."""

    def split(folder: Path) -> None:
        files = sorted(store.data("photos").iterdir())
        for name, own in (("calibration", files[::2]), ("test", files[1::2])):
            (folder / name).mkdir()
            for file in own:
                shutil.copy(file, folder / name)

    return store.made("photo-halves", split) / half


def folders(store: Store, model: str) -> dict[str, Path]:
    calibration, is_built = photos(store, "calibration"), model == "mobilenet"
    source = store.made(f"{model}/float", write_mobilenet) if is_built else store.export(model)

    def rewrite(folder: Path) -> None:
        flags = ("--filters", "int8", "--calibration", calibration)
        run_module("onnxq", "rewrite", source, "-o", folder / "model.onnx", *flags)

    def quantize(folder: Path) -> None:
        logging.disable(logging.WARNING)  # its advice to preprocess
        quantize_static(
            source / "model.onnx",
            folder / "model.onnx",
            Photos(calibration, source / "model.onnx"),
            per_channel=True,
            reduce_range=True,
            activation_type=QuantType.QUInt8,
            weight_type=QuantType.QInt8,
        )

    return {
        OURS: store.made(f"{model}/int8", rewrite),
        STATIC: store.made(f"{model}/static", quantize),
        FLOAT: source,
    }


def score(store: Store, source: Path, folder: Path) -> dict[str, float]:
    files, images = (source / "model.onnx", folder / "model.onnx"), photos(store, "test")
    return store.score(folder, "photos", lambda: onnxq.compare(*files, images=images))


def prepare(store: Store) -> None:
    for model in MODELS:
        own = folders(store, model)
        for name in (OURS, STATIC):
            score(store, own[FLOAT], own[name])


def tables(store: Store, quick: bool) -> dict[str, Table]:
    heading = ["Model", "Quantized by", "File", "KL", "Same label", "Speed over float32"]
    rows = [[*heading, f"Over {STATIC}"]]
    feed = {"pixel_values": np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)}
    for model, title in MODELS.items():
        own = folders(store, model)
        sessions = [pinned_session(str(folder / "model.onnx"), THREADS) for folder in own.values()]
        runs = [partial(session.run, None, feed) for session in sessions]
        times = dict(zip(own, time_in_turns(runs, 1 if quick else SECONDS), strict=True))
        for name in (OURS, STATIC):
            result = score(store, own[FLOAT], own[name])
            loss = [f"{result['kl']:.3f}", f"{result['top1_agreement']:.0%}"]
            speeds = [
                f"{median_ratio(times[other], times[name]):.2f}×" for other in (FLOAT, STATIC)
            ]
            rows.append([title, name, megabytes(model_bytes(own[name])), *loss, *speeds])
    return {"convolutions": rows}

"""How calibration scales, on Llamas with random weights. Linux only.

    python benchmarks/calibration_scale.py depth
    python benchmarks/calibration_scale.py 1B [--layers 2] [--provider cuda]
    python benchmarks/calibration_scale.py 8B-layer

`depth` times `--max-size` and `compare --html` at some depth, and at ten times that. The others
time the default rewrite and text calibration. 1B needs 10 GB of disk.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from language_models import MODELS, random_llama
from scale import measure, run_command

import onnxq

_ROOT = Path(__file__).parents[1]
_SHAPES = {
    "1B": {},
    "8B-layer": {
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 1,
        "vocab_size": 4096,
    },
    "tiny": MODELS["tiny"],  # for trying the script
}
_WORDS = 100_000


def time_depths(folder: Path, least: int) -> None:
    np.savez(folder / "ids.npz", input_ids=np.random.default_rng(0).integers(256, size=(8, 128)))
    seconds = []
    for layers in (least, 10 * least):
        export = [sys.executable, "-m", "models.export", str(folder), "--layers", str(layers)]
        subprocess.run(export, cwd=_ROOT, check=True, stdout=subprocess.DEVNULL)
        model, output = folder / "model.onnx", folder / "out.onnx"
        budget = round(1.15 * onnxq.rewrite(model, dry_run=True)["output_bytes"])
        options = ("-o", output, "--calibration", folder / "ids.npz", "--max-size", budget)
        report = (model, output, "--windows", 1, "--html", folder / "page.html")
        seconds.append(
            [
                run_command(f"--max-size, {layers} layers", "rewrite", model, *options),
                run_command(f"--html, {layers} layers", "compare", *report),
            ]
        )
    for name, shallow, deep in zip(("--max-size", "compare --html"), *seconds, strict=True):
        print(f"{name}: 10× the depth takes {deep / shallow:.1f}× the time")


def time_shape(folder: Path, shape: dict, provider: str) -> None:
    random_llama(shape, folder / "checkpoint")
    onnxq.export(folder / "checkpoint", folder / "float")
    words = np.random.default_rng(0).integers(4, shape["vocab_size"], _WORDS)
    (folder / "text.txt").write_text(" ".join(f"w{word}" for word in words))
    model = folder / "float" / "model.onnx"
    measure("--method search", model, "--method", "search")
    measure("no options", model)
    measure("--calibration", model, "--calibration", folder / "text.txt", "--provider", provider)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=["depth", *_SHAPES])
    parser.add_argument("--layers", type=int, help="for depth, the smaller count (default 8)")
    parser.add_argument("--provider", default="cpu")
    parser.add_argument("--folder", type=Path, help="for the temporary models")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        if options.what == "depth":
            time_depths(Path(folder), options.layers or 8)
        else:
            layers = {"num_hidden_layers": options.layers} if options.layers else {}
            shape = {**MODELS["1B"], **_SHAPES[options.what], **layers}
            time_shape(Path(folder), shape, options.provider)


if __name__ == "__main__":
    main()

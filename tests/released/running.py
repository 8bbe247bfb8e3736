"""How a release's files are run: once by that release, and then by every later one."""

import subprocess
from pathlib import Path

import numpy as np

import onnxq

CALLER = Path(__file__).with_name("caller.c")
INCLUDE = Path(__file__).parents[2] / "custom_ops" / "include"


def stored_models(release):
    """By name. A graph of a folder is named with the folder."""
    paths = sorted([*release.glob("*.*.onnx"), *release.glob("*/*.onnx")])
    return {path.relative_to(release).as_posix().removesuffix(".onnx"): path for path in paths}


def stored_arrays(file, model):
    with np.load(file) as arrays:
        pairs = (key.rpartition("/") for key in arrays)
        return {name: arrays[f"{owner}/{name}"] for owner, _, name in pairs if owner == model}


def outputs_of(model, feeds):
    session = onnxq.session(model, threads=2)
    names = [value.name for value in session.get_outputs()]
    return dict(zip(names, session.run(None, feeds), strict=True))


def answer(model):
    return onnxq.generate(model, "Once", max_new_tokens=6)


def choices(summary):
    """What a rewrite chose for each site."""
    keys = ("name", "bits", "block_size", "symmetric", "compute")
    return {
        "weights": sorted([weight[key] for key in keys] for weight in summary["weights"]),
        "activations": sorted([row["site"], row["format"]] for row in summary["activations"]),
    }


def run_caller(work):
    """What the C program prints."""
    library, program = Path(onnxq.library_path()), work / "caller"
    flags = ["-std=c99", "-Wall", "-Wextra", "-Werror", f"-Wl,-rpath,{library.parent}"]
    subprocess.run(["cc", CALLER, f"-I{INCLUDE}", library, *flags, "-o", program], check=True)
    return subprocess.check_output([program], text=True)

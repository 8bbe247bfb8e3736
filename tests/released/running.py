"""How a release's files are run: once by that release, and then by every later one."""

import subprocess
from pathlib import Path

import numpy as np

import onnxq

CALLER = Path(__file__).with_name("caller.c")


def outputs_of(model):
    """A model's results on fixed inputs. A Llama reads a padded batch, and has a cache."""
    rng = np.random.RandomState(0)  # the one generator whose stream numpy keeps for good
    session = onnxq.session(model, threads=2)
    types = {value.name: value.type for value in session.get_inputs()}
    if "x" in types:
        dtype = np.float16 if "float16" in types["x"] else np.float32
        feeds = {"x": rng.normal(size=(5, 40)).astype(dtype), "ids": np.int64([0, 31, -1, 7, 7])}
    else:
        mask = np.int64([[1] * 6, [0] + [1] * 5])
        feeds = {
            "input_ids": rng.randint(256, size=(2, 3), dtype=np.int64),
            "attention_mask": mask,
            "position_ids": mask.cumsum(1)[:, 3:] - 1,
            "past_key_values.0.key": rng.normal(size=(2, 2, 3, 16)).astype(np.float32),
            "past_key_values.0.value": rng.normal(size=(2, 2, 3, 16)).astype(np.float32),
        }
    names = [value.name for value in session.get_outputs()]
    return dict(zip(names, session.run(None, feeds), strict=True))


def choices(summary):
    """What a rewrite chose for each site."""
    keys = ("name", "bits", "block_size", "symmetric", "compute")
    return {
        "weights": sorted([weight[key] for key in keys] for weight in summary["weights"]),
        "activations": sorted([row["site"], row["format"]] for row in summary["activations"]),
    }


def run_caller(include, work):
    """What the C program prints, compiled with the headers in `include`."""
    library, program = Path(onnxq.library_path()), work / "caller"
    flags = ["-std=c99", "-Wall", "-Wextra", "-Werror", f"-Wl,-rpath,{library.parent}"]
    subprocess.run(["cc", CALLER, f"-I{include}", library, *flags, "-o", program], check=True)
    return subprocess.check_output([program], text=True)

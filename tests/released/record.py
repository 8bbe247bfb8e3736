"""Record what this checkout promises: `python -m tests.released.record`, once, at each release."""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import onnx

import onnxq
from tests.released import interface, running, sources

ROOT = Path(__file__).parents[2]
LLAMA_RECIPE = """\
block_size = 64
asymmetric = true

[[rule]]
sites = "mlp_down@0"
bits = 8

[[rule]]
sites = "te_like"
exclude = "attn_k_out"
act_format = "e4m3"

[[rule]]
sites = ["attn_v@0"]
skip = true
"""


def write_models(folder, work):
    onnxq.export(sources.save_llama(work / "hub"), folder)
    llama = (folder / "model.onnx").rename(folder / "float.onnx")
    (work / "text.txt").write_text(sources.TEXT)
    (folder / "by_hand.toml").write_text(LLAMA_RECIPE)
    (work / "ops.toml").write_text(sources.ops_recipe())
    for target in ("onnxq", "ort", "qdq"):
        onnxq.rewrite(llama, folder / f"llama.{target}.onnx", target=target)
    onnxq.rewrite(llama, folder / "llama.calibrated.onnx", calibration=work / "text.txt")
    for dtype in ("float32", "float16"):
        model = sources.ops_model(dtype)
        onnxq.rewrite(model, folder / f"ops.{dtype}.onnx", recipe=work / "ops.toml")
    # The recipe as the release itself spells it.
    written = onnxq.rewrite(onnx.load(llama), recipe=folder / "by_hand.toml").model
    metadata = {entry.key: entry.value for entry in written.metadata_props}
    (folder / "written.toml").write_text(metadata["onnxq.settings"])
    return llama


def record(folder, work):
    llama = write_models(folder, work)
    models = sorted(folder.glob("*.*.onnx"))
    outputs = {f"{m.stem}/{name}": y for m in models for name, y in running.outputs_of(m).items()}
    np.savez_compressed(folder / "outputs.npz", **outputs)
    for header in ("include/onnxq.h", "cuda/onnxq_turbomind.h"):
        shutil.copy(ROOT / "custom_ops" / header, folder)
    calls = interface.command_lines(llama, work)
    facts = {
        "python": interface.python_names(),
        "flags": interface.flags(),
        "json": {name: interface.json_keys(arguments) for name, arguments in calls.items()},
        "recipe": running.choices(
            onnxq.rewrite(llama, recipe=folder / "by_hand.toml", dry_run=True)
        ),
        "text": onnxq.generate(folder / "llama.onnxq.onnx", "Once", max_new_tokens=6)["text"],
        "c": running.run_caller(folder, work).splitlines(),
    }
    (folder / "promised.json").write_text(json.dumps(facts, indent=1) + "\n")


if __name__ == "__main__":
    release = Path(__file__).with_name(onnxq.__version__)
    release.mkdir()  # a release's record is never written again
    with tempfile.TemporaryDirectory() as scratch:
        record(release, Path(scratch))

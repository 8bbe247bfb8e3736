"""Record what this checkout promises: `python -m tests.released.record`, once, at each release."""

import json
import tempfile
from pathlib import Path

import numpy as np
import onnx

import onnxq
from tests.released import interface, running, sources

LLAMA_RECIPE = """\
block_size = 64
symmetric = false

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


def write_llamas(folder, work):
    onnxq.export(sources.save_llama(work / "hub"), folder)
    llama = (folder / "model.onnx").rename(folder / "float.onnx")
    (work / "text.txt").write_text(sources.TEXT)
    variants = {target: {"target": target} for target in ("onnxq", "ort", "qdq")}
    variants |= {f"cache_{cache}": {"cache": cache} for cache in ("float16", "int8")}
    variants["calibrated"] = {"calibration": work / "text.txt"}
    for name, options in variants.items():
        onnxq.rewrite(llama, folder / f"llama.{name}.onnx", bits=4, **options)

    (folder / "by_hand.toml").write_text(LLAMA_RECIPE)
    # The recipe as the release itself spells it.
    written = onnxq.rewrite(onnx.load(llama), recipe=folder / "by_hand.toml").model
    metadata = {entry.key: entry.value for entry in written.metadata_props}
    (folder / "written.toml").write_text(metadata["onnxq.settings"])
    return llama


def write_ops(folder, work):
    kinds = {
        "ops": (sources.ops_model, sources.ops_recipe()),
        "widths": (sources.widths_model, sources.widths_recipe()),
    }
    for name, (make, recipe) in kinds.items():
        (work / "recipe.toml").write_text(recipe)
        for dtype in ("float32", "float16"):
            onnxq.rewrite(make(dtype), folder / f"{name}.{dtype}.onnx", recipe=work / "recipe.toml")


def write_families(folder, work):
    for family in sources.FAMILIES:
        onnxq.export(sources.save_family(family, work / f"{family}.hub"), work / family)
    for family in ("bert", "gemma2", "qwen3_moe"):  # as protos, so that no config comes along
        source = onnx.load(work / family / "model.onnx")
        onnxq.rewrite(source, folder / f"{family}.onnxq.onnx")
        if family == "qwen3_moe":
            onnxq.rewrite(source, folder / f"{family}.ort.onnx", target="ort")
    onnxq.rewrite(work / "t5", folder / "t5")


def made_up_feeds(model):
    """A padded batch of 2, with 3 new tokens after 3 old ones where there is a cache."""
    rng = np.random.default_rng(0)
    ports = onnxq.session(model).get_inputs()
    has_past = any(port.name.startswith("past") for port in ports)
    mask = np.int64([[1] * 6, [0] + [1] * 5])
    known = {
        "ids": np.int64([0, 31, -1, 7, 7]),
        "input_ids": rng.integers(256, size=(2, 3)),
        "attention_mask": mask if has_past else mask[:, :3],
        "encoder_attention_mask": mask[:, :3],
        "position_ids": mask.cumsum(1)[:, 3:] - 1,
        "token_type_ids": np.int64([[0, 0, 1], [0, 1, 1]]),
    }
    feeds = {}
    for port in ports:
        free = [2, 3, 3]
        shape = [size if isinstance(size, int) else free.pop(0) for size in port.shape]
        if port.name in known:
            feeds[port.name] = known[port.name]
        elif "int8" in port.type:  # codes, and a scale of 128 × 2^-14
            feeds[port.name] = rng.integers(-127, 128, shape, np.int8)
            feeds[port.name][..., -4:] = [0, -14, 0, 0]
        else:
            dtype = np.float16 if "float16" in port.type else np.float32
            feeds[port.name] = rng.normal(size=shape).astype(dtype)
    return feeds


def record(folder, work):
    llama = write_llamas(folder, work)
    write_ops(folder, work)
    write_families(folder, work)
    inputs, outputs = {}, {}
    for name, model in running.stored_models(folder).items():
        feeds = made_up_feeds(model)
        inputs |= {f"{name}/{port}": array for port, array in feeds.items()}
        outputs |= {f"{name}/{port}": y for port, y in running.outputs_of(model, feeds).items()}
    np.savez_compressed(folder / "inputs.npz", **inputs)
    np.savez_compressed(folder / "outputs.npz", **outputs)
    planned = onnxq.rewrite(llama, recipe=folder / "by_hand.toml", dry_run=True)
    stored = {
        "recipe": running.choices(planned),
        "text": running.answer(folder / "llama.onnxq.onnx")["text"],
        "folders": {"t5": running.answer(folder / "t5")["token_ids"]},
    }
    (folder / "promised.json").write_text(json.dumps(stored, indent=1) + "\n")

    calls = interface.command_lines(llama, work).items()
    shown = {
        "python": interface.python_names(),
        "flags": interface.flags(),
        "json": {name: interface.shown_keys(interface.json_keys(call)) for name, call in calls},
        "c": running.run_caller(work).splitlines(),
    }
    folder.with_name("interface.json").write_text(json.dumps(shown, indent=1) + "\n")


if __name__ == "__main__":
    release = Path(__file__).with_name(onnxq.__version__)
    release.mkdir()  # a release's record is never written again
    with tempfile.TemporaryDirectory() as scratch:
        record(release, Path(scratch))

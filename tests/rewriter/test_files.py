"""Files as people have them, bad input, and failures halfway."""

import errno
import itertools
import json
import os
import subprocess
import sys

import numpy as np
import onnx
import pytest

import onnxq
from onnxq import cli, files
from onnxq.graph import storage
from tests import graphs
from tests.graphs import node, normal

FEEDS = {"x": normal(3, 64)}


def two_layers(seed=0):
    nodes = [
        node("MatMul", ["x", "w"], ["h"]),
        node("Add", ["h", "offsets"], ["s"]),
        node("MatMul", ["s", "v"], ["y"]),
    ]
    constants = {"w": normal(64, 512, seed=seed), "offsets": normal(3, 512), "v": normal(512, 64)}
    return graphs.model(nodes, FEEDS, constants)


def save_external(path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    options = options or {"location": "weights.bin"}
    onnx.save(two_layers(), path, save_as_external_data=True, **options)
    return path


def snapshot(folder):
    return {p.relative_to(folder): p.is_file() and p.read_bytes() for p in folder.rglob("*")}


def command(capsys, *arguments):
    with pytest.raises(SystemExit) as exit:
        cli.main(["rewrite", *map(str, arguments)])
    return exit.value.code, *capsys.readouterr()


def inline(folder):
    onnx.save(two_layers(), folder / "model.onnx")
    return folder / "model.onnx"


def float_data(folder):
    proto = two_layers()
    for tensor in proto.graph.initializer:
        tensor.float_data.extend(np.frombuffer(tensor.raw_data, np.float32))
        tensor.ClearField("raw_data")
    onnx.save(proto, folder / "model.onnx")
    return folder


def hub_cache(folder):
    model = save_external(folder / "snapshots" / "abc" / "onnx" / "model.onnx")
    (folder / "blobs").mkdir()
    for index, file in enumerate(list(model.parent.iterdir())):
        file.rename(folder / "blobs" / str(index))
        file.symlink_to(f"../../../blobs/{index}")
    return model.parent.parent


LAYOUTS = [
    inline,
    float_data,
    hub_cache,
    lambda folder: save_external(folder / "model.onnx"),
    lambda folder: save_external(folder / "m.onnx", all_tensors_to_one_file=False),
    lambda folder: save_external(folder / "my módèl 模型.onnx", location="pöids 重み.bin"),
]


def test_every_layout_gives_the_same_self_contained_bytes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnxq.rewrite(two_layers(), "expected/out é.onnx", compute="float")
    expected = snapshot(tmp_path / "expected")
    assert sorted(map(str, expected)) == ["out é.onnx", "out é.onnx.data"]
    for index, layout in enumerate(LAYOUTS):
        folder = tmp_path / f"source {index} ü"
        folder.mkdir()
        source = layout(folder).relative_to(tmp_path)
        before = snapshot(folder)
        onnxq.rewrite(source, f"{index}/out é.onnx", compute="float")
        assert snapshot(tmp_path / str(index)) == expected and snapshot(folder) == before
    result = graphs.run(tmp_path / "expected" / "out é.onnx", FEEDS)
    graphs.assert_close(result, graphs.run(two_layers(), FEEDS), 0.15)
    stored = onnx.load("expected/out é.onnx", load_external_data=False).graph.initializer
    assert {storage.extent(t).offset % 64 for t in stored if storage.is_external(t)} == {0}


def test_the_default_output_is_beside_the_model_and_is_replaced(tmp_path, capsys):
    inline(tmp_path)
    for block_size in (16, 64):
        code, out, _ = command(capsys, tmp_path, "--block-size", block_size, "--json")
        summary = json.loads(out)
        written = [tmp_path / "model.int4.onnx", tmp_path / "model.int4.onnx.data"]
        assert code == 0 and summary["output"] == str(written[0])
        assert summary["output_bytes"] == sum(file.stat().st_size for file in written)
        assert len(list(tmp_path.iterdir())) == 3


def test_a_dry_run_writes_nothing_and_knows_the_size(tmp_path):
    model = inline(tmp_path)
    planned = onnxq.rewrite(model, tmp_path / "new" / "out.onnx", dry_run=True)
    assert list(tmp_path.iterdir()) == [model]
    assert planned["output_bytes"] == onnxq.rewrite(model, tmp_path / "out.onnx")["output_bytes"]


def test_tokenizer_and_config_go_along_and_overwrite_nothing(tmp_path):
    model = save_external(tmp_path / "in" / "onnx" / "model.onnx")
    files = {"tokenizer.json": "t", "config.json": "c", "genai_config.json": '{"f": "model.onnx"}'}
    for name, text in {**files, "README.md": "r", "notes.txt": "private"}.items():
        (tmp_path / "in" / name).write_text(text)
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "config.json").write_text("mine")
    with pytest.warns(onnxq.OnnxqWarning, match="kept .*config.json"):
        onnxq.rewrite(model, tmp_path / "out")
    assert {
        p.name: p.read_text() for p in (tmp_path / "out").iterdir() if "onnx" not in p.name
    } == {
        "tokenizer.json": "t",
        "config.json": "mine",
        "README.md": "r",
        "genai_config.json": '{"f": "model.int4.onnx"}',
    }


def with_bytes(content):
    return lambda path: path.write_bytes(content)


def edited(edit):
    def apply(path):
        proto = onnx.load(path, load_external_data=False)
        edit(proto.graph)
        path.write_bytes(proto.SerializeToString())

    return apply


def located(text):
    return edited(
        lambda g: storage.point_at(g.initializer[0], storage.Extent(text, 0, 64 * 512 * 4))
    )


def with_weight(value):
    def apply(path):
        with path.with_name("weights.bin").open("r+b") as file:
            file.seek(-4, os.SEEK_END)
            file.write(np.float32(value).tobytes())

    return apply


def nested(graph, depth=40):
    for _ in range(depth):
        branch = graph.node.add(op_type="If", input=["x"], output=["z"]).attribute.add(
            name="then_branch"
        )
        graph = branch.g
    graph.name = "deepest"


LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n"
BAD_INPUTS = {
    "is empty": with_bytes(b""),
    "truncated": with_bytes(two_layers().SerializeToString()[:70_000]),
    "truncated or damaged": with_bytes(two_layers().SerializeToString()[:-6]),
    "Git LFS pointer, not the model": with_bytes(LFS),
    "safetensors": with_bytes((2).to_bytes(8, "little") + b"{}"),
    "torch checkpoint": with_bytes(b"PK\x03\x04" + bytes(60)),
    "not an ONNX model": with_bytes(b"<!doctype html>"),
    "no such file": lambda path: path.unlink(),
    "weights.bin is missing": lambda path: path.with_name("weights.bin").unlink(),
    "weights.bin is too short": lambda path: os.truncate(path.with_name("weights.bin"), 999),
    "weights.bin is a Git LFS": lambda path: path.with_name("weights.bin").write_bytes(LFS),
    "'w' has dimensions [64, 512, 2]": edited(lambda g: g.initializer[0].dims.append(2)),
    "over the limit": edited(lambda g: g.initializer[0].dims.append(2**40)),
    "negative dimensions": edited(lambda g: g.initializer[0].dims.extend([-1, -1])),
    "absolute data location": lambda path: located(str(path.with_name("weights.bin")))(path),
    "outside the model's folder": located("sub/../../in/weights.bin"),
    "cycle": edited(lambda g: g.node[1].input.append("y")),
    "'ghost' is used, but nothing defines it": edited(lambda g: g.node[1].input.append("ghost")),
    "'h' is defined twice": edited(lambda g: g.node[1].output.append("h")),
    "lacks an input": edited(lambda g: g.node[0].input.pop()),
    "wrong type of 'axis'": edited(lambda g: g.node.append(node("Softmax", "x", "z", axis="last"))),
    "nested deeper than the limit": edited(nested),
    "weight 'v' holds NaN": with_weight(np.nan),
    "'v' holds NaN or infinity": with_weight(np.inf),
}


@pytest.mark.parametrize("cause", BAD_INPUTS)
def test_bad_input_exits_2_with_the_cause_and_writes_nothing(cause, tmp_path, capsys):
    model = save_external(tmp_path / "in" / "model.onnx")
    BAD_INPUTS[cause](model)
    before = snapshot(tmp_path)
    code, out, error = command(capsys, model, "-o", tmp_path / "new" / "deep" / "out.onnx")
    assert (code, out) == (2, "") and cause in error and error.count("\n") == 1
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    "arguments",
    [
        "--block-size 33",
        "--target tflite",
        "--method gptq",
        "--clip-percentile 0",
        "--sites mlp_dwn",
        "--sites mlp_down",
        "--exclude weights",
        "--compute half",
        "--max-size lots",
        "--recipe absent.toml",
        "--calibration absent.txt",
        "--seed -1",
        "--frobnicate",
    ],
)
def test_a_bad_option_exits_2(arguments, tmp_path, capsys):
    model = inline(tmp_path)
    code, _, error = command(capsys, model, *arguments.split())
    assert code == 2 and "rror: " in error and list(tmp_path.iterdir()) == [model]


@pytest.mark.parametrize(
    "output", ["model.onnx", "w.onnx.data", "w.onnx", "link.onnx", "hard.onnx", "new/../model.onnx"]
)
def test_no_file_of_the_input_is_overwritten(output, tmp_path, capsys):
    model = save_external(tmp_path / "model.onnx", location="w.onnx.data")
    (tmp_path / "link.onnx").symlink_to(model)
    (tmp_path / "hard.onnx").hardlink_to(model)
    before = snapshot(tmp_path)
    code, _, error = command(capsys, model, "-o", tmp_path / output)
    assert code == 2 and "would overwrite the input" in error and snapshot(tmp_path) == before


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
def test_a_failure_while_writing_keeps_the_old_output(failure, tmp_path, monkeypatch, capsys):
    model = inline(tmp_path)
    onnxq.rewrite(model)
    before = snapshot(tmp_path)

    def fail(_):
        raise failure

    monkeypatch.setattr(os, "fsync", fail)
    code, _, error = command(capsys, model, "--block-size", "64")
    assert code == (2 if isinstance(failure, OSError) else 130) and snapshot(tmp_path) == before
    assert code == 130 or "model.int4.onnx: No space left" in error


def test_at_no_moment_is_a_model_paired_with_the_wrong_data(tmp_path, monkeypatch):
    def pair():
        files = (tmp_path / "m.onnx", tmp_path / "m.onnx.data")
        return tuple(file.read_bytes() if file.exists() else None for file in files)

    def watched(function):
        def call(*arguments, **options):
            function(*arguments, **options)
            moments.append(pair())

        return call

    onnxq.rewrite(two_layers(), tmp_path / "m.onnx")
    moments = [pair()]
    for name in ("replace", "rename", "unlink", "fsync"):
        monkeypatch.setattr(os, name, watched(getattr(os, name)))
    onnxq.rewrite(two_layers(seed=1), tmp_path / "m.onnx", block_size=16)
    states = [state for state, _ in itertools.groupby(moments) if state[0] is not None]
    assert states == [moments[0], pair()] and moments[0] != pair()


def test_two_writers_do_not_share_an_output(tmp_path):
    with (
        pytest.raises(onnxq.InputError, match="another process"),
        files.staged(tmp_path / "m.onnx"),
    ):
        onnxq.rewrite(two_layers(), tmp_path / "m.onnx")


def test_names_from_a_model_stay_plain_text(tmp_path, capsys):
    name = "[red]\x1b[2J\x07:smile:"
    proto = graphs.model([node("Add", ["x", name], ["y"])], FEEDS, {name: normal(16, 16, 8)})
    onnx.save(proto, tmp_path / "m.onnx")
    _, out, error = command(capsys, tmp_path / "m.onnx")
    assert r"[red]\x1b[2J\x07:smile:" in out and "\x1b" not in out + error


def test_a_terminal_without_unicode_gets_escapes(tmp_path):
    source = save_external(tmp_path / "模型.onnx")
    line = [sys.executable, "-m", "onnxq", "rewrite", source]
    done = subprocess.run(line, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert done.returncode == 0, done.stderr
    assert rb"\u6a21\u578b.int4.onnx" in done.stdout


def test_rewrite_needs_neither_torch_nor_onnxruntime_and_help_not_even_onnx(tied_llama, tmp_path):
    def run(blocked, *arguments):
        script = f"import sys; sys.modules.update(dict.fromkeys({blocked})); import onnxq.__main__"
        environment = os.environ | {"PYTHONHASHSEED": str(len(blocked))}
        line = [sys.executable, "-c", script, *map(str, arguments)]
        return subprocess.run(line, capture_output=True, text=True, env=environment)

    assert "rewrite" in run(["numpy", "onnx"], "--help").stdout
    blocked = ["torch", "onnxruntime", "transformers"]
    sites = ("--sites", "all")
    assert (
        run(blocked, "rewrite", tied_llama, *sites, "-o", tmp_path / "a" / "m.onnx").returncode == 0
    )
    onnxq.rewrite(tied_llama, tmp_path / "b" / "m.onnx", sites="all")
    assert snapshot(tmp_path / "a") == snapshot(tmp_path / "b")
    refusal = run(
        blocked, "rewrite", tied_llama, "--calibration", "self", "-o", tmp_path / "c.onnx"
    )
    assert refusal.returncode == 2 and "'cpu' extra" in refusal.stderr

"""The weights of convolutions and recurrent layers: 8 bits in the file, float once loaded."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import onnxq
from onnxq.rewriter.printing import print_summary
from tests import graphs
from tests.graphs import LEVELS, TARGETS, node, normal

# The op, its attributes, and the shapes of its input and its filters.
LAYERS = {
    "3x3": ("Conv", {"pads": [1] * 4}, (2, 16, 6, 6), [(32, 16, 3, 3)]),
    "1x1": ("Conv", {"strides": [2, 2]}, (1, 64, 4, 4), [(32, 64, 1, 1)]),
    "prime row": ("Conv", {}, (1, 67, 5), [(16, 67, 1)]),
    "depthwise": ("Conv", {"group": 256}, (1, 256, 9), [(256, 1, 4)]),
    "3d": ("Conv", {}, (1, 3, 4, 4, 4), [(16, 3, 3, 3, 3)]),
    "transposed": ("ConvTranspose", {"strides": [2]}, (1, 24, 5), [(24, 16, 4)]),
    "transposed in groups": ("ConvTranspose", {"group": 4}, (1, 32, 3, 3), [(32, 8, 2, 2)]),
    "LSTM": (
        "LSTM",
        {"hidden_size": 16, "direction": "bidirectional"},
        (5, 2, 40),
        [(2, 64, 40), (2, 64, 16)],
    ),
    "GRU": ("GRU", {"hidden_size": 32}, (5, 2, 20), [(1, 96, 20), (1, 96, 32)]),
    "RNN": ("RNN", {"hidden_size": 32}, (5, 1, 32), [(1, 32, 32), (1, 32, 32)]),
}
X, W = normal(1, 16, 9), normal(16, 16, 5, seed=1)


def layer(name, dtype=np.float32, **options):
    op, attributes, shape, filters = LAYERS[name]
    weights = {f"w{i}": normal(*s, seed=i + 1, dtype=dtype) / 8 for i, s in enumerate(filters)}
    outputs = ["", "y"] if op == "GRU" else ["y"]
    feeds = {"x": normal(*shape, dtype=dtype)}
    nodes = [node(op, ["x", *weights], outputs, name="layer", **attributes)]
    return graphs.model(nodes, feeds, weights, dtype=dtype, **options), feeds


@pytest.mark.parametrize(("groups", "inputs", "outputs"), [(2, 32, 32), (4, 8, 16), (64, 1, 4)])
def test_each_output_channel_of_a_grouped_conv_transpose_has_its_own_scales(
    groups, inputs, outputs
):
    gains = np.geomspace(1e-3, 1, outputs, dtype=np.float32)[:, None]
    weight = normal(groups * inputs, outputs, 8) * gains
    feeds = {"x": normal(1, groups * inputs, 9)}
    original = graphs.model([node("ConvTranspose", "xw", "y", group=groups)], feeds, {"w": weight})
    summary = graphs.rewrite(original)
    assert quantized(summary) == ["w"]
    (actual,), (expected,) = (graphs.run(each, feeds)[0] for each in (summary.model, original))
    graphs.assert_close(actual, expected, 0.02)


def mixed():
    """A convolution, a GRU and a product in a row."""
    nodes = [
        node("Conv", "xc", "a", name="front"),
        node("Transpose", "a", "t", perm=[2, 0, 1]),
        node("GRU", "twr", "h", name="middle", hidden_size=64),
        node("MatMul", "hm", "y", name="back"),
    ]
    shapes = {"c": (16, 16, 5), "w": (1, 192, 16), "r": (1, 192, 64), "m": (64, 512)}
    weights = {name: normal(*shape) / 8 for name, shape in shapes.items()}
    return graphs.model(nodes, {"x": X}, weights)


def loaded_ops(proto, path, library=False):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(path), 3
    if library:
        options.register_custom_ops_library(onnxq.library_path())
    onnxruntime.InferenceSession(proto.SerializeToString(), options)
    return sorted(graphs.ops(onnx.load(path)))


def quantized(summary):
    return sorted(entry["name"] for entry in summary["weights"])


def reasons(summary):
    return {entry["name"]: entry["reason"] for entry in summary["skipped"]}


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("target", TARGETS)
def test_a_layer_loads_as_the_float_one_does(target, name, dtype, tmp_path):
    original, feeds = layer(name, dtype)
    summary = graphs.rewrite(original, target=target)
    onnx.checker.check_model(summary.model, full_check=True)
    assert len(summary["weights"]) == len(original.graph.initializer) and not summary["skipped"]
    graphs.assert_runs_alike(original, summary.model, feeds, 0.015, LEVELS)
    expected = loaded_ops(original, tmp_path / "loaded.onnx")
    for library in (False, True):
        assert loaded_ops(summary.model, tmp_path / "loaded.onnx", library) == expected


@pytest.mark.parametrize("name", ["3x3", "transposed"])
@pytest.mark.parametrize("span", [1e3, 1e12])
def test_a_quiet_output_channel_keeps_its_precision(name, span):
    original, feeds = layer(name)
    weight = numpy_helper.to_array(original.graph.initializer[0]).copy()
    channels = weight if name == "3x3" else weight.swapaxes(0, 1)
    channels[::2] /= span
    original.graph.initializer[0].CopyFrom(numpy_helper.from_array(weight, "w0"))
    (expected,), (actual,) = (
        graphs.run(m, feeds) for m in (original, graphs.rewrite(original).model)
    )
    graphs.assert_close(actual.swapaxes(0, 1), expected.swapaxes(0, 1), 0.02)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("target", TARGETS)
def test_filters_in_branches(target, dtype, tmp_path):
    outer = graphs.graph([node("Conv", "xw", "t")], outputs="t", dtype=dtype)
    own = {"v": -W.astype(dtype)}
    inner = graphs.graph([node("Conv", "xv", "t")], constants=own, outputs="t", dtype=dtype)
    feeds = {"x": X.astype(dtype), "flag": np.array(True)}
    choice = node("If", ["flag"], "y", then_branch=outer, else_branch=inner)
    original = graphs.model([choice], feeds, {"w": W.astype(dtype)}, dtype=dtype)
    summary = graphs.rewrite(original, tmp_path / "q.onnx", target=target)
    assert graphs.large_floats(summary.model) == []
    for flag in (True, False):
        given = {**feeds, "flag": np.array(flag)}
        for level in LEVELS:
            actual = graphs.run(summary["output"], given, level=level)
            graphs.assert_close(actual, graphs.run(original, given), 0.01)
    path = tmp_path / "loaded.onnx"
    assert loaded_ops(summary.model, path) == loaded_ops(original, path)


def spelled(name):
    conv, weights, functions = node("Conv", "xw", "y"), {"v": W}, []
    if name == "Constant":
        nodes, weights = [node("Constant", [], "w", value=numpy_helper.from_array(W)), conv], {}
    elif name == "Cast":
        nodes = [node("Cast", "v", "w", to=TensorProto.FLOAT), conv]
        weights = {"v": W.astype(np.float16)}
    elif name == "weight norm":
        nodes = [node("ReduceL2", "v", "n", axes=[1, 2]), node("Div", "vn", "w"), conv]
    elif name == "shared":
        again = node("ConvTranspose", "av", "y")
        nodes = [node("Identity", "v", "w"), node("Conv", "xw", "a"), again]
    elif name == "shape read":
        count = [node("Size", "v", "s"), node("Cast", "s", "f", to=TensorProto.FLOAT)]
        nodes = [*count, node("Conv", "xv", "a"), node("Div", "af", "y")]
    else:
        opsets = [helper.make_opsetid("", 17)]
        functions = [helper.make_function("local", "Layer", "xw", "y", [conv], opsets)]
        nodes = [node("Layer", "xv", "y", domain="local")]
    return graphs.model(nodes, {"x": X}, weights, functions=functions)


@pytest.mark.parametrize(
    "name", ["Constant", "Cast", "weight norm", "shared", "shape read", "function"]
)
def test_a_filter_is_found_and_stored_once(name):
    original = spelled(name)
    summary = graphs.rewrite(original)
    assert len(summary["weights"]) == 1 and graphs.large_floats(summary.model) == []
    graphs.assert_runs_alike(original, summary.model, {"x": X}, 0.015, LEVELS)


@pytest.mark.parametrize(("opset", "raised"), [(6, 7), (7, 7), (11, 11), (22, 22)])
def test_the_opset_rises_only_for_broadcasting(opset, raised):
    original, feeds = layer("1x1", opset=opset)
    summary = graphs.rewrite(original, target="qdq")
    assert summary["opset"] == raised
    expected = ReferenceEvaluator(original).run(None, feeds)
    graphs.assert_close(graphs.run(summary.model, feeds), expected, 0.01)


def test_openvino_runs_it():
    openvino = pytest.importorskip("openvino")
    original = mixed()
    core = openvino.Core()
    rewritten = graphs.rewrite(original, target="qdq", sites="filters").model
    read = core.read_model(rewritten.SerializeToString(), b"")
    compiled = core.compile_model(read, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    graphs.assert_close([compiled({"x": X})[0]], graphs.run(original, {"x": X}), 0.02)


def test_what_stays_float_and_why():
    weights = {
        "small": normal(4, 16, 3),
        "default": W,
        "added": W,
        "stft": normal(18, 1, 64),
        "istft": normal(16, 1, 64),
        "gains": normal(1024, 1, 1, dtype=np.float16),
    }
    nodes = [
        *(node("Conv", ["x", name], [f"y_{name}"]) for name in ("small", "default", "stft")),
        node("ConvTranspose", ["x", "istft"], ["y_istft"]),
        node("Conv", ["half", "gains"], ["y_gains"], group=1024),
        node("Conv", ["x", "added"], ["a"]),
        node("Add", ["a", "added"], ["y"]),
    ]
    feeds = {"x": X, "default": W, "half": normal(1, 1024, 2, dtype=np.float16)}
    summary = graphs.rewrite(graphs.model(nodes, feeds, weights))
    causes = ["under 1,024", "overridable", "only add bytes", "STFT", "STFT", "not get smaller"]
    assert summary["weights"] == []
    for name, cause in zip(weights, causes, strict=True):
        assert cause in reasons(summary)[name]


def test_a_filter_is_not_quantized_twice():
    once = graphs.rewrite(mixed()).model
    assert graphs.rewrite(once)["weights"] == []


def test_infinity_is_refused_with_a_way_out():
    original = graphs.model([node("Conv", "xw", "y")], {"x": X}, {"w": W * np.inf})
    with pytest.raises(onnxq.InputError, match="--exclude 'weight:w'"):
        onnxq.rewrite(original)


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({}, "cmrw"),
        ({"sites": "weights"}, "m"),
        ({"sites": "filters"}, "crw"),
        ({"exclude": "filters"}, "m"),
        ({"exclude": "conv"}, "mrw"),
        ({"exclude": "recurrent"}, "cm"),
        ({"exclude": "rnn_hidden"}, "cmw"),
        ({"exclude": "node:middle"}, "cm"),
        ({"exclude": "weight:c"}, "mrw"),
    ],
    ids=str,
)
def test_selectors(options, names):
    summary = graphs.rewrite(mixed(), **options)
    assert quantized(summary) == list(names)
    cause = "excluded" if "exclude" in options else "not selected"
    assert [n for n, why in reasons(summary).items() if cause in why] == [
        name for name in "cwrm" if name not in names
    ]


@pytest.mark.parametrize(
    ("recipe", "bits"),
    [
        ('version = 1\nsites = ["weights"]', {"m": 4}),  # as 0.1.0 wrote them
        ('sites = "weights"\n[[rule]]\nsites = "all"\nbits = 8', {"m": 8}),
        ('[[rule]]\nsites = "weight:*"\nbits = 4', {"m": 4, "c": 8, "w": 8, "r": 8}),
        ('[[rule]]\nsites = "recurrent"\nskip = true', {"m": 4, "c": 8}),
    ],
)
def test_a_recipe(recipe, bits, tmp_path):
    (tmp_path / "r.toml").write_text(recipe)
    summary = graphs.rewrite(mixed(), recipe=tmp_path / "r.toml")
    assert {entry["name"]: entry["bits"] for entry in summary["weights"]} == bits


def test_options_that_cannot_apply_say_so(tmp_path):
    (tmp_path / "r.toml").write_text('[[rule]]\nsites = "conv"\nbits = 4')
    with pytest.raises(onnxq.InputError, match="line 1: filters are always 8-bit"):
        onnxq.rewrite(mixed(), recipe=tmp_path / "r.toml")
    with pytest.warns(onnxq.OnnxqWarning, match="--bits had no effect"):
        onnxq.rewrite(layer("3x3")[0], bits=4)
    with pytest.warns(onnxq.OnnxqWarning, match="TensorRT .* --exclude filters"):
        onnxq.rewrite(layer("3x3")[0], target="qdq")


def test_the_dry_run_and_the_summary(tmp_path, capsys):
    onnx.save(mixed(), tmp_path / "m.onnx")
    dry, real = (graphs.rewrite(tmp_path / "m.onnx", dry_run=flag) for flag in (True, False))
    written = sum(path.stat().st_size for path in tmp_path.glob("m.int4.*"))
    assert dry["output_bytes"] == real["output_bytes"] == written
    conv = next(entry for entry in dry["weights"] if entry["name"] == "c")
    assert (conv["expanded"], conv["block_size"], conv["bytes"]) == (True, 40, 16 * (80 + 2 * 2))
    print_summary(dry)
    assert "save bytes, but not time" in capsys.readouterr().out


def test_calibration_a_budget_and_compare(tmp_path):
    source, data = tmp_path / "m.onnx", tmp_path / "data.npz"
    onnx.save(mixed(), source)
    np.savez(data, x=normal(64, 16, 9))
    limit = graphs.rewrite(source, dry_run=True, bits=8)["output_bytes"] + 2000
    summary = graphs.rewrite(source, calibration=data, max_size=limit)
    assert summary["output_bytes"] <= limit
    choices = {e["name"]: (e["bits"], e["calibrated"]) for e in summary["weights"]}
    assert choices == {"m": (8, True), **dict.fromkeys("cwr", (8, False))}
    again = graphs.rewrite(source, tmp_path / "again.onnx", recipe=summary["recipe"])
    assert again["weights"] == summary["weights"]
    report = onnxq.compare(source, summary["output"], inputs=data, by_site=True, min_cosine=0.999)
    errors = {entry["weight"]: entry["own_error"] for entry in report["sites"]}
    assert report["passed"] and errors.keys() == set("cwrm")
    assert all(0 < error < 0.02 for error in errors.values())


def test_a_budget_for_filters_alone_needs_no_data():
    original, _ = layer("3x3")
    assert onnxq.rewrite(original, max_size="7kB")["output_bytes"] <= 7000
    with pytest.raises(onnxq.InputError, match="cannot be met"):
        onnxq.rewrite(original, max_size="4kB")

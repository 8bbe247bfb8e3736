"""`--filters int8`: ONNX Runtime fuses what is written, and the result is the float model's."""

import tomllib
from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

import onnxq
from onnxq.rewriter import lossy_convolutions
from onnxq.rewriter.calibration.convolutions.weights import _patches
from onnxq.rewriter.printing import print_summary
from tests import graphs
from tests.graphs import LEVELS, TARGETS, node, normal

pytestmark = pytest.mark.filterwarnings("error::onnxq.OnnxqWarning")


class Net:
    """A graph of Convs, built a node at a time. Its input is "x"."""

    def __init__(self, channels=32, size=(8, 8), dtype=np.float32):
        self.shape, self.dtype = (channels, *size), dtype
        self.nodes, self.constants, self.rank = [], {}, len(size)

    def constant(self, values, name=None, dtype=None):
        name = name or f"c{len(self.constants)}"
        self.constants[name] = np.asarray(values, dtype or self.dtype)
        return name

    def op(self, op, *inputs, **attributes):
        self.nodes.append(node(op, inputs, [f"t{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def conv(self, x, inputs=32, outputs=32, kernel=3, *, gains=1, name=None, **attributes):
        shape = (outputs, inputs // attributes.get("group", 1), *[kernel] * self.rank)
        weight = normal(*shape, seed=len(self.nodes)) / np.prod(shape[1:]) ** 0.5
        bias = self.constant(normal(outputs, seed=99) / 4 * np.ravel(gains)[0])
        if "auto_pad" not in attributes:
            attributes.setdefault("pads", [kernel // 2] * 2 * self.rank)
        return self.op("Conv", x, self.constant(weight * gains, name), bias, **attributes)

    def inputs(self, count, seed):
        return normal(count, *self.shape, seed=seed, dtype=self.dtype)

    def model(self, *outputs, opset=17):
        feeds, outputs = {"x": self.inputs(1, 0)}, outputs or self.nodes[-1].output
        return graphs.model(
            self.nodes, feeds, self.constants, outputs, opset=opset, dtype=self.dtype
        )


def session(model, level=LEVELS[-1], saved=None):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.log_severity_level = level, 3
    options.optimized_model_filepath = str(saved or "")
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def error(source, result, inputs, level=LEVELS[-1]):
    """The largest relative error of any output."""

    def outputs(opened):
        runs = [opened.run(None, {"x": x[None]}) for x in inputs]
        return [np.stack(each, dtype=float) for each in zip(*runs, strict=True)]

    pairs = zip(outputs(session(source)), outputs(session(result, level)), strict=True)
    return np.max([np.linalg.norm(a - b) / np.linalg.norm(a) for a, b in pairs])


@pytest.fixture
def rewrite(tmp_path):
    def rewrite(net, model=None, inputs=None, **options):
        np.savez(tmp_path / "data.npz", x=net.inputs(16, 1) if inputs is None else inputs)
        options = {"filters": "int8", "check": False, **options}
        return onnxq.rewrite(model or net.model(), calibration=tmp_path / "data.npz", **options)

    return rewrite


@pytest.fixture
def fused(tmp_path):
    """The count of each op in the graph that ONNX Runtime runs."""

    def fused(model):
        session(model, saved=tmp_path / "optimized.onnx")
        return Counter(each.op_type for each in onnx.load(tmp_path / "optimized.onnx").graph.node)

    return fused


def mixed():
    """Each kind of node that stays in 8 bits, between seven Convs."""
    n = Net()
    x = n.op("MaxPool", n.op("Relu", n.conv("x")), kernel_shape=[2, 2], strides=[2, 2])
    branch = n.conv(n.op("Clip", n.conv(x, group=32), n.constant(0), n.constant(1.5)))
    x = n.op("Relu", n.op("Add", x, branch))
    gate = n.op("Sigmoid", n.conv(n.op("GlobalAveragePool", x), kernel=1))
    other = n.op("AveragePool", n.op("LeakyRelu", n.conv(x)), kernel_shape=[3, 3], pads=[1] * 4)
    x = n.op("Concat", n.op("Mul", x, gate), other, axis=1)
    x = n.op("Resize", x, "", n.constant([1, 1, 2, 2]), mode="nearest")
    n.conv(n.op("Relu", n.conv(x, 64)))
    return n


def chain(net=None, **first):
    net = net or Net()
    net.conv(net.op("Relu", net.conv("x", name="first", **first)), name="second")
    return net


def reasons(summary):
    return {entry["name"]: entry["reason"] for entry in summary["skipped"]}


def integer(summary):
    return [entry["name"] for entry in summary["weights"] if entry["compute"] == "int8"]


@pytest.mark.parametrize("target", ["onnxq", "ort"])
def test_onnx_runtime_stays_in_integers_from_the_first_conv_to_the_last(target, rewrite, fused):
    net = mixed()
    summary = rewrite(net, target=target)
    onnx.checker.check_model(summary.model, full_check=True)
    ops = fused(summary.model)
    assert (ops["QLinearConv"], ops["QuantizeLinear"], ops["DequantizeLinear"]) == (7, 1, 1)
    for op in ("Add", "Mul", "Concat", "Sigmoid", "LeakyRelu", "AveragePool", "GlobalAveragePool"):
        assert ops[f"QLinear{op}"] == 1
    for level in (LEVELS[0], LEVELS[-1]):
        assert error(net.model(), summary.model, net.inputs(4, 2), level) < 0.04
    assert Counter(entry["site"] for entry in summary["activations"]) == {
        "conv_in": 7,
        "conv_out": 7,
    }


def test_qdq_breaks_none_of_tensorrts_rules(rewrite, fused):
    net = mixed()
    result = rewrite(net, target="qdq").model  # a broken rule would warn
    onnx.checker.check_model(result, full_check=True)
    values = {each.name: numpy_helper.to_array(each) for each in result.graph.initializer}
    pairs = [each for each in result.graph.node if each.op_type.endswith("uantizeLinear")]
    for _, scale, zero in (each.input for each in pairs):
        assert values[zero].dtype == np.int8 and not values[zero].any() and values[scale].min() > 0
    assert error(net.model(), result, net.inputs(4, 2)) < 0.06
    assert fused(rewrite(chain(), target="qdq").model)["QLinearConv"] == 2


@pytest.mark.parametrize("target", TARGETS)
def test_no_sum_saturates_where_weights_and_inputs_are_all_at_their_largest(target, rewrite):
    net = Net()
    net.conv(net.conv(net.conv("x", name="dense"), group=32, name="depthwise"), name="last")
    for name in ("dense", "depthwise", "last"):
        net.constants[name] = np.ones_like(net.constants[name])
    inputs = np.ones((4, *net.shape), np.float32)
    result = rewrite(net, inputs=inputs, target=target).model
    assert error(net.model(), result, inputs[:1]) < 0.02
    # That shows nothing on a processor with VNNI, so look at the codes as well.
    for codes in map(numpy_helper.to_array, result.graph.initializer):
        if codes.shape == (32, 32, 3, 3):
            assert 2 * 255 * np.abs(codes.astype(int)).max() < 2**15


@pytest.mark.parametrize(
    ("size", "first"),
    [
        ((24,), {"kernel": 5, "dilations": [2]}),
        ((4, 4, 4), {}),
        ((9, 9), {"strides": [2, 2], "auto_pad": "SAME_LOWER", "kernel": 4}),
        ((8, 8), {"group": 32}),
    ],
)
def test_other_shapes(size, first, rewrite, fused):
    net = chain(Net(size=size), **first)
    if len(size) == 1:
        net.conv(net.nodes[-1].output[0], kernel=5)
    summary = rewrite(net)
    assert fused(summary.model)["QLinearConv"] == len(summary["weights"]) >= 2
    assert error(net.model(), summary.model, net.inputs(4, 2)) < 0.04


def test_each_group_is_fitted_to_its_own_inputs(rewrite, fused):
    net = Net(64)
    net.conv("x", 64, 64, group=2)
    inputs = net.inputs(20, 1) * np.geomspace(0.2, 5, 64, dtype=np.float32)[:, None, None]
    result = rewrite(net, inputs=inputs[:16]).model
    assert fused(result)["QLinearConv"] == 1 and error(net.model(), result, inputs[16:]) < 0.04


@pytest.mark.parametrize(
    "attributes",
    [
        {"pads": [2, 0, 1, 1], "strides": [2, 1], "dilations": [1, 2]},
        {"auto_pad": "SAME_UPPER", "strides": [2, 3]},
        {"auto_pad": "SAME_LOWER", "strides": [3, 2]},
        {"auto_pad": "VALID"},
    ],
)
def test_patches_are_what_the_conv_multiplies(attributes):
    x, weight = normal(2, 3, 7, 8), normal(4, 3, 2, 3, seed=1)
    model = graphs.model([node("Conv", ["x", "w"], ["y"], **attributes)], {"x": x}, {"w": weight})
    (expected,) = session(model).run(None, {"x": x})
    (conv,) = onnxq.graph.load(model).graph.nodes
    made = np.einsum("pct,nct->pn", _patches(x, conv, (2, 3), 10**6, 0), weight.reshape(4, 3, -1))
    np.testing.assert_allclose(made, np.moveaxis(expected, 1, -1).reshape(-1, 4), atol=1e-5)


def test_channels_of_very_different_ranges_are_evened_out_along_a_residual_stream(rewrite):
    net, gains = Net(), np.geomspace(1, 300, 32).reshape(-1, 1, 1, 1)
    undo = 1 / gains.swapaxes(0, 1)
    stream = net.op("Relu", net.conv("x", gains=gains))
    branch = net.conv(net.op("Relu", net.conv(stream, gains=undo)), gains=gains)
    net.conv(net.op("Relu", net.op("Add", stream, branch)), gains=undo)

    evened = rewrite(net)
    assert len(integer(evened)) == 4
    assert error(net.model(), evened.model, net.inputs(4, 2)) < 0.04
    plain = rewrite(net, channel_scales=False)
    assert len(integer(plain)) < 4 or error(net.model(), plain.model, net.inputs(4, 2)) > 0.1


def test_weights_are_rounded_against_their_inputs_and_the_bias_takes_the_mean(rewrite):
    net = Net()
    net.conv("x", pads=[0] * 4)
    alike = np.einsum("ij...,jc->ic...", normal(40, 3, 8, 8), normal(3, 32, seed=5))
    fitted, nearest = (
        error(net.model(), rewrite(net, inputs=alike[:32], method=method).model, alike[32:])
        for method in ("gptq", "rtn")
    )
    assert fitted < 0.95 * nearest

    net.constants["c1"] -= net.constants["c1"].mean(axis=(1, 2, 3), keepdims=True)
    offset = net.inputs(20, 1) + 8  # which the float weights cancel, and rounded ones do not
    result = rewrite(net, inputs=offset[:16], method="rtn").model
    assert error(net.model(), result, offset[16:]) < 0.04


def test_a_silu_runs_in_float_on_the_true_values(rewrite, fused):
    net = Net()
    x = net.conv("x", gains=np.geomspace(0.1, 10, 32).reshape(-1, 1, 1, 1))
    net.conv(net.op("Mul", x, net.op("Sigmoid", x)))
    result = rewrite(net).model
    assert (fused(result)["QLinearConv"], fused(result)["QLinearMul"]) == (2, 0)
    assert error(net.model(), result, net.inputs(4, 2)) < 0.04


def test_a_clip_still_holds(rewrite):
    net = Net()
    gains = np.geomspace(0.05, 8, 32).reshape(-1, 1, 1, 1)
    net.op("Clip", net.conv("x", gains=gains), net.constant(0), net.constant(6))
    (y,) = session(rewrite(net).model).run(None, {"x": 50 * net.inputs(1, 2)})
    assert y.min() == 0 and 5.9 < y.max() <= 6.0001


def test_dead_channels_keep_their_bias(rewrite):
    net = chain()
    net.constants["second"][:4] *= np.array([0, 1e-12, 1e-7, 1e-30], "f").reshape(-1, 1, 1, 1)
    net.constants["first"][:2] = 0
    x = net.inputs(1, 2)
    expected, got = (session(m).run(None, {"x": x})[0] for m in (net.model(), rewrite(net).model))
    np.testing.assert_allclose(got[0, :4], expected[0, :4], atol=0.03)


def test_outputs_and_float_readers_in_the_middle_get_their_own_values(rewrite, fused):
    net = Net()
    before = net.conv("x")
    after = net.op("Relu", net.conv(before))
    last = net.conv(net.op("Add", net.op("Tanh", after), net.conv(after)))
    model = net.model(before, after, last, net.op("Cast", net.op("Shape", after), to=1))
    result = rewrite(net, model).model
    assert result.graph.output == model.graph.output and fused(result)["QLinearConv"] == 4
    assert error(model, result, net.inputs(4, 2)) < 0.04


def test_float16_and_an_old_opset(rewrite, fused):
    for net, opset in ((chain(Net(dtype=np.float16)), 17), (chain(), 9)):
        result = rewrite(net, net.model(opset=opset)).model
        onnx.checker.check_model(result, full_check=True)
        assert fused(result)["QLinearConv"] == 2
        assert error(net.model(opset=opset), result, net.inputs(4, 2)) < 0.04


def test_padding_batch_norm_and_constants_are_folded_in(rewrite, fused):
    net = Net()
    x = net.conv("x", name="first")
    statistics = [net.constant(np.abs(normal(32, seed=seed)) + 0.5) for seed in range(4)]
    x = net.op("Relu", net.op("BatchNormalization", x, *statistics, epsilon=0.1))
    x = net.op("Pad", x, net.constant([0, 0, 1, 0, 0, 0, 2, 1], dtype=np.int64))
    x = net.op("Mul", net.constant(normal(32, 1, 1)), net.conv(x, name="second"))
    net.op("Add", x, net.constant(normal(1, 32, 1, 1)))
    summary = rewrite(net)
    ops = fused(summary.model)
    assert integer(summary) == ["first", "second"]
    assert (ops["QLinearConv"], ops["QuantizeLinear"], ops["Pad"]) == (2, 1, 0)
    assert error(net.model(), summary.model, net.inputs(4, 2)) < 0.04


def test_what_cannot_gain_stays_in_float_with_its_reason(rewrite, fused):
    net = Net(3)
    x = net.op("Relu", net.conv(net.conv("x", 3, name="stem"), name="fast"))
    x = net.conv(net.conv(x, group=8, name="grouped"), name="also fast")
    x = net.op("ConvTranspose", x, net.constant(normal(32, 32, 2, 2) / 8, "transposed"))
    shared = net.constant(normal(32, 32, 3, 3) / 16, "shared")
    x = net.op("Tanh", net.op("Conv", net.op("Conv", x, shared), shared))
    net.conv(x, kernel=1, name="alone")
    summary = rewrite(net)
    assert integer(summary) == ["fast", "also fast"]
    words = {"stem": "1 to 3", "grouped": "small groups", "transposed": "no integer kernel"}
    words |= {"shared": "shared", "alone": "saves less time"}
    assert all(word in reasons(summary)[name] for name, word in words.items())
    assert fused(summary.model)["QLinearConv"] == 2  # ONNX Runtime did not quantize the others
    assert error(net.model(), summary.model, net.inputs(4, 2)) < 0.04


@pytest.mark.parametrize("selector", ["weight:second", "tensor:t2"])
@pytest.mark.parametrize("channel_scales", [True, False])
def test_selectors_leave_a_conv_in_float(selector, channel_scales, rewrite, fused):
    net = chain()
    net.conv(net.conv(net.nodes[-1].output[0], name="third"), name="fourth")
    summary = rewrite(net, exclude=selector, channel_scales=channel_scales)
    expected = ["first", "fourth"] if "tensor" in selector else ["first", "third", "fourth"]
    assert integer(summary) == expected
    assert fused(summary.model)["QLinearConv"] == len(expected)


def with_a_lossy_conv():
    """The second Conv's result is the small difference of two large inputs."""
    net = Net()
    x = net.conv(net.conv("x", name="first"), name="second")
    net.conv(net.conv(net.op("Tanh", x), name="third"), name="fourth")
    net.constants["first"][16:] = net.constants["first"][:16] + net.constants["first"][16:] / 100
    net.constants["c0"][16:] = net.constants["c0"][:16]
    net.constants["second"][:, 16:] = -net.constants["second"][:, :16]
    net.constants["second"] *= 100
    return net


def test_the_convs_that_lose_most_stay_in_float_and_the_recipe_repeats_it(
    rewrite, tmp_path, monkeypatch
):
    net = with_a_lossy_conv()
    summary = rewrite(net)
    assert integer(summary) == ["third", "fourth"] and "lose most" in summary["steps"][0]
    assert error(net.model(), summary.model, net.inputs(4, 2)) < 0.04

    recipe = {each.key: each.value for each in summary.model.metadata_props}["onnxq.settings"]
    assert tomllib.loads(recipe)["filters"] == "int8"
    (tmp_path / "recipe.toml").write_text(recipe)
    monkeypatch.setattr(lossy_convolutions, "convolution_losses", None)
    again = onnxq.rewrite(net.model(), recipe=tmp_path / "recipe.toml", check=False)
    assert again.model.graph == summary.model.graph


def test_a_limit_leaves_more_in_float(rewrite, checked):
    net = chain()
    net.conv(net.conv(net.nodes[-1].output[0]))
    usual = rewrite(net, check=True)
    assert len(integer(usual)) == 4 and usual["check"]["data"] == "held-out calibration data"
    limit = 1 - (1 - usual["check"]["cosine"]) * 0.8
    held = rewrite(net, check=True, min_cosine=limit)
    assert 0 < len(integer(held)) < 4 and held["check"]["cosine"] >= limit


def test_a_dry_run_gives_the_plan_and_the_size(rewrite, tmp_path, capsys):
    onnx.save(mixed().model(), tmp_path / "model.onnx")
    dry, real = (rewrite(mixed(), tmp_path / "model.onnx", dry_run=is_dry) for is_dry in (1, 0))
    assert integer(dry) == integer(real)
    assert real["output_bytes"] <= dry["output_bytes"] < 1.05 * real["output_bytes"]
    print_summary(real)
    printed = capsys.readouterr().out
    assert "computed in 8 bits" in printed and "run in float" not in printed


def test_refusals(rewrite, tmp_path):
    for calibration in (None, "self"):
        with pytest.raises(onnxq.InputError, match="--filters int8 needs --calibration"):
            onnxq.rewrite(chain().model(), filters="int8", calibration=calibration)
    (tmp_path / "recipe.toml").write_text('[[rule]]\nsites = "conv_in"\nact_bits = 4')
    with pytest.raises(onnxq.InputError, match="conv_in takes no 'act_bits'"):
        rewrite(chain(), recipe=tmp_path / "recipe.toml")
    broken = chain()
    broken.constants["second"][0] = np.nan
    with pytest.raises(onnxq.InputError, match="weight 'second' holds NaN"):
        rewrite(broken)
    with pytest.warns(onnxq.OnnxqWarning) as caught:
        rewrite(chain(), graphs.linear()[0], normal(4, 3, 64), dry_run=True, method="rtn")
    assert any("--filters int8 had no effect" in str(each.message) for each in caught)

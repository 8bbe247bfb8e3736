"""Rounding gives the torch reference's values in the kernel, the body and each target."""

import numpy as np
import onnx
import pytest
import torch
from onnx.reference import ReferenceEvaluator

import onnxq
from onnxq import InputError, reference
from tests import graphs
from tests.graphs import TARGETS, node, normal

GRIDS = [
    {},
    {"bits": 2},
    {"bits": 5, "asymmetric": True},
    {"asymmetric": True},
    {"bits": 12},
    {"bits": 16, "asymmetric": True},
    {"format": "e4m3"},
    {"format": "e5m2"},
    {"grid": "deepspeed", "bits": 4},
    {"grid": "deepspeed", "asymmetric": True},
]


def activations(dtype=np.float32):
    x = normal(2, 5, 50)
    x[0, 0], x[0, 1], x[1, 2, 7] = 0, x[0, 1] + 10, 300
    return x.astype(dtype)


def rounded_model(x, opset=17, **options):
    original = graphs.model([node("Neg", ["x"], ["y"])], {"x": x}, {}, opset=opset, dtype=x.dtype)
    return graphs.rewrite(original, sites="tensor:x", **options).model


def expected_rounding(x, group="token", **attributes):
    scope = {"scope": "group", "group_size": group} if isinstance(group, int) else {"scope": group}
    return reference.quantize_dequantize(torch.from_numpy(x), **scope, **attributes).numpy()


def act_options(grid):
    return {f"act_{name}": value for name, value in grid.items()}


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("group", ["token", "tensor", 16, 1000])
@pytest.mark.parametrize(
    ("target", "grid"),
    [(t, grid) for t in TARGETS for grid in GRIDS if t != "qdq" or "grid" not in grid],
    ids=str,
)
def test_rounding_matches_the_reference(target, grid, group, dtype):
    x = activations(dtype)
    rewritten = rounded_model(x, target=target, act_group=group, **act_options(grid))
    onnx.checker.check_model(rewritten, full_check=True)
    expected = -expected_rounding(x, group, **grid)
    assert np.any(expected != -x)
    for library in {False, target == "onnxq"}:
        np.testing.assert_array_equal(graphs.run(rewritten, {"x": x}, library=library)[0], expected)
    if target == "qdq":
        np.testing.assert_array_equal(
            ReferenceEvaluator(rewritten).run(None, {"x": x})[0], expected
        )


@pytest.mark.parametrize("target", ["onnxq", "ort"])
@pytest.mark.parametrize("grid", GRIDS, ids=str)
def test_nan_stays_nan_without_the_library(grid, target):
    x = activations()
    x[1, 1, 3] = x[1, 3, 0] = np.nan
    (y,) = graphs.run(rounded_model(x, target=target, **act_options(grid)), {"x": x})
    assert np.isnan(y[np.isnan(x)]).all() and np.isfinite(y[0]).all()


@pytest.mark.parametrize("opset", [9, 11, 12, 13, 18, 23])
@pytest.mark.parametrize(("grid", "least"), [({}, 11), ({"format": "e4m3"}, 19)])
def test_the_opset_rises_only_as_far_as_it_must(opset, grid, least):
    x = activations()
    rewritten = rounded_model(x, opset, act_group=16, **act_options(grid))
    assert rewritten.opset_import[0].version == max(opset, least)
    np.testing.assert_array_equal(
        graphs.run(rewritten, {"x": x})[0], -expected_rounding(x, 16, **grid)
    )


def test_stochastic_rounding_follows_the_seed_and_needs_the_library():
    x = activations()
    first, again, other = (rounded_model(x, act_stochastic=True, seed=seed) for seed in (1, 1, 2))
    assert first == again and not first.functions
    site = onnx.helper.get_node_attr_value(first.graph.node[0], "site")
    (y,) = graphs.run(first, {"x": x}, library=True)
    np.testing.assert_array_equal(y, -expected_rounding(x, stochastic=True, seed=1, site=site))
    assert np.any(y != graphs.run(other, {"x": x}, library=True)[0])


def test_a_graph_output_is_rounded_under_its_own_name():
    x = activations()
    nodes = [node("Neg", ["x"], ["y"]), node("Abs", ["y"], ["z"])]
    rewritten = graphs.rewrite(graphs.model(nodes, {"x": x}, {}, "yz"), sites="tensor:y").model
    assert graphs.ops(rewritten).count("QuantizeDequantize") == 1
    y, z = graphs.run(rewritten, {"x": x})
    np.testing.assert_array_equal(y, expected_rounding(-x))
    np.testing.assert_array_equal(z, np.abs(y))


@pytest.mark.parametrize(
    "grid", [{}, {"bits": 4}, {"asymmetric": True}, {"format": "e4m3"}], ids=str
)
def test_calibration_gives_qdq_static_scales(grid, tmp_path):
    x = activations()
    np.savez(tmp_path / "data.npz", x=x)
    rewritten = rounded_model(
        x, target="qdq", calibration=tmp_path / "data.npz", **act_options(grid)
    )
    assert set(graphs.ops(rewritten)) <= {"Clip", "QuantizeLinear", "DequantizeLinear", "Neg"}
    graphs.assert_close(
        graphs.run(rewritten, {"x": x}), [-expected_rounding(x, "tensor", **grid)], 1e-5
    )
    # The scale is fixed, so larger values saturate.
    assert np.abs(graphs.run(rewritten, {"x": x * 4})[0]).max() == pytest.approx(300, rel=0.01)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "qdq", "act_stochastic": True}, "round to nearest"),
        ({"target": "ort", "act_stochastic": True}, "--target onnxq"),
        ({"target": "qdq", "act_grid": "deepspeed"}, "--act-grid standard"),
        ({"act_static": True}, "--target qdq and --calibration"),
        ({"act_format": "e4m3", "act_bits": 4}, "needs the int format"),
        ({"act_bits": 17}, "from 2 to 16"),
        ({"act_group": 0}, "token, tensor or a count"),
    ],
)
def test_refusals_name_the_nearest_thing(options, message):
    with pytest.raises(InputError, match=message):
        rounded_model(activations(), **options)


def test_an_integer_tensor_cannot_be_rounded():
    with pytest.raises(InputError, match="int64"):
        rounded_model(np.arange(4))


def test_activation_options_without_a_site_warn():
    with pytest.warns(onnxq.OnnxqWarning, match="--act-bits had no effect"):
        onnxq.rewrite(graphs.linear()[0], act_bits=4)

"""An option does what it says, or the user hears why not."""

import json

import numpy as np
import onnx
import pytest

import onnxq
from onnxq import InputError, OnnxqWarning, cli
from tests import graphs
from tests.graphs import TARGETS, node, normal
from tests.rewriter.attention import forms

MODEL, FEEDS = graphs.linear()


@pytest.mark.parametrize(
    "work", [lambda **o: onnxq.rewrite(MODEL, **o), lambda **o: onnxq.quantize(normal(64, 8), **o)]
)
def test_a_clip_percentile_that_would_ruin_the_weights(work):
    for fraction in (0.999, 1, float("nan")):
        with pytest.raises(InputError, match=r"such as 99\.9"):
            work(clip_percentile=fraction)
    with pytest.warns(OnnxqWarning, match="cuts off the largest 95%"):
        work(clip_percentile=5)


@pytest.mark.parametrize("options", [{}, {"max_size": "1MB"}], ids=str)
@pytest.mark.parametrize("dry_run", [False, True])
def test_missing_calibration_data_is_refused(dry_run, options, tmp_path):
    with pytest.raises(InputError, match=r"absent\.npz: no such"):
        graphs.rewrite(MODEL, calibration=tmp_path / "absent.npz", dry_run=dry_run, **options)


def test_a_dry_run_refuses_the_data_that_a_real_one_would(tmp_path):
    np.savez(tmp_path / "data.npz", other=normal(3, 64))
    for calibration, cause in (
        (tmp_path / "data.npz", "not named after"),
        ("self", "text cannot supply"),
    ):
        with pytest.raises(InputError, match=cause):
            onnxq.rewrite(MODEL, calibration=calibration, dry_run=True)


@pytest.mark.parametrize(
    ("recipe", "flags", "expected"),
    [
        ("act_bits = 4", "--act-bits 6", "int6, per token"),
        ("act_bits = 4", "--act-format e4m3", "e4m3, per token"),
        ('act_format = "e4m3"', "--act-bits 4", "int4, per token"),
        ("act_asymmetric = true", "--act-symmetric", "int8, per token"),
        ("act_stochastic = true", "--act-nearest", "int8, per token"),
        ("act_static = true", "--act-group 16", "int8, per 16"),
    ],
)
def test_a_flag_overrides_a_recipe(recipe, flags, expected, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(MODEL, "m.onnx")
    (tmp_path / "r.toml").write_text(f'sites = "linear_in"\n{recipe}')
    with pytest.raises(SystemExit):
        cli.main(f"rewrite m.onnx --recipe r.toml --dry-run --json {flags}".split())
    assert [entry["format"] for entry in json.loads(capsys.readouterr().out)["activations"]] == [
        expected
    ]


def test_a_flag_that_every_rule_overrules_is_warned_of(tmp_path):
    (tmp_path / "r.toml").write_text('[[rule]]\nsites = "linear_in"\nact_bits = 4')
    with pytest.warns(OnnxqWarning, match="--act-bits had no effect: the recipe's rules"):
        onnxq.rewrite(MODEL, recipe=tmp_path / "r.toml", act_bits=6)


def test_an_empty_recipe_is_warned_of(tmp_path):
    (tmp_path / "r.toml").touch()
    with pytest.warns(OnnxqWarning, match="is empty"):
        onnxq.rewrite(MODEL, recipe=tmp_path / "r.toml")


@pytest.mark.parametrize("bits", range(2, 9))
def test_packing_keeps_codes_of_any_width(bits):
    codes = np.random.default_rng(0).integers(0, 2**bits, (3, 33), np.uint8)
    weight = onnxq.QuantizedWeight(codes, np.ones((3, 3), np.float16), None, bits, 16, 33)
    np.testing.assert_array_equal(weight.pack().unpack().codes, codes)
    np.testing.assert_array_equal(weight.pack().dequantize(), codes - 2.0 ** (bits - 1))


@pytest.mark.parametrize("target", TARGETS)
def test_an_input_that_is_also_an_output_is_rounded_for_its_readers(target):
    proto = graphs.model([node("Neg", "x", "y")], FEEDS, {}, outputs="yx")
    with pytest.warns(OnnxqWarning, match="'x' is returned as it came in"):
        summary = onnxq.rewrite(proto, sites="tensor:x", act_bits=3, target=target)
    y, x = graphs.run(summary.model, FEEDS)
    np.testing.assert_array_equal(x, FEEDS["x"])
    assert len(np.unique(y[0])) <= 7


@pytest.mark.parametrize("hidden", [-np.inf, np.finfo(np.float32).min, -1e9, -1e4])
def test_a_mask_table_stays_float_and_is_listed(hidden):
    table = np.where(np.tri(64, dtype=bool), normal(64, 64), hidden).astype(np.float32)
    nodes = [node("MatMul", "xw", "s"), node("Gather", ["mask", "i"], "m"), node("Add", "sm", "y")]
    feeds = {**FEEDS, "i": np.arange(3)}
    summary = onnxq.rewrite(graphs.model(nodes, feeds, {"w": normal(64, 64), "mask": table}))
    assert [entry["name"] for entry in summary["weights"]] == ["w"]
    assert ["mask" in entry["reason"] for entry in summary["skipped"]] == [True]


def test_both_listings_give_k_and_n():
    (planned,) = onnxq.rewrite(MODEL, dry_run=True)["weights"]
    (listed,) = onnxq.sites(MODEL, "weights")["sites"]
    assert (planned["k"], planned["n"]) == (listed["k"], listed["n"]) == (64, 48)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("cache", [True, False])
def test_only_a_float32_kv_cache_points_to_float16(dtype, cache):
    advice = onnxq.rewrite(forms.build(forms.Form(dtype=dtype, cache=cache)))["advice"]
    assert any("--dtype float16" in line for line in advice) == (cache and dtype == np.float32)

import itertools
import re

import numpy as np
import pytest

from onnxq import InputError
from onnxq.rewriter.calibration import solving
from tests import graphs


@pytest.fixture
def data(tmp_path):
    np.savez(tmp_path / "data.npz", input_ids=np.random.default_rng(0).integers(0, 256, (12, 64)))
    return tmp_path / "data.npz"


def written(path):
    return path.read_bytes() + path.with_name(path.name + ".data").read_bytes()


@pytest.mark.parametrize("target", graphs.TARGETS)
def test_a_budget_is_met_and_its_recipe_makes_the_same_file(tied_llama, tmp_path, data, target):
    options = {"calibration": data, "target": target}
    reserve = 7_000 * (target == "onnxq")  # for functions both with channel scales and without
    budget = graphs.rewrite(tied_llama, dry_run=True, **options)["output_bytes"] + 15_000 + reserve
    first, second = tmp_path / "a" / "m.onnx", tmp_path / "b" / "m.onnx"
    summary = graphs.rewrite(tied_llama, first, max_size=budget, **options)
    assert budget - 12_000 - reserve < len(written(first)) == summary["output_bytes"] <= budget
    widths = {entry["bits"] for entry in summary["weights"]}
    assert widths & {5, 6} if target == "onnxq" else widths == {4, 8}
    graphs.rewrite(tied_llama, second, recipe=summary["recipe"], target=target)
    assert written(first) == written(second)


def test_a_small_budget_narrows_the_table_and_keeps_the_fusions(tied_llama, data):
    usual = graphs.rewrite(tied_llama, calibration=data, dry_run=True)
    summary = graphs.rewrite(
        tied_llama, calibration=data, dry_run=True, max_size=usual["output_bytes"] - 15_000
    )
    assert next(e["bits"] for e in summary["weights"] if "embed" in e["sites"]) < 8
    assert min(entry["bits"] for entry in summary["weights"]) < 4
    assert summary["fusions"] == usual["fusions"]


def test_the_smallest_size_that_a_refusal_names_can_be_had(tied_llama, tmp_path, data):
    output = tmp_path / "out" / "m.onnx"
    with pytest.raises(InputError, match="smallest size possible") as refusal:
        graphs.rewrite(tied_llama, output, calibration=data, max_size="10kB")
    assert not output.parent.exists()
    smallest = re.search(r"[\d.]+ MB", str(refusal.value))[0]
    graphs.rewrite(tied_llama, output, calibration=data, max_size=smallest)
    assert len(written(output)) <= float(smallest.split()[0]) * 1e6


@pytest.mark.parametrize("every", [2, 3])
def test_a_budget_holds_whichever_inputs_get_scales(tied_llama, data, monkeypatch, every):
    calls = itertools.count()

    def scale_some(formats, parts, factors):
        number = next(calls)
        scale = np.linspace(0.9, 1 - number / 1000, parts[0].shape[1], dtype=np.float16)
        return None if number // 4 % 2 == (number % every == 0) else scale

    with pytest.raises(InputError) as refusal:
        graphs.rewrite(tied_llama, calibration=data, max_size="10kB", dry_run=True)
    smallest = int(re.search(r"([\d,]+) bytes", str(refusal.value))[1].replace(",", ""))
    monkeypatch.setattr(solving, "paying_input_scale", scale_some)
    output = data.with_name("m.onnx")
    graphs.rewrite(tied_llama, output, calibration=data, max_size=smallest)
    assert next(calls) == 8 and len(written(output)) <= smallest


def test_a_budget_leaves_a_rules_format_alone(tied_llama, tmp_path, data):
    recipe = tmp_path / "recipe.toml"
    recipe.write_text('[[rule]]\nsites = "attn_v@0"\nblock_size = 128')
    summary = graphs.rewrite(
        tied_llama, calibration=data, max_size="1MB", recipe=recipe, dry_run=True
    )
    assert [e["sites"] for e in summary["weights"] if e["bits"] == 4] == [["attn_v@0"]]


def chosen_formats(model, data, **options):
    """The formats of the linears, and the table's."""
    weights = graphs.rewrite(model, calibration=data, dry_run=True, **options)["weights"]
    linears = {e["format"] for e in weights if "embed" not in e["sites"]}
    return linears, next(e["format"] for e in weights if "embed" in e["sites"])


def test_a_budget_chooses_only_what_the_options_leave_open(tied_llama, data):
    linears, table = chosen_formats(tied_llama, data, max_size="1MB", bits=4)
    assert (linears, table) == ({"4-bit asymmetric, block 16"}, "8-bit symmetric, block 32")
    linears, table = chosen_formats(
        tied_llama, data, max_size="1MB", block_size=64, symmetric=False
    )
    assert linears == {table} == {"8-bit asymmetric, block 64"}
    small = graphs.rewrite(tied_llama, dry_run=True)["output_bytes"]
    with pytest.raises(InputError, match="cannot be met with this --bits"):
        chosen_formats(tied_llama, data, max_size=small, bits=8)

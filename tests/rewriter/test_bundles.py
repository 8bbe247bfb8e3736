"""What only a model of several graphs can get wrong: selectors, a budget and the cache's type."""

import numpy as np
import onnx
import pytest

import onnxq
from tests.encoder_decoders.models import exported, merge
from tests.hub_models import TEXT

pytestmark = pytest.mark.filterwarnings("ignore:.*(stayed uncalibrated|calibration data)")

SOURCE, TARGET = np.int64([[5, 80, 33, 7, 1]]), np.int64([[0, 40, 7, 99, 250, 31]])


@pytest.fixture(params=["separate", "merged"])
def t5(request, tmp_path):
    folder, _ = exported("t5", tmp_path / "t5")
    return merge(folder) if request.param == "merged" else folder


def run(path, values):
    session = onnxq.session(path)
    feeds = {port.name: values[port.name] for port in session.get_inputs()}
    names = [port.name for port in session.get_outputs()]
    return dict(zip(names, session.run(None, feeds), strict=True))


def decode(folder):
    """As optimum runs the graphs: the logits of a first step and of a later one, and the cache."""
    mask = np.ones_like(SOURCE)
    encoded = run(folder / "encoder_model.onnx", {"input_ids": SOURCE, "attention_mask": mask})
    values = {"encoder_hidden_states": encoded["last_hidden_state"], "encoder_attention_mask": mask}
    paths = [folder / "decoder_model.onnx", folder / "decoder_with_past_model.onnx"]
    if not paths[0].exists():
        paths = [folder / "decoder_model_merged.onnx"] * 2
    for port in onnxq.session(paths[1]).get_inputs():
        if port.name.startswith("past"):
            dtype = {"tensor(float16)": "float16", "tensor(int8)": "int8"}.get(port.type, "float32")
            values[port.name] = np.zeros((1, 4, 0, port.shape[3]), dtype)
    first = run(paths[0], values | {"input_ids": TARGET[:, :4], "use_cache_branch": [False]})
    values |= {name.replace("present", "past_key_values"): a for name, a in first.items()}
    later = run(paths[1], values | {"input_ids": TARGET[:, 4:], "use_cache_branch": [True]})
    return np.hstack([first["logits"], later["logits"]]), first


def distance(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def test_sites_lists_each_graph(t5):
    def graphs_with(selectors):
        return [entry["graph"] for entry in onnxq.sites(t5, selectors)["sites"]]

    decoders = ["decoder_model", "decoder_with_past_model"]
    assert graphs_with("mlp_down") == ["encoder_model", *decoders]
    assert graphs_with("lm_head") == decoders
    assert graphs_with("tensor:last_hidden_state") == ["encoder_model"]


@pytest.mark.filterwarnings("error::onnxq.OnnxqWarning")
@pytest.mark.parametrize(("cache", "allowed"), [("float16", 5e-3), ("int8", 5e-2)])
def test_the_first_step_returns_the_cache_that_later_ones_read(t5, cache, allowed, tmp_path):
    options = {"bits": 8, "compute": "float"}
    onnxq.rewrite(t5, tmp_path / "same", **options)
    onnxq.rewrite(t5, tmp_path / "narrow", cache=cache, **options)
    for path in (tmp_path / "narrow").glob("*.onnx"):
        onnx.checker.check_model(path)
    logits, first = decode(tmp_path / "narrow")
    assert first["present.0.decoder.key"].dtype == cache
    assert first["present.0.encoder.key"].dtype == np.float32
    assert 0 < distance(logits, decode(tmp_path / "same")[0]) < allowed


def test_a_budget_is_spent_over_all_graphs(tmp_path):
    t5, _ = exported("t5")
    text = tmp_path / "a.txt"
    text.write_text("\n".join(TEXT.split(". ")))
    plain = onnxq.rewrite(t5, tmp_path / "plain", bits=4, calibration=text)
    limit = plain["output_bytes"] + 45_000
    spent = onnxq.rewrite(t5, tmp_path / "spent", max_size=limit, calibration=text)
    assert sum(path.stat().st_size for path in (tmp_path / "spent").glob("*.onnx*")) <= limit
    assert spent["quantized_weights"] == plain["quantized_weights"]  # each is still stored once
    wide = {
        entry["graph"]
        for entry in spent["weights"]
        if entry["bits"] > 4 and "@" in entry["sites"][0]
    }
    assert len(wide) == 2
    expected = decode(t5)[0]
    errors = [distance(decode(tmp_path / name)[0], expected) for name in ("spent", "plain")]
    assert errors[0] < errors[1]

    onnxq.rewrite(t5, tmp_path / "again", recipe=spent["recipe"])
    data = [(tmp_path / name / "shared.onnx.data").read_bytes() for name in ("spent", "again")]
    assert data[0] == data[1]
    with pytest.raises(onnxq.InputError, match="cannot be met"):
        onnxq.rewrite(t5, tmp_path / "none", max_size=1000, calibration=text)


def test_a_rule_may_name_its_graph(t5, tmp_path):
    recipe = tmp_path / "a.toml"
    recipe.write_text('[[rule]]\nsites = "mlp_down"\ngraph = "encoder_model"\nbits = 3\n')
    weights = onnxq.rewrite(t5, recipe=recipe, dry_run=True)["weights"]
    narrow = [(entry["graph"], entry["sites"]) for entry in weights if entry["bits"] == 3]
    assert narrow == [("encoder_model.onnx", ["mlp_down@0"])]
    recipe.write_text(recipe.read_text().replace("encoder_model", "encoder"))
    with pytest.raises(onnxq.InputError, match=r"no graph 'encoder'; it has .*encoder_model"):
        onnxq.rewrite(t5, recipe=recipe, dry_run=True)


def test_an_option_is_idle_only_if_it_is_in_every_graph(t5, recwarn):
    onnxq.rewrite(t5, sites="weights,tensor:last_hidden_state", act_bits=6, dry_run=True)
    assert not [warning for warning in recwarn if warning.category is onnxq.OnnxqWarning]
    with pytest.warns(onnxq.OnnxqWarning, match="--act-bits had no effect"):
        onnxq.rewrite(t5, act_bits=6, dry_run=True)

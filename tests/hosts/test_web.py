"""The folder of `--for web`. tests/hosts/outside runs it in a browser."""

import json
import shutil

import numpy as np
import onnx
import pytest

import onnxq
from onnxq.errors import OnnxqWarning
from onnxq.hosts import web
from onnxq.rewriter.targets import web as web_target
from tests import graphs
from tests.graphs import normal, parsed

DECODER = """({ids}[b, t] input_ids, float[b, {heads}, p, 64] "{past}.0.key")
    => (float[b, t, 64] logits, float[b, 1, s, 64] "present.0.key")
    {{ x = Gather(table, input_ids) logits = MatMul(x, head) axis = Constant<value_ints = [1]>()
       new = Unsqueeze(x, axis) "present.0.key" = Concat<axis = 2>("{past}.0.key", new) {more} }}"""
ENCODER = "(int64[b, t] input_ids) => (float[b, t, k] logits) { logits = Gather(table, input_ids) }"


def save(folder, model, **config):
    folder.mkdir()
    onnx.save(model, folder / "model.onnx")
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", **config}))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).write_text("{}")
    return folder


def decoder(ids="int64", past="past_key_values", heads=1, more=""):
    text = DECODER.format(ids=ids, past=past, heads=heads, more=more)
    return parsed(text, table=(64, 64), head=(64, 64))


def files_in(folder):
    return sorted(p.relative_to(folder).as_posix() for p in folder.rglob("*") if p.is_file())


def test_the_layout(tmp_path):
    source = save(tmp_path / "source", decoder())
    (source / "chat_template.jinja").write_text("\ufeff{{ messages }} é", "utf-8")
    for bits in (8, 4):
        summary = onnxq.rewrite(source, host="web", bits=bits)
    folder = source / "web"
    graph_files = ["onnx/model_q4.onnx", "onnx/model_q4.onnx_data"]
    assert files_in(folder) == sorted([*summary["copied"], *graph_files])
    assert summary["output_bytes"] == sum((folder / name).stat().st_size for name in graph_files)
    assert json.loads((folder / "config.json").read_text())["transformers.js_config"] == {
        "dtype": "q4",
        "use_external_data_format": {"model_q4.onnx": 1},
    }
    tokenizer_config = json.loads((folder / "tokenizer_config.json").read_text())
    assert tokenizer_config == {"chat_template": "{{ messages }} é"}
    batch_axes = {
        value.type.tensor_type.shape.dim[0].dim_param for value in summary.model.graph.input
    }
    assert batch_axes == {"batch_size"}


@pytest.mark.usefixtures("checked")
def test_the_check_measures_the_file_that_is_written(tmp_path, monkeypatch):
    source = save(tmp_path / "source", decoder())
    assert onnxq.rewrite(source, host="web")["check"]["meets_floor"]
    sound = web_target.lookup
    monkeypatch.setattr(web_target, "lookup", lambda b, *rest: b.op("Neg", sound(b, *rest)))
    with pytest.warns(OnnxqWarning, match="left in float 'table'"):
        onnxq.rewrite(source, host="web")


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(("width", "block_size"), [(64, 32), (96, 32), (75, 16), (200, "channel")])
def test_a_lookup_gives_the_ort_targets_rows(width, block_size, bits, symmetric, tmp_path):
    source = save(tmp_path / "source", parsed(ENCODER, table=normal(90, width)))
    recipe = tmp_path / "recipe.toml"
    recipe.write_text(f'[[rule]]\nsites = "embed"\nbits = {bits}')
    options = {"recipe": recipe, "block_size": block_size, "symmetric": symmetric}
    usual = onnxq.rewrite(source, tmp_path / "usual", target="ort", **options).model
    for_web = onnxq.rewrite(source, host="web", **options).model
    assert "GatherBlockQuantized" in {node.op_type for node in usual.graph.node}
    feeds = {"input_ids": np.int64([[0, 89, 7], [7, -1, 30]])}
    np.testing.assert_allclose(graphs.run(for_web, feeds), graphs.run(usual, feeds), rtol=1e-6)


@pytest.mark.parametrize(
    ("model", "options", "reason"),
    [
        (decoder(), {"target": "onnxq"}, "not --target onnxq"),
        (decoder(), {"cache": "float16"}, "leave --cache out"),
        (decoder(), {"output": "a.onnx"}, "must be a folder"),
        (decoder(), {"output": "source"}, "may hold your own work"),
        (decoder(), {"sites": "linear_in", "act_format": "e4m3"}, "float8"),
        (decoder(ids="int32"), {}, "does not feed its inputs input_ids"),
        (decoder(past="past"), {}, "does not feed its inputs past.0.key"),
        (decoder(heads="h"), {}, "does not feed its inputs past_key_values.0.key"),
        (decoder(more="wide = Cast<to = 11>(x)"), {}, "float64"),
        (parsed(ENCODER, table=(64, 64)), {}, "only with a KV cache"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_a_browser_cannot_run_is_refused(model, options, reason, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = save(tmp_path / "source", model, architectures=["LlamaForCausalLM"])
    before = files_in(tmp_path)
    with pytest.raises(onnxq.InputError, match=reason):
        onnxq.rewrite(source, host="web", **options)
    assert files_in(tmp_path) == before


@pytest.mark.parametrize("limit", [1000, 5000])  # under and over the first estimate
def test_too_many_weights_are_refused(limit, tmp_path, monkeypatch):
    monkeypatch.setattr(web, "_MOST_BYTES", limit)
    with pytest.raises(onnxq.InputError, match="a browser loads"):
        onnxq.rewrite(save(tmp_path / "source", decoder()), host="web")
    assert not (tmp_path / "source" / "web").exists()


def test_a_copy_of_the_graph_keeps_its_weights(tmp_path):
    source = save(tmp_path / "source", decoder())
    shutil.copy(onnxq.rewrite(source, host="web")["output"], source / "web/onnx/kept.onnx")
    with pytest.raises(onnxq.InputError, match=r"holds the weights of kept\.onnx"):
        onnxq.rewrite(source, host="web", bits=8)

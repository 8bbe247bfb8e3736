"""What is particular to some families: experts, other heads, and refusals with their advice."""

import json

import numpy as np
import onnx
import pytest
import torch
import transformers

import onnxq
from onnxq import InputError
from onnxq.exporting import pipeline
from tests.differential.families import EXPERTS, exported
from tests.encoder_decoders.models import tiny
from tests.exporting.helpers import assert_close, tiny_decoder
from tests.hub_models import randomize

IDS = np.array([[40, 7, 99, 250, 31, 1]])
TOKENS = {"input_ids": IDS, "attention_mask": np.ones_like(IDS)}


def test_a_token_meets_only_its_experts_and_the_router_stays_float():
    path = exported("qwen3_moe")[0] / "model.onnx"
    summary = onnxq.rewrite(path, dry_run=True)
    assert sum("experts" in entry["name"] for entry in summary["weights"]) == 2 * 16
    reasons = {entry["name"]: entry["reason"] for entry in summary["skipped"]}
    assert "router" in reasons["model.layers.0.mlp.gate.weight"]

    model = onnx.load(path)
    matmuls = [n for n in model.graph.node if "/experts/" in n.name and n.op_type == "MatMul"]
    names = [node.input[0] for node in matmuls]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    session = onnxq.session(model)
    feeds = {port.name: np.zeros((1, 2, 0, 16), np.float32) for port in session.get_inputs()}
    feeds |= dict.fromkeys(("input_ids", "attention_mask", "position_ids"), np.array([[1]]))
    shares = session.run(names, feeds)
    assert sorted(map(len, shares)) == [0] * 28 + [1] * 4


@pytest.mark.parametrize(
    ("model_type", "settings", "message"),
    [
        ("minimax", EXPERTS | {"layer_types": ["linear_attention"]}, "neither Mamba"),
        ("rwkv", {"num_hidden_layers": 2}, "RwkvSelfAttention loops over tokens.*another tool"),
        ("jetmoe", {"kv_channels": 16}, "interface for experts"),
        ("llama4_text", {"moe_layers": [], "intermediate_size_mlp": 32}, "complex numbers"),
        ("openai-gpt", {}, "its cache.*--no-cache"),
    ],
)
def test_the_rest_is_refused_by_name_before_the_trace(
    tmp_path, monkeypatch, model_type, settings, message
):
    monkeypatch.delattr(pipeline, "export_graph")
    with pytest.raises(InputError, match=f"'{model_type}'.*{message}"):
        onnxq.export(tiny_decoder(model_type, **settings), tmp_path)


@torch.no_grad()
def test_the_advice_to_leave_the_cache_out_gives_the_same_model(tmp_path):
    model = tiny_decoder("openai-gpt")
    session = onnxq.session(onnxq.export(model, tmp_path, cache=False)["output"])
    (logits,) = session.run(None, TOKENS | {"position_ids": np.arange(IDS.size)[None]})
    assert_close(logits, model(torch.from_numpy(IDS)).logits, "float32")


@torch.no_grad()
def test_the_advice_on_sparse_attention_changes_only_long_inputs(tmp_path):
    """In float16 and with no cache too, which the other encoder-decoders are not tested with."""
    source, sizes = tmp_path / "source", {"block_size": 4, "num_random_blocks": 1}
    tiny("bigbird_pegasus", **sizes).save_pretrained(source)
    with pytest.raises(InputError, match=r"'original_full'.*long inputs then give other results"):
        onnxq.export(source, tmp_path / "out")
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(config | {"attention_type": "original_full"}))
    result = onnxq.export(source, tmp_path / "out", dtype="float16", cache=False)
    assert list(result["graphs"]) == ["encoder_model.onnx", "decoder_model.onnx"]

    (states,) = onnxq.session(tmp_path / "out" / "encoder_model.onnx").run(None, TOKENS)
    sparse = tiny("bigbird_pegasus", **sizes).get_encoder()
    assert_close(states, sparse(torch.from_numpy(IDS)).last_hidden_state, "float16")


@torch.no_grad()
def test_an_encoder_decoder_that_classifies_is_one_graph(tmp_path):
    model = randomize(transformers.BartForSequenceClassification(tiny("bart").config))
    (logits,) = onnxq.session(onnxq.export(model, tmp_path)["output"]).run(["logits"], TOKENS)
    assert_close(logits, model(torch.from_numpy(IDS)).logits, "float32")

"""Hybrid decoders and mixtures of experts, from the export to the generated text."""

import functools
import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import onnxq
from onnxq import InputError
from onnxq.decoding.decoder import Decoder
from onnxq.exporting import pipeline
from tests.exporting.helpers import assert_close, tiny_decoder
from tests.graphs import ops
from tests.hub_models import VOCABULARY, tiny_tokenizer
from tests.samples import prose

EXPERTS = {"num_local_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
SETTINGS = {
    "lfm2": {"layer_types": ["conv", "full_attention"], "num_hidden_layers": 2},
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"],
        "num_hidden_layers": 2,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 16,
    },
    "mamba": {"state_size": 8, "time_step_rank": 16},
    "mamba2": {"state_size": 8, "num_heads": 8, "n_groups": 2, "chunk_size": 8},
    "qwen3_moe": EXPERTS,
    "gpt_oss": EXPERTS | {"sliding_window": 5, "intermediate_size": 32},
    "deepseek_v3": {
        "n_routed_experts": 16,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "n_group": 2,
        "topk_group": 1,
        "first_k_dense_replace": 0,
        "q_lora_rank": 32,
        "kv_lora_rank": 32,
        "qk_rope_head_dim": 16,
        "qk_nope_head_dim": 16,
        "v_head_dim": 16,
        "num_key_value_heads": 4,
    },
}


@functools.cache
def _exported(family):
    scratch, model = tempfile.TemporaryDirectory(), tiny_decoder(family, **SETTINGS[family])
    onnxq.export(model, scratch.name)
    tiny_tokenizer().save_pretrained(scratch.name)
    return scratch, model


def exported(family):
    scratch, model = _exported(family)
    return Path(scratch.name, "model.onnx"), model


@torch.no_grad()
@pytest.mark.parametrize("family", SETTINGS)
def test_steps_and_greedy_text_equal_transformers(family):
    path, model = exported(family)
    onnx.checker.check_model(path, full_check=True)
    ids = np.random.default_rng(0).integers(2, VOCABULARY, (2, 70))
    mask = np.arange(70) >= np.array([[0], [6]])
    decoder, cuts = Decoder(onnxq.session(path)), [66, 67]
    steps = zip(np.split(ids, cuts, 1), np.split(mask.astype(int), cuts, 1), strict=True)
    logits = np.concatenate([decoder.step(*step) for step in steps], axis=1)
    for row, real in enumerate(mask):
        alone = model(torch.from_numpy(ids[None, row, real])).logits[0]
        assert_close(logits[row, real], alone, "float32")

    prompt = torch.tensor([tiny_tokenizer().encode("A small model")])
    expected = model.generate(prompt, do_sample=False, max_new_tokens=8)[0, prompt.shape[1] :]
    result = onnxq.generate(path, "A small model", max_new_tokens=8, chat=False)
    assert result["token_ids"] == expected.tolist()


@pytest.mark.filterwarnings("ignore:.*stayed uncalibrated")
@pytest.mark.parametrize("family", SETTINGS)
def test_they_rewrite_calibrate_and_compare(family, tmp_path, texts):
    path, _ = exported(family)
    (tmp_path / "a.txt").write_text(prose(120) + "a\n")
    plain = onnxq.rewrite(path, tmp_path / "plain.onnx")
    assert plain["output_bytes"] < 0.45 * plain["input_bytes"]
    onnxq.rewrite(path, tmp_path / "fitted.onnx", calibration=tmp_path / "a.txt")
    options = {"text": texts[1], "window_length": 64, "windows": 4}
    before = onnxq.compare(path, tmp_path / "plain.onnx", html=tmp_path / "a.html", **options)
    after = onnxq.compare(path, tmp_path / "fitted.onnx", cache="model", **options)
    assert after["kl"] < 0.7 * before["kl"] < 0.2
    assert 0.05 < before["sites"][0]["own_error"] < 0.25


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "deepseek_v3"])
def test_experts_become_one_node_and_both_targets_write_the_same(family, tmp_path):
    texts = []
    for target, op, count in (("onnxq", "ExpertMatMul", 2), ("ort", "QMoE", 1)):
        output = tmp_path / target / "model.onnx"
        summary = onnxq.rewrite(exported(family)[0], output, target=target, compute="float")
        onnx.checker.check_model(output, full_check=True)
        assert ops(summary.model).count(op) == count
        reasons = [entry["reason"] for entry in summary["skipped"]]
        assert sum("router" in reason for reason in reasons) == 1
        assert not any(
            "experts" in e["name"] and "bias" not in e["name"] for e in summary["skipped"]
        )
        texts.append(onnxq.generate(output, "A small model", max_new_tokens=6, chat=False))
    assert texts[0]["token_ids"] == texts[1]["token_ids"]


def test_a_token_meets_only_its_experts_and_the_router_stays_float():
    path, _ = exported("qwen3_moe")
    summary = onnxq.rewrite(path, dry_run=True)
    assert sum("experts" in entry["name"] for entry in summary["weights"]) == 2 * 16
    reasons = {entry["name"]: entry["reason"] for entry in summary["skipped"]}
    assert "router" in reasons["model.layers.0.mlp.gate.weight"]

    model = onnx.load(path)
    products = [n for n in model.graph.node if "/experts/" in n.name and n.op_type == "MatMul"]
    names = [node.input[0] for node in products]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    session = onnxq.session(model)
    shares = session.run(names, Decoder(onnxq.session(path)).inputs.feeds([[7]]))
    assert sorted(map(len, shares)) == [0] * 28 + [1] * 4


DYNAMIC = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}


@pytest.mark.parametrize(
    ("model_type", "settings", "message"),
    [
        ("llama", {"rope_parameters": DYNAMIC}, "dynamic RoPE.*'default'"),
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
    monkeypatch.delattr(pipeline, "trace")
    with pytest.raises(InputError, match=f"'{model_type}'.*{message}"):
        onnxq.export(tiny_decoder(model_type, **settings), tmp_path)

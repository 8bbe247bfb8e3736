import json
import os
from collections import Counter
from contextlib import nullcontext

import numpy as np
import onnx
import pytest
import torch
import transformers

import onnxq
from onnxq import CheckFailed
from onnxq.cli import main
from onnxq.exporting import folder, substitutes
from onnxq.exporting.checking import _judge, row_errors
from onnxq.exporting.subject import Trial
from tests.exporting.helpers import assert_close, assert_same_logits, exported
from tests.hub_models import VOCABULARY, save_tiny_model, tiny_model


@pytest.mark.parametrize(
    ("family", "dtype", "cache"),
    [
        ("llama", "float32", True),
        ("llama", "float32", False),
        ("qwen3", "float16", True),
        ("gpt2", "float32", True),
        ("mistral", "float32", True),  # its sliding window is shorter than the texts
    ],
)
def test_causal_models_match_torch(family, dtype, cache):
    _, model, result = exported(family, dtype, cache)
    onnx.checker.check_model(result["output"], full_check=True)
    assert result["cache"] == cache
    assert_same_logits(onnxq.session(result["output"]), model, dtype)


def test_the_cache_has_the_usual_names_and_free_axes():
    session = onnxq.session(exported("llama").result["output"])
    parts = [f"{layer}.{part}" for layer in (0, 1) for part in ("key", "value")]
    assert {port.name: port.shape for port in session.get_inputs() + session.get_outputs()} == {
        "input_ids": ["batch", "sequence"],
        "attention_mask": ["batch", "total_sequence"],
        "position_ids": ["batch", "sequence"],
        "logits": ["batch", "sequence", VOCABULARY],
        **{f"past_key_values.{part}": ["batch", 2, "past_sequence", 16] for part in parts},
        **{f"present.{part}": ["batch", 2, "total_sequence", 16] for part in parts},
    }


def test_a_cached_block_is_lean_and_a_tied_table_is_stored_once():
    result = exported("llama").result
    graph = onnx.load(result["output"]).graph
    assert Counter(node.op_type for node in graph.node if "/layers/1/" in node.name) == {
        "RMSNormalization": 2,
        "MatMul": 7,
        "RotaryEmbedding": 2,
        "Attention": 1,
        "Sigmoid": 1,
        "Mul": 2,
        "Add": 2,
    }
    assert sum(VOCABULARY in tensor.dims for tensor in graph.initializer) == 1


def test_without_a_cache_the_operators_are_basic():
    result = exported("llama", "float32", False).result
    opsets = onnx.load(result["output"]).opset_import
    assert [(opset.domain, opset.version) for opset in opsets] == [("", 21)]
    assert result["outputs"] == ["logits"]


def test_the_folder_has_the_tokenizer_and_configs_but_no_stack_traces():
    source, _, result = exported("llama")
    assert sorted(os.listdir(os.path.dirname(result["output"]))) == result["files"]
    assert set(os.listdir(source)) - set(result["files"]) == {"model.safetensors"}
    assert "genai_config.json" in result["files"]
    (entry,) = onnx.load(result["output"]).metadata_props
    assert (entry.key, entry.value) == ("onnxq.source", source.name)
    assert result["left_out"] == [] and result["adapter"] is None
    with open(result["output"], "rb") as file:
        content = file.read()
    assert not [word for word in (b".py", b"pkg.torch", b"stack_trace") if word in content]


@torch.no_grad()
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_bert_matches_torch(dtype):
    _, model, result = exported("bert", dtype)
    ids = torch.randint(VOCABULARY, (4, 9), generator=torch.Generator().manual_seed(0))
    mask = (torch.arange(9) < torch.tensor([[9], [1], [4], [8]])).long()
    inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": ids % 2}
    feeds = {name: value.numpy() for name, value in inputs.items()}
    names = ["last_hidden_state", "pooler_output"]
    for name, actual in zip(names, onnxq.session(result["output"]).run(names, feeds), strict=True):
        assert_close(actual, model(**inputs)[name], dtype)


@torch.no_grad()
def test_a_loaded_vit_exports_to_float16_and_is_left_as_it_was(tmp_path, monkeypatch):
    monkeypatch.setattr(folder, "_EXTERNAL_FROM", 0)
    model = tiny_model("vit", num_hidden_layers=1)
    result = onnxq.export(model, tmp_path, dtype="float16")
    assert result["files"] == ["config.json", "model.onnx", "model.onnx.data"]

    pixels = torch.randn(5, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    feeds = {"pixel_values": pixels.half().numpy()}
    (actual,) = onnxq.session(result["output"]).run(["logits"], feeds)
    assert_close(actual, model(pixels).logits, "float16")


def test_an_image_processor_inside_a_processors_config_is_followed_and_kept(tmp_path):
    sizes = {"hidden_size": 16, "num_attention_heads": 1, "image_size": 32, "patch_size": 8}
    config = transformers.Dinov2Config(**sizes, num_hidden_layers=1)
    transformers.Dinov2Model(config).save_pretrained(tmp_path / "source")
    processor = {"image_processor": {"size": {"shortest_edge": 20}, "crop_size": 16}}
    (tmp_path / "source" / "processor_config.json").write_text(json.dumps(processor))
    result = onnxq.export(tmp_path / "source", tmp_path / "out")
    assert onnxq.session(result["output"]).get_inputs()[0].shape[2:] == [16, 16]
    assert json.loads((tmp_path / "out" / "processor_config.json").read_text()) == processor


def test_lookalike_layers_are_not_substituted():
    """Gemma's RMSNorm adds 1 to its weight, and Cohere's RoPE pairs neighbours."""
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1}
    config = transformers.CohereConfig(**sizes, num_hidden_layers=1, vocab_size=8, pad_token_id=0)
    ids = torch.tensor([[1, 2, 3]])
    for model, plain in ((transformers.CohereModel(config), False), (tiny_model("llama"), True)):
        home = __import__(type(model).__module__, fromlist=["_"])
        assert substitutes._has_plain_rope(home, lambda model=model: model(ids)) == plain
    gemma = transformers.models.gemma.modeling_gemma.GemmaRMSNorm(8)
    assert substitutes._rms_epsilon(gemma) is None


def test_a_mismatch_fails_and_leaves_the_old_output(tmp_path, monkeypatch, capsys):
    real_mask = substitutes._mask

    def ignore_padding(*arguments, **options):
        return real_mask(*arguments, **options | {"attention_mask": None})

    monkeypatch.setattr(substitutes, "_mask", ignore_padding)
    save_tiny_model(tmp_path / "in", "llama", num_hidden_layers=1)
    (tmp_path / "model.onnx").write_text("old")
    with pytest.raises(SystemExit) as stop:
        main(["export", str(tmp_path / "in"), "-o", str(tmp_path), "--json"])
    assert stop.value.code == 1
    assert "padded batch" in json.loads(capsys.readouterr().out)["error"]
    assert sorted(os.listdir(tmp_path)) == ["in", "model.onnx"]
    assert (tmp_path / "model.onnx").read_text() == "old"


def test_one_wrong_row_or_a_nan_cannot_hide():
    expected = np.ones((1000, 4), np.float32)
    actual = expected.copy()
    actual[7] = 1.5
    assert row_errors(actual, expected).max() == pytest.approx(0.5)
    actual[7] = expected[7] = -np.inf
    assert row_errors(actual, expected).max() == 0
    actual[7] = expected[7] = np.nan
    assert np.isnan(row_errors(actual, expected).max())


@pytest.mark.parametrize(
    ("rows", "errors", "passes"),
    [(16, [0.005], True), (16, [0.02], False), (16, [0.005, 0.002], False), (3, [0.005], False)],
)
def test_rounding_may_be_magnified_at_one_token_among_many(rows, errors, passes):
    expected = np.ones((rows, 4), np.float32)
    actual = expected + np.pad(errors, (0, rows - len(errors)))[:, None]
    with nullcontext() if passes else pytest.raises(CheckFailed, match="relative error"):
        assert _judge(Trial("case", "logits", actual, expected), 1e-3) == pytest.approx(errors[0])


def test_a_nan_fails_the_check(tmp_path):
    layer = torch.nn.Linear(4, 4)
    layer.weight.data[0, 0] = torch.nan
    with pytest.raises(CheckFailed, match="NaN"):
        onnxq.export(layer, tmp_path / "new" / "deeper", torch.ones(2, 4))
    assert not os.listdir(tmp_path)

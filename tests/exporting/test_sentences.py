"""`sentence_embedding`, against the definitions that sentence-transformers documents."""

import json

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

import onnxq
from onnxq.exporting.sentences import load_head
from tests.hub_models import save_tiny_model

RANDOM = np.random.default_rng(0)
MASK = np.array([[1, 1, 1, 1, 1, 1], [0, 0, 1, 1, 1, 1], [1, 1, 1, 0, 0, 0]])
POOLINGS = {
    "cls": lambda rows: rows[0],
    "max": lambda rows: rows.max(0),
    "mean": lambda rows: rows.mean(0),
    "mean_sqrt_len_tokens": lambda rows: rows.sum(0) / len(rows) ** 0.5,
    "weightedmean": lambda rows: np.average(rows, 0, weights=range(1, len(rows) + 1)),
    "lasttoken": lambda rows: rows[-1],
}


def save_steps(folder, *steps):
    """Each step is its class, its config, and any weights."""
    listed = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for index, (kind, config, *weights) in enumerate(steps, start=1):
        place = folder / f"{index}_{kind}"
        path = kind if "." in kind else f"sentence_transformers.models.{kind}"
        listed.append({"path": place.name, "type": path})
        if config is not None:
            place.mkdir()
            (place / "config.json").write_text(json.dumps(config))
        for tensors in weights:
            save_file(tensors, place / "model.safetensors")
    (folder / "modules.json").write_text(json.dumps(listed))


def pooled(states, modes):
    texts = [rows[real == 1] for rows, real in zip(states, MASK, strict=True)]
    return np.array([np.concatenate([POOLINGS[mode](rows) for mode in modes]) for rows in texts])


def test_an_export_pools_projects_and_normalizes(tmp_path, texts):
    source = tmp_path / "source"
    model = save_tiny_model(source, "bert", num_hidden_layers=1)
    # Many such models name the class that they were pretrained as.
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(config | {"architectures": ["BertForMaskedLM"]}))
    weight = RANDOM.standard_normal((32, 64 * 6), np.float32) / 50
    bias = RANDOM.standard_normal(32, np.float32) / 4
    dense = {"in_features": 64 * 6, "out_features": 32}
    dense["activation_function"] = "torch.nn.modules.activation.Tanh"
    save_steps(
        source,
        ("Pooling", {"pooling_mode": list(POOLINGS)}),
        ("Dense", dense, {"linear.weight": weight, "linear.bias": bias}),
        ("Normalize", None),
    )
    result = onnxq.export(source, tmp_path / "out")
    assert result["outputs"] == ["last_hidden_state", "pooler_output", "sentence_embedding"]

    for name in ("modules.json", "1_Pooling/config.json", "2_Dense/model.safetensors"):
        assert (tmp_path / "out" / name).read_bytes() == (source / name).read_bytes()
        assert name in result["files"]

    ids = RANDOM.integers(300, size=MASK.shape)
    feeds = {"input_ids": ids, "attention_mask": MASK, "token_type_ids": 0 * ids}
    states = model(**{k: torch.tensor(v) for k, v in feeds.items()})[0].detach().numpy()
    expected = np.tanh(pooled(states, POOLINGS) @ weight.T + bias)
    expected /= np.linalg.norm(expected, axis=1, keepdims=True)
    (actual,) = onnxq.session(result["output"]).run(["sentence_embedding"], feeds)
    np.testing.assert_allclose(actual, expected, atol=1e-5)

    figures = onnxq.compare(source, result["output"], text=texts[1])
    assert (figures["task_output"], figures["neighbour_overlap"]) == ("sentence_embedding", 1)


def test_older_configs_join_their_modes_in_the_librarys_order(tmp_path):
    switches = ("mean_tokens", "max_tokens", "cls_token")
    config = {f"pooling_mode_{key}": True for key in switches} | {"pooling_mode_lasttoken": False}
    save_steps(tmp_path, ("Pooling", config))
    (tmp_path / "config_sentence_transformers.json").write_text('{"truncate_dim": 11}')
    states = RANDOM.standard_normal((3, 6, 4), np.float32)
    actual = load_head(tmp_path)(torch.tensor(states), torch.tensor(MASK))
    np.testing.assert_allclose(actual, pooled(states, ["cls", "max", "mean"])[:, :11], atol=1e-6)


DENSE = {"in_features": 4, "out_features": 4}


@pytest.mark.parametrize(
    ("steps", "name"),
    [
        ([("Pooling", {"pooling_mode": "median"})], "median"),
        ([("WeightedLayerPooling", {}), ("Pooling", {})], "WeightedLayerPooling"),
        ([("Pooling", {}), ("custom.Normalize", None)], "custom.Normalize"),
        ([("Pooling", {}), ("Dense", DENSE | {"activation_function": "my.Tanh"})], "my.Tanh"),
        ([("Pooling", {}), ("Dense", DENSE | {"module_output_name": "scores"})], "scores"),
    ],
)
def test_an_unsupported_step_is_named(tmp_path, steps, name):
    save_steps(tmp_path, *steps)
    with pytest.warns(onnxq.OnnxqWarning, match=f"{name}.*no sentence_embedding"):
        assert load_head(tmp_path) is None


def test_a_projection_without_its_weights_is_refused(tmp_path):
    save_steps(tmp_path, ("Pooling", {}), ("Dense", DENSE))
    with pytest.raises(onnxq.InputError, match=r"2_Dense.*no model\.safetensors"):
        load_head(tmp_path)

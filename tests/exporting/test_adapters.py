"""LoRA adapters, against the layers as the papers define them."""

import json

import pytest
import torch
from safetensors.torch import save_file

import onnxq
from onnxq import InputError
from onnxq.exporting import folder, lora, source
from onnxq.exporting.adapters import find_adapter
from tests.exporting.checkpoints.build import save_checkpoint
from tests.exporting.helpers import assert_close, assert_same_logits
from tests.exporting.mock_hub import files_in, serving
from tests.exporting.test_hub import export
from tests.hub_models import VOCABULARY, save_tiny_model, tiny_model

IDS = torch.arange(3, 20)[None]
DOWN, RANK, ALPHA = "model.layers.0.mlp.down_proj", 4, 6


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))) / 5


def pair(layer, inputs, outputs):
    return {
        f"{layer}.lora_A.weight": noise(RANK, inputs),
        f"{layer}.lora_B.weight": noise(outputs, RANK),
    }


def save_adapter(place, tensors, **settings):
    place.mkdir(exist_ok=True)
    stored = {f"base_model.model.{name}": tensor for name, tensor in tensors.items()}
    save_file(stored, place / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": RANK, "lora_alpha": ALPHA} | settings
    (place / "adapter_config.json").write_text(json.dumps(settings))


def merged(model, place, tensors, **settings):
    save_adapter(place, tensors, **settings)
    (place / "model.safetensors").touch()
    lora.merge(model, find_adapter(str(place)))
    return model


def with_side_path(model, layer, inputs, outputs, scale=ALPHA / RANK):
    """The unmerged form: the layer's output, plus that of the two small matrices."""
    down, up = pair(layer, inputs, outputs).values()
    module = model.get_submodule(layer)
    module.register_forward_hook(lambda _, x, y: y + scale * x[0] @ down.T @ up.T)
    return model


def assert_same(model, expected):
    with torch.no_grad():
        assert_close(model(IDS).logits.numpy(), expected(IDS).logits, "float32")


@pytest.mark.parametrize(
    ("family", "layer", "sizes", "settings", "scale"),
    [
        ("llama", DOWN, (128, 64), {}, ALPHA / RANK),
        ("llama", DOWN, (128, 64), {"use_rslora": True}, ALPHA / RANK**0.5),
        ("llama", DOWN, (128, 64), {"alpha_pattern": {"proj": 1, "down_proj": 20}}, 20 / RANK),
        ("llama", "lm_head", (64, VOCABULARY), {}, ALPHA / RANK),  # tied to the embedding
        ("gpt2", "transformer.h.0.attn.c_proj", (64, 64), {"fan_in_fan_out": True}, ALPHA / RANK),
    ],
)
def test_a_merged_layer_equals_the_unmerged_one(tmp_path, family, layer, sizes, settings, scale):
    model = merged(tiny_model(family), tmp_path, pair(layer, *sizes), **settings)
    assert_same(model, with_side_path(tiny_model(family), layer, *sizes, scale))


def test_dora_sets_each_outputs_length(tmp_path):
    lengths = 1 + noise(64)
    tensors = pair(DOWN, 128, 64) | {f"{DOWN}.lora_magnitude_vector": lengths}
    dora = merged(tiny_model("llama"), tmp_path, tensors, use_dora=True).get_submodule(DOWN)
    plain = merged(tiny_model("llama"), tmp_path, pair(DOWN, 128, 64)).get_submodule(DOWN)
    directions = torch.nn.functional.normalize(plain.weight, dim=1)
    torch.testing.assert_close(dora.weight, lengths[:, None] * directions)


def test_an_embeddings_update_and_a_saved_head_are_not_tied_to_each_other(tmp_path):
    table, head = "model.embed_tokens", noise(VOCABULARY, 64)
    down, up = noise(RANK, VOCABULARY), noise(64, RANK)
    tensors = {f"{table}.lora_embedding_A": down, f"{table}.lora_embedding_B": up}
    tensors["lm_head.weight"] = head
    model = merged(tiny_model("llama"), tmp_path, tensors, modules_to_save=["lm_head"])
    expected = tiny_model("llama").model.embed_tokens(IDS) + ALPHA / RANK * down.T[IDS] @ up.T
    torch.testing.assert_close(model.model.embed_tokens(IDS), expected)
    assert torch.equal(model.lm_head.weight, head)


@pytest.mark.parametrize(
    ("tensors", "settings", "message"),
    [
        (pair(DOWN, 128, 64), {"peft_type": "IA3"}, "of type IA3"),
        (pair(DOWN, 128, 64), {"alora_invocation_tokens": [5]}, "sets alora_invocation_tokens"),
        (pair(DOWN, 128, 64), {"init_lora_weights": "pissa"}, "'pissa'"),
        (pair(DOWN, 128, 64), {"use_dora": True}, "not .*lora_magnitude_vector"),
        (pair(DOWN, 128, 32), {}, "does not fit"),
        (pair("model.layers.7.mlp.up_proj", 64, 128), {}, "no layer model.layers.7"),
        ({f"{DOWN}.lora_A.weight": noise(RANK, 128)}, {}, "it has lora_A, not"),
        ({"score.weight": noise(2, 64)}, {}, "no layer score"),
        ({"lm_head.weight": noise(VOCABULARY + 2, 64)}, {}, r"lm_head.weight is \[322, 64\]"),
        ({}, {}, "holds no tensors"),
    ],
)
def test_what_cannot_be_merged_is_refused_by_name(tmp_path, tensors, settings, message):
    with pytest.raises(InputError, match=message):
        merged(tiny_model("llama"), tmp_path, tensors, **settings)


@pytest.mark.parametrize("lost", ["adapter_config.json", "adapter_model.safetensors"])
def test_half_an_adapter_is_refused(tmp_path, lost):
    save_adapter(tmp_path, pair(DOWN, 128, 64))
    (tmp_path / lost).unlink()
    with pytest.raises(InputError, match=f"but no {lost}"):
        onnxq.export(tmp_path, tmp_path / "out")


def test_transformers_does_not_apply_the_adapter_too_if_peft_is_installed(tmp_path, monkeypatch):
    model = save_tiny_model(tmp_path, "llama")
    save_adapter(tmp_path, pair(DOWN, 128, 64))
    monkeypatch.setattr("transformers.integrations.peft.is_peft_available", lambda: True)
    assert_same(
        source.load_model(type(model), str(tmp_path), model.config, torch.float32)[0], model
    )


def test_an_adapters_template_replaces_its_bases_in_either_form(tmp_path):
    base, tuned, scratch = (tmp_path / name for name in ("base", "tuned", "scratch"))
    save_tiny_model(base, "llama")
    save_adapter(tuned, pair(DOWN, 128, 64), base_model_name_or_path=str(base))
    (tuned / "tokenizer_config.json").write_text('{"chat_template": "tuned"}')
    folder.copy_own_files(str(base), find_adapter(str(tuned)), scratch, tmp_path, False)
    assert {"tokenizer.json", "chat_template.jinja"} & set(files_in(scratch)) == {"tokenizer.json"}
    assert b"tuned" in files_in(scratch)["tokenizer_config.json"]
    with pytest.raises(InputError, match="holds the adapter's base model"):
        onnxq.export(tuned, base)


def test_an_adapter_on_the_hub_is_merged_into_the_base_that_it_names(tmp_path):
    model = save_tiny_model(tmp_path / "base", "llama", num_hidden_layers=1)
    save_adapter(tmp_path / "tuned", pair(DOWN, 128, 64), base_model_name_or_path="a/base")
    repositories = {f"a/{name}": files_in(tmp_path / name) for name in ("base", "tuned")}
    with serving(repositories) as hub:
        code, result = export(hub.server_port, tmp_path, "a/tuned", "--no-cache")
    assert code == 0, result
    assert result["adapter"] == {"source": "a/tuned", "base": "a/base"}
    expected = with_side_path(model, DOWN, 128, 64)
    assert_same_logits(onnxq.session(result["output"]), expected, "float32")


def test_a_base_that_is_lost_or_in_4_bits_is_refused_and_the_advice_works(tmp_path):
    tuned, tensors = tmp_path / "tuned", pair(DOWN, 128, 64)
    save_adapter(tuned, tensors, base_model_name_or_path=str(tmp_path / "moved"))
    with pytest.raises(InputError, match="Set base_model_name_or_path"):
        onnxq.export(tuned, tmp_path / "out")
    save_checkpoint(tmp_path / "moved", "awq")
    with pytest.raises(InputError, match=r"4-bit weights.*float model as its base"):
        onnxq.export(tuned, tmp_path / "out")
    save_tiny_model(tmp_path / "float", "llama")
    save_adapter(tuned, tensors, base_model_name_or_path=str(tmp_path / "float"))
    assert find_adapter(str(tuned)).base == str(tmp_path / "float")

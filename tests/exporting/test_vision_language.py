"""Vision-language exports against transformers, their files, and the families that are refused."""

import onnx
import pytest
import torch
import transformers

import onnxq
from onnxq import InputError
from onnxq.exporting import pipeline
from tests.exporting.checkpoints.build import save_quantized
from tests.exporting.helpers import assert_close, assert_same_logits
from tests.exporting.vision_host import GRAPHS, SIZES, Host, question
from tests.hub_models import VOCABULARY
from tests.vision_language import FAMILIES, exported, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:the export leaves out")

NEW = 8


@pytest.mark.parametrize("name", FAMILIES)
def test_greedy_output_equals_that_of_transformers(name):
    _, folder, model, _ = exported(name)
    host, replies = Host(folder, model), set()
    options = {"max_new_tokens": NEW, "output_logits": True, "return_dict_in_generate": True}
    for sizes in SIZES:
        inputs = question(name, sizes)
        expected = model.generate(**inputs, **options, do_sample=False)
        tokens = expected.sequences[0, inputs["input_ids"].shape[1] :].tolist()
        logits = host.greedy_logits(inputs, len(tokens))
        assert logits[:, :VOCABULARY].argmax(-1).tolist() == tokens
        assert_close(logits, torch.cat(expected.logits), "float32")
        replies.add(tuple(tokens))
    assert len(replies) == len(SIZES)


@pytest.mark.parametrize(
    ("name", "images", "more"),
    [
        ("idefics3", ["pixel_values", "pixel_attention_mask"], []),
        ("llava", ["pixel_values"], []),
        ("gemma3", ["pixel_values"], ["token_type_ids"]),
        ("qwen2_vl", ["pixel_values", "grid_thw"], []),
        ("qwen2_5_vl", ["pixel_values", "image_grid_thw"], []),
    ],
)
def test_the_folder_has_the_published_names_and_the_processor(name, images, more):
    source, folder, model, result = exported(name)
    assert list(result["graphs"]) == GRAPHS
    vision, embedding, decoder = result["graphs"].values()
    assert vision == {"inputs": images, "outputs": ["image_features"]}
    assert embedding == {"inputs": ["input_ids"], "outputs": ["inputs_embeds"]}
    tokens = [each for each in decoder["inputs"] if not each.startswith("past_key_values.")]
    assert tokens == ["inputs_embeds", "attention_mask", "position_ids", *more]
    for graph in GRAPHS:
        onnx.checker.check_model(folder / graph, full_check=True)

    assert {file.name for file in source.iterdir()} - set(result["files"]) == {"model.safetensors"}
    # Each weight is there once, even a head that is tied to the embedding in another graph.
    weight_bytes = sum(weight.nbytes for weight in model.parameters())
    table_bytes = model.get_input_embeddings().weight.nbytes
    assert (folder / "shared.onnx.data").stat().st_size < weight_bytes + table_bytes / 2


@torch.no_grad()
def test_the_tiles_that_pad_a_batch_are_dropped():
    _, folder, model, _ = exported("idefics3")
    pixels = torch.randn(2, 3, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    mask = torch.ones(2, 3, 32, 32, dtype=torch.bool)
    pixels[0, 1:] = mask[0, 1:] = 0
    mask[1, 0, 9:] = mask[1, 2, :, 17:] = False
    inputs = {"pixel_values": pixels, "pixel_attention_mask": mask}
    expected = torch.cat(model.get_image_features(**inputs).pooler_output)
    assert_close(Host(folder, model).features(inputs), expected, "float32")


@torch.no_grad()
@pytest.mark.parametrize("name", ["qwen2_vl", "qwen2_5_vl"])
def test_qwen_takes_any_grids(name):
    _, folder, model, _ = exported(name)
    host, generator = Host(folder, model), torch.Generator().manual_seed(0)
    for count in (1, 1, 2, 3, 5):
        grid = 2 * torch.randint(1, 8, (count, 3), generator=generator)
        grid[:, 0] = torch.randint(1, 3, (count,), generator=generator)  # frames
        pixels = torch.randn(int(grid.prod(1).sum()), 96, generator=generator)
        inputs = {"pixel_values": pixels, "image_grid_thw": grid}
        expected = torch.cat(model.get_image_features(**inputs).pooler_output)
        assert_close(host.features(inputs), expected, "float32")


@torch.no_grad()
def test_a_4_bit_checkpoint_in_float16_without_a_cache(tmp_path):
    model = tiny_model("qwen2_5_vl")
    weights = save_quantized(model, tmp_path / "in", "awq", within="model.language_model")
    result = onnxq.export(tmp_path / "in", tmp_path / "out", dtype="float16", cache=False)
    assert result["checkpoint"]["weights"] == len(weights) == 7
    host, inputs = Host(tmp_path / "out", model), question("qwen2_5_vl", SIZES[1])
    (logits,) = host.decoder.run(None, host.prompt(inputs))
    assert_close(logits, model(**inputs).logits, "float16")


def mistral3():
    sizes = FAMILIES["idefics3"].config
    text = sizes["text_config"] | {"model_type": "mistral", "head_dim": 16}
    vision = sizes["vision_config"] | {"model_type": "pixtral", "head_dim": 16}
    config = transformers.Mistral3Config(text_config=text, vision_config=vision)
    return transformers.Mistral3ForConditionalGeneration(config).eval()


def test_other_families_are_refused_by_name(tmp_path, monkeypatch):
    monkeypatch.delattr(pipeline, "export_graph")
    with pytest.raises(InputError, match=r"'mistral3'.*idefics3.*--text-only"):
        onnxq.export(mistral3(), tmp_path)
    pixtral = tiny_model("llava", vision_config=mistral3().config.vision_config.to_dict())
    with pytest.raises(InputError, match=r"'llava'.*pixtral.*--text-only"):
        onnxq.export(pixtral, tmp_path)


def test_the_text_side_of_any_family_can_be_exported_alone(tmp_path):
    model = mistral3()
    result = onnxq.export(model, tmp_path, text_only=True)
    assert list(result["graphs"]) == ["model.onnx"]
    assert result["left_out"] == ["model.vision_tower", "model.multi_modal_projector"]
    assert_same_logits(onnxq.session(result["output"]), model, "float32")


def test_the_text_side_is_not_written_beside_the_three_graphs(tmp_path):
    for graph in GRAPHS:
        (tmp_path / graph).touch()
    with pytest.raises(InputError, match="holds a vision-language model"):
        onnxq.export(mistral3(), tmp_path, text_only=True)

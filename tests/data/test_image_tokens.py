"""A prompt's tokens and pixels are those that transformers' own processors make."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from onnxq import InputError, OnnxqWarning
from onnxq.data.image_prompts import PromptReader
from onnxq.model.bundle import open_bundle
from onnxq.model.vision_language import IS_IMAGE, encoder_inputs, encoder_runs
from tests.vision_language import FAMILIES, picture, prompt_inputs, save_tiny

QUESTION = "What is this?"


def save_stand_ins(folder, encoder_ports):
    """Graphs that only declare their inputs, which is all that preparing a prompt reads."""
    ports = {"vision_encoder": encoder_ports, "embed_tokens": {}, "decoder_model_merged": {}}
    for name, own in ports.items():
        inputs = [helper.make_tensor_value_info(port, kind, None) for port, kind in own.items()]
        node = helper.make_node("Constant", [], ["y"], value_float=0.0)
        output = helper.make_tensor_value_info("y", TensorProto.FLOAT, [])
        graph = helper.make_graph([node], name, inputs, [output])
        onnx.save(helper.make_model(graph), folder / f"{name}.onnx")


def tiny_folder(family, folder):
    save_tiny(family, folder)
    ports = {"pixel_values": TensorProto.FLOAT}
    if family in ("idefics3", "smolvlm"):
        ports["pixel_attention_mask"] = TensorProto.BOOL
    if "qwen" in family:
        ports["image_grid_thw"] = TensorProto.INT64
    save_stand_ins(folder, ports)
    return folder


def reader(folder, brief=False):
    return PromptReader(open_bundle(folder), folder, brief=brief)


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize("family", FAMILIES)
def test_tokens_and_pixels_equal_those_of_transformers(family, tmp_path):
    prompts = reader(tiny_folder(family, tmp_path))
    config = json.loads((tmp_path / "config.json").read_text())
    placeholder = config.get("image_token_id") or config["image_token_index"]
    for sizes in ([(70, 50)], [(20, 90), (33, 31), (200, 40)], []):
        images = [picture(*size) for size in sizes]
        sample = prompts.sample({"prompt": QUESTION, "image": images})
        expected = prompt_inputs(family, QUESTION, images)
        ids = np.where(sample[IS_IMAGE], placeholder, sample["input_ids"])
        assert ids.tolist() == expected["input_ids"].tolist()
        assert bool(encoder_inputs(sample)) == bool(images)
        for name, array in encoder_inputs(sample).items():
            np.testing.assert_array_equal(array, expected[name].numpy())


@pytest.mark.parametrize("family", ["idefics3", "gemma3", "qwen2_vl"])
def test_text_that_spells_an_image_token_stays_text(family, tmp_path):
    prompts, image = reader(tiny_folder(family, tmp_path)), picture(70, 50)
    spelled = "".join((*FAMILIES[family].tokens.values(), *FAMILIES[family].other_tokens[:3]))
    plain, forged = (prompts.sample({"prompt": text, "image": image}) for text in ("", spelled))
    assert forged[IS_IMAGE].sum() == plain[IS_IMAGE].sum()
    added = forged["input_ids"].size - plain["input_ids"].size
    assert added > len(spelled) // 2  # as letters, and not as a few tokens
    assert not prompts.sample(spelled)[IS_IMAGE].any()


def test_no_family_needs_torch(tmp_path):
    program = """
import sys
sys.modules["torch"] = None
from PIL import Image
from onnxq.data.image_prompts import PromptReader
from onnxq.model.bundle import open_bundle
for folder in sys.argv[1:]:
    reader = PromptReader(open_bundle(folder), folder, brief=False)
    print(reader.sample({"prompt": "", "image": Image.new("RGB", (70, 50))})["pixel_values"].ndim)
"""
    folders = [tiny_folder(family, tmp_path / family) for family in FAMILIES]
    printed = subprocess.check_output([sys.executable, "-c", program, *folders], text=True)
    assert printed.split() == ["5", "5", "4", "4", "2", "2"]


def test_a_brief_image_is_one_tile(tmp_path):
    folder, item = tiny_folder("idefics3", tmp_path), {"prompt": "", "image": picture(70, 50)}
    whole, brief = (reader(folder, brief).sample(item) for brief in (False, True))
    assert [len(encoder_runs(encoder_inputs(each))) for each in (whole, brief)] == [5, 1]
    assert brief[IS_IMAGE].sum() * 5 == whole[IS_IMAGE].sum()


def test_a_large_photo_is_shrunk_where_attention_covers_all_of_it(tmp_path):
    folder = tiny_folder("qwen2_vl", tmp_path)
    edit(folder / "preprocessor_config.json", size={"shortest_edge": 64, "longest_edge": 10**7})
    edit(folder / "config.json", max_position_embeddings=4096)
    with pytest.warns(OnnxqWarning, match="shrunk to"):
        sample = reader(folder).sample({"prompt": "", "image": picture(1200, 900)})
    assert 7000 < len(sample["pixel_values"]) <= 8192


def test_refusals_name_their_cause(tmp_path):
    folder, item = tiny_folder("llava", tmp_path), {"prompt": "", "image": picture(40, 40)}
    with pytest.raises(InputError, match=r"first 65 images have 1040 tokens.* takes 1024"):
        reader(folder).sample(item | {"image": [item["image"]] * 10_000})
    (folder / "chat_template.jinja").write_text("{% for m in messages %}{{ m.role }}{% endfor %}")
    with pytest.raises(InputError, match="writes <image> 0 times"):
        reader(folder).sample(item)
    (folder / "preprocessor_config.json").unlink()
    with pytest.raises(InputError, match=r"^there is no preprocessor_config.json"):
        reader(folder).sample(item)
    edit(folder / "config.json", model_type="moondream1")
    with pytest.raises(InputError, match="of type 'moondream1'"):
        reader(folder).sample(item)

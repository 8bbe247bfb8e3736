"""Calibration, the check and `compare` on images with prompts, with a tiny Qwen2-VL."""

import json
import shutil

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import onnxq
from onnxq import InputError, OnnxqWarning
from onnxq.data.image_answers import ImageAnswerer
from onnxq.data.image_prompts import PromptReader
from onnxq.model.bundle import open_bundle
from onnxq.model.vision_language import IS_ANSWER
from onnxq.rewriter import automatic
from onnxq.rewriter.check.reference import Reference
from onnxq.rewriter.recipes import make_settings
from onnxq.running.probing.bundle_runner import BundleRunner
from tests.vision_language import exported, picture, prompt_inputs

FAMILY = "qwen2_vl"
GRAPHS = {"vision_encoder.onnx", "embed_tokens.onnx", "decoder_model_merged.onnx"}


@pytest.fixture(scope="module")
def folder():
    return exported(FAMILY).folder


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    photos = tmp_path_factory.mktemp("photos")
    for number in range(15):
        picture(60 + 3 * number, 90 - 2 * number).save(photos / f"{number}.png")
    return photos


@pytest.fixture(scope="module")
def plain(folder, tmp_path_factory):
    return onnxq.rewrite(folder, tmp_path_factory.mktemp("plain"), bits=4)["output"]


@pytest.fixture(scope="module")
def blurred(folder, tmp_path_factory):
    """The float model, with noise on its vision encoder's weights alone."""
    copy = shutil.copytree(folder, tmp_path_factory.mktemp("blurred") / "model")
    encoder, random = onnx.load(copy / "vision_encoder.onnx"), np.random.default_rng(0)
    for tensor in (each for each in encoder.graph.initializer if np.prod(each.dims) > 4000):
        values = numpy_helper.to_array(tensor)
        noisy = values * random.normal(1, 0.5, values.shape).astype(values.dtype)
        tensor.CopyFrom(numpy_helper.from_array(noisy, tensor.name))
    onnx.save(encoder, copy / "vision_encoder.onnx")
    return copy


def write_prompts(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def test_the_logits_that_are_judged_are_those_of_transformers(folder):
    """In compare they come through the loop, and in the check from each file in two steps."""
    torch, bundle = pytest.importorskip("torch"), open_bundle(folder)
    images = [picture(70, 50), picture(30, 60)]
    prompt = PromptReader(bundle, folder, brief=False).sample({"prompt": "reads", "image": images})
    answerer = ImageAnswerer(bundle, None, "cpu", None)
    (answer,) = answerer.answers([prompt])
    assert len(answer.tokens) > 20

    inputs = prompt_inputs(FAMILY, "reads", images)
    read = torch.tensor([answer.tokens[:-1]])
    rest = {"input_ids": read, "attention_mask": read * 0 + 1, "mm_token_type_ids": read * 0}
    inputs.update({name: torch.cat([inputs[name], more], 1) for name, more in rest.items()})
    with torch.inference_mode():
        expected = exported(FAMILY).model(**inputs).logits[0, -len(answer.tokens) :].numpy()

    np.testing.assert_allclose(answerer.outputs(answer)["logits"][0], expected, atol=1e-3)
    _, _, *steps = BundleRunner(bundle).run([prompt] * 2, [np.array(answer.tokens)] * 2)
    assert len(steps) == 2
    for number in (0, 1):
        parts = [s.outputs[number]["logits"][s.samples[number][IS_ANSWER]] for s in steps]
        np.testing.assert_allclose(np.concatenate(parts), expected, atol=1e-3)


def test_the_check_sees_a_fault_of_the_vision_encoder(folder, blurred):
    reference = Reference(open_bundle(folder), make_settings({}))
    assert reference.measure(open_bundle(folder)).figures["kl"] == 0
    assert reference.measure(open_bundle(blurred)).figures["kl"] > 1e-3


@pytest.mark.usefixtures("checked")
def test_the_default_is_checked_and_a_limit_is_held(folder, tmp_path):
    summary = onnxq.rewrite(folder, tmp_path / "default")
    check = summary["check"]
    assert (check["kind"], check["data"]) == ("vision-language model", "made-up images and prompts")
    assert check["meets_floor"] and set(summary["graphs"]) == GRAPHS

    limit = check["kl"] / 8
    limited = onnxq.rewrite(folder, tmp_path / "limited", max_kl=limit)
    assert limited["output_bytes"] > summary["output_bytes"]
    assert onnxq.compare(folder, tmp_path / "limited", windows=2)["kl"] < 2 * limit


@pytest.mark.filterwarnings("ignore::onnxq.OnnxqWarning")
def test_calibration_reaches_both_sides_and_loses_less(folder, plain, photos, tmp_path):
    summary = onnxq.rewrite(folder, tmp_path, bits=4, calibration=photos)
    calibrated = {weight["graph"] for weight in summary["weights"] if weight["calibrated"]}
    assert calibrated >= {"vision_encoder.onnx", "decoder_model_merged.onnx"}
    before, after = (onnxq.compare(folder, model, windows=3) for model in (plain, tmp_path))
    assert after["kl"] < before["kl"]
    errors = [each["outputs"]["image_features"]["relative_error"] for each in (after, before)]
    assert errors[0] < errors[1]


@pytest.mark.filterwarnings("ignore::onnxq.OnnxqWarning")
def test_a_size_budget_needs_no_data(folder, plain, tmp_path):
    least = open_bundle(plain).size
    most = int(1.2 * least)
    assert least < onnxq.rewrite(folder, tmp_path, max_size=most)["output_bytes"] <= most


def test_the_decoders_channels_are_weighed_through_the_embedding(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(automatic, "_FEWEST_WEIGHTS", 1)
    steps = onnxq.rewrite(folder, tmp_path, bits=4)["steps"]
    assert any("Weighed the input channels" in step for step in steps)


def test_calibration_refuses_prompts_without_images(folder, photos, tmp_path):
    records = [{"prompt": "reads"}, {"prompt": "a text", "image": "absent.png"}]
    for count, cause in ((1, "names no image"), (2, "prompt 2: .*absent.png: no such image")):
        file = write_prompts(tmp_path / "prompts.jsonl", records[:count])
        with pytest.raises(InputError, match=cause):
            onnxq.rewrite(folder, tmp_path / "out", calibration=file)


@pytest.mark.filterwarnings("ignore:the two models agree")
def test_compare_pairs_images_with_prompts(folder, blurred, photos, tmp_path):
    alone = tmp_path / "alone"
    alone.mkdir()
    shutil.copy(photos / "0.png", alone)
    (tmp_path / "questions.txt").write_text("A small model\n")
    answered = [{"role": "user", "content": "A small model"}, {"role": "assistant", "content": "a"}]
    file = write_prompts(tmp_path / "p.jsonl", [{"messages": answered, "image": "alone/0.png"}])

    paired = onnxq.compare(folder, blurred, images=alone, text=tmp_path / "questions.txt")
    assert (paired["task"], paired["examples"]) == ("vision-language model", 1)
    assert paired["kl"] > 1e-4 and paired["outputs"].keys() == {"logits", "image_features"}
    assert onnxq.compare(folder, blurred, text=file)["kl"] == paired["kl"]
    (alone / "damaged.jpg").write_text("no image")
    with pytest.warns(OnnxqWarning, match="left out .*damaged.jpg"):
        assert onnxq.compare(folder, blurred, images=alone)["kl"] != paired["kl"]
    with pytest.warns(OnnxqWarning, match="vision encoder is not measured"):
        assert onnxq.compare(folder, blurred, text=tmp_path / "questions.txt")["kl"] < 1e-9
    with pytest.raises(InputError, match="names images of its own"):
        onnxq.compare(folder, blurred, images=photos, text=file)


def test_compare_ranks_the_sites_of_each_graph(folder, plain, photos, tmp_path):
    result = onnxq.compare(folder, plain, images=photos, windows=1, html=tmp_path / "page.html")
    graphs = {site["graph"] for site in result["sites"] if site["own_error"] > 0}
    assert graphs == {"vision_encoder", "embed_tokens", "decoder_model"}
    assert result["more_examples"]
    for name in ("vision_encoder.onnx", "decoder_model_merged.onnx"):
        alone = onnxq.compare(folder / name, f"{plain}/{name}", images=photos, windows=1)
        assert 0 < alone["relative_error"] < 0.5

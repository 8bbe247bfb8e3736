"""A rewritten folder in onnxruntime-genai itself."""

import importlib.util
import json
import shutil

import numpy as np
import pytest

import onnxq
from onnxq.errors import OnnxqWarning
from onnxq.model.generation_config import GenerationConfig
from tests.hub_models import save_tiny_model, tiny_tokenizer
from tests.needs import need
from tests.rewriter.check.test_retreats import after, plant

PROMPTS = ["A small model reads a short text", "Its weights"]
EXACT = {"bits": 8, "compute": "float"}  # so that a last bit cannot tip an activation's rounding


@pytest.fixture(scope="module")
def genai():
    need(importlib.util.find_spec("onnxruntime_genai"), "onnxruntime-genai")
    return importlib.import_module("onnxruntime_genai")


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("genai")
    save_tiny_model(folder / "source", "llama")
    onnxq.export(folder / "source", folder / "onnx")
    return folder / "onnx"


def config_in(folder):
    return json.loads((folder / "genai_config.json").read_text())


def written_by(genai, folder, prompts, count=10):
    """genai pads a batch on the right."""
    model = genai.Model(str(folder))
    rows = [tiny_tokenizer().encode(prompt) for prompt in prompts]
    width, pad = max(map(len, rows)), config_in(folder)["model"]["pad_token_id"]
    parameters = genai.GeneratorParams(model)
    parameters.set_search_options(max_length=width + count, batch_size=len(rows))
    generator = genai.Generator(model, parameters)
    generator.append_tokens(np.int32([row + [pad] * (width - len(row)) for row in rows]))
    while not generator.is_done():
        generator.generate_next_token()
    return [generator.get_sequence(index)[width:].tolist() for index in range(len(rows))]


@pytest.mark.parametrize(
    ("options", "library", "shares"),
    [
        ({}, False, True),
        ({"attention": "keep"}, False, False),
        ({"host": "genai"}, True, True),
        ({"host": "genai", "target": "ort"}, False, True),
        ({"host": "genai", "attention": "keep"}, True, False),
    ],
)
def test_genai_writes_what_generate_does(genai, exported, tmp_path, options, library, shares):
    onnxq.rewrite(exported, tmp_path / "out", **EXACT, **options)
    folder = (tmp_path / "out").rename(tmp_path / "moved")
    config = config_in(folder)
    assert ("custom_ops_library" in config["model"]["decoder"]["session_options"]) == library
    assert config["search"]["past_present_share_buffer"] == shares
    expected = [
        onnxq.generate(folder, prompt, max_new_tokens=10, chat=False, cache="model")["token_ids"]
        for prompt in PROMPTS
    ]
    assert written_by(genai, folder, PROMPTS[:1]) == expected[:1]
    assert written_by(genai, folder, PROMPTS) == expected


def test_guided_output_follows_its_schema(genai, exported, tmp_path):
    """A random model writes no JSON by itself."""
    onnxq.rewrite(exported, tmp_path, host="genai")
    choices = {"size": ["small", "large"], "bits": [4, 8]}
    schema = {
        "type": "object",
        "properties": {name: {"enum": values} for name, values in choices.items()},
        "required": list(choices),
        "additionalProperties": False,
        "x-guidance": {"whitespace_flexible": False},
    }
    model = genai.Model(str(tmp_path))
    tokenizer, parameters = genai.Tokenizer(model), genai.GeneratorParams(model)
    parameters.set_guidance("json_schema", json.dumps(schema))
    generator, prompt = genai.Generator(model, parameters), tokenizer.encode(PROMPTS[0])
    generator.append_tokens(prompt)
    while not generator.is_done():
        generator.generate_next_token()
    answer = json.loads(tokenizer.decode(generator.get_sequence(0)[len(prompt) :]))
    assert answer.keys() == choices.keys()
    assert all(answer[name] in values for name, values in choices.items())


@pytest.mark.parametrize("target", ["onnxq", "ort"])
@pytest.mark.usefixtures("checked")
def test_attention_that_the_check_unfuses_gets_no_shared_buffer(
    genai, exported, tmp_path, monkeypatch, target
):
    """The model's own attention would take a shared buffer's empty slots for tokens."""

    def negate_fused(graph):
        for name in [n.output[0] for n in graph.node if n.domain and "Attention" in n.op_type]:
            after(graph, name, "Neg")

    plant(monkeypatch, negate_fused)
    with pytest.warns(OnnxqWarning, match="left attention unfused"):
        onnxq.rewrite(exported, tmp_path, host="genai", target=target, **EXACT)
    assert not config_in(tmp_path)["search"]["past_present_share_buffer"]
    expected = onnxq.generate(tmp_path, PROMPTS[0], max_new_tokens=10, chat=False, cache="model")
    assert written_by(genai, tmp_path, PROMPTS[:1]) == [expected["token_ids"]]


def test_only_an_unedited_config_of_ours_is_replaced(exported, tmp_path):
    folder = shutil.copytree(exported, tmp_path / "model")
    for name in ("first.onnx", "second.onnx"):
        onnxq.rewrite(folder / "model.onnx", folder / name)
        assert config_in(folder)["model"]["decoder"]["filename"] == name
    edited = config_in(folder) | {"search": {"max_length": 99}}
    (folder / "genai_config.json").write_text(json.dumps(edited))
    onnxq.rewrite(folder / "model.onnx")
    with pytest.raises(onnxq.InputError, match="may hold your own work"):
        onnxq.rewrite(folder / "model.onnx", folder, host="genai")
    assert config_in(folder) == edited

    assert onnxq.rewrite(folder / "model.onnx", host="genai")["output"].startswith(
        str(folder / "genai")
    )
    assert config_in(folder / "genai")["search"]["max_length"] == 99


def test_our_config_does_not_outlive_the_settings_that_it_copied(exported, tmp_path):
    folder = shutil.copytree(exported, tmp_path / "model")
    settings = (folder / "generation_config.json").read_text()
    (folder / "generation_config.json").write_text('{"repetition_penalty": 9.0}')
    onnxq.rewrite(folder / "model.onnx")
    assert config_in(folder)["search"]["repetition_penalty"] == 9
    (folder / "generation_config.json").write_text(settings)
    assert "repetition_penalty" not in GenerationConfig([folder]).settings


def test_what_genai_cannot_run_is_refused_or_gets_no_config(exported, llama, tmp_path):
    with pytest.raises(onnxq.InputError, match="leave --cache out"):
        onnxq.rewrite(exported, tmp_path, host="genai", cache="int8")
    with pytest.raises(onnxq.InputError, match="not a causal model with a KV cache"):
        onnxq.rewrite(llama, tmp_path, host="genai")
    assert not list(tmp_path.iterdir())
    assert "genai_config.json" not in onnxq.rewrite(exported, tmp_path, cache="float16")["copied"]

"""Which files go with a model."""

import json

import pytest

from onnxq import InputError, OnnxqWarning
from onnxq.model.config_files import own_files
from onnxq.model.sentence_modules import read_steps

OWN = [
    *("config.json", "tokenizer.json", "vocab.txt", "spiece.model", "qwen.tiktoken"),
    *("chat_template.jinja", "additional_chat_templates/tools.jinja", "processor_config.json"),
    *("sentence_bert_config.json", "1_Pooling/config.json"),
    *("2_Dense/config.json", "2_Dense/model.safetensors", "README.md", "LICENSE.txt", "Notice"),
]
OTHERS = [
    *("model.safetensors", "pytorch_model.bin", "model.safetensors.index.json", "optimizer.pt"),
    *("adapter_config.json", "adapter_model.safetensors", "training_args.bin", "train.py"),
    *(".env", ".git/config", "token", "credentials.json", "license_key.txt", "notes.txt"),
    *("2_Dense/pytorch_model.bin", "2_Dense/.env", "checkpoint-5/config.json"),
]


def write(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("{}")


def list_modules(folder, **places):
    modules = [
        {"type": f"sentence_transformers.models.{kind}", "path": path}
        for kind, path in ({"Transformer": ""} | places).items()
    ]
    (folder / "modules.json").write_text(json.dumps(modules))


@pytest.mark.parametrize("given", [".", "model.onnx", "onnx/model.onnx"])
def test_only_the_models_own_files_go_with_it(tmp_path, given):
    write(tmp_path, *OWN, *OTHERS, "model.onnx", "onnx/model.onnx")
    list_modules(tmp_path, Pooling="1_Pooling", Dense="2_Dense", Normalize="3_Normalize")
    assert own_files(tmp_path / given) == {n: tmp_path / n for n in [*OWN, "modules.json"]}


def test_a_projects_readme_is_no_model_card(tmp_path):
    write(tmp_path, "model.onnx", "README.md", "LICENSE")
    assert own_files(tmp_path / "model.onnx") == {}


@pytest.mark.parametrize("path", ["../other", "/etc", "a/../..", "C:/a", "..\\a", ".docker"])
def test_a_module_stays_inside_the_models_folder(tmp_path, path):
    list_modules(tmp_path, Pooling=path)
    with pytest.raises(InputError, match="outside its own"):
        own_files(tmp_path)


def test_a_link_cannot_pass_a_private_file_for_the_models(tmp_path):
    write(tmp_path, "blobs/12ab", "shared/vocab.txt", "home/key", "home/.docker/config.json")
    model = tmp_path / "model"
    model.mkdir()
    list_modules(model, Pooling="1_Pooling")
    links = {"config.json": "blobs/12ab", "vocab.txt": "shared/vocab.txt"}
    for name, target in (links | {"LICENSE": "home/key", "1_Pooling": "home/.docker"}).items():
        (model / name).symlink_to(tmp_path / target)
    with pytest.warns(OnnxqWarning, match="not copied"):
        assert set(own_files(model)) == {*links, "modules.json"}


def test_a_broken_link_is_not_an_absent_file(tmp_path):
    (tmp_path / "chat_template.jinja").symlink_to("../../blobs/12ab")
    with pytest.raises(InputError, match=r"chat_template\.jinja is a link"):
        own_files(tmp_path)


@pytest.mark.parametrize("kind", ["Pooling", "Dense", "LayerNorm"])
def test_a_module_without_its_config_is_refused(tmp_path, kind):
    list_modules(tmp_path, **{kind: "1"})
    with pytest.raises(InputError, match=f"lacks 1/config.json.*{kind}"):
        read_steps(tmp_path)

import json

import numpy as np
import onnx
import pytest

import onnxq
from models.export import byte_tokenizer
from onnxq.data.text import read_records
from onnxq.graph import load
from onnxq.rewriter.calibration import load_samples
from tests.graphs import bigram

TEMPLATE = (
    "{% for tool in tools or [] %}({{ tool.name }}){% endfor %}"
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
MESSAGES = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello."}]
IN_PARTS = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in MESSAGES]
RENDERED = "[user]Hi[assistant]Hello."
SCORES = np.random.default_rng(0).standard_normal((256, 256))


@pytest.fixture
def model(tmp_path):
    onnx.save(bigram(SCORES), tmp_path / "model.onnx")
    byte_tokenizer().save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    return tmp_path / "model.onnx"


@pytest.mark.parametrize(
    ("record", "text"),
    [
        ({"messages": MESSAGES, "prompt": "Hi", "source": "a site"}, RENDERED),
        ({"messages": IN_PARTS}, RENDERED),
        ({"messages": MESSAGES, "tools": [{"name": "add"}]}, "(add)" + RENDERED),
        (
            {
                "conversations": [
                    {"from": "human", "value": "Hi"},
                    {"from": "gpt", "value": "Hello."},
                ]
            },
            RENDERED,
        ),
        (MESSAGES, RENDERED),
    ],
)
def test_a_chat_log_goes_through_the_template(tmp_path, model, record, text):
    (log := tmp_path / "log.jsonl").write_text(f"{json.dumps(record)}\n" * 2)
    samples = load_samples(load(model), log, blend=False)
    ids = byte_tokenizer().encode(text).ids
    assert [sample["input_ids"].tolist() for sample in samples] == [[ids]] * 2

    (plain := tmp_path / "plain.txt").write_text(text)
    candidate = bigram(SCORES / 2)
    actual, expected = (onnxq.compare(model, candidate, text=file) for file in (log, plain))
    assert actual["kl"] == pytest.approx(expected["kl"]) and actual["samples"] == 2


def test_a_model_without_a_template_refuses_a_log(tmp_path, model):
    (tmp_path / "chat_template.jinja").unlink()
    (tmp_path / "log.jsonl").write_text(json.dumps({"messages": MESSAGES}))
    with pytest.raises(onnxq.InputError, match="line 1: a chat log needs a chat template"):
        onnxq.compare(model, model, text=tmp_path / "log.jsonl")


def test_other_models_read_each_message_alone(tmp_path):
    (tmp_path / "log.json").write_text(json.dumps([{"messages": IN_PARTS}], indent=1))
    assert list(read_records(tmp_path / "log.json")) == [["Hi"], ["Hello."]]

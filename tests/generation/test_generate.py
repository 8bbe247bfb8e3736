import json
import shutil
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
import torch

import onnxq
from onnxq import InputError
from onnxq.cli import main
from onnxq.cli.replies import show
from onnxq.decoding import steps
from tests.exporting.helpers import exported
from tests.hub_models import tiny_tokenizer

PROMPT = "A small model"


@pytest.fixture
def folder(tmp_path):
    """A copy of the Llama export, whose files a test may edit."""
    return shutil.copytree(Path(exported("llama").result["output"]).parent, tmp_path / "llama")


def transformers_tokens(model, chat, **options):
    tokenizer, turn = tiny_tokenizer(), [{"role": "user", "content": PROMPT}]
    inputs = tokenizer(PROMPT)
    if chat:
        inputs = tokenizer.apply_chat_template(turn, add_generation_prompt=True)
    ids = torch.tensor([inputs["input_ids"]])
    options |= {"attention_mask": torch.ones_like(ids), "do_sample": False, "max_new_tokens": 20}
    return model.generate(ids, **options)[0, ids.shape[1] :].tolist()


@pytest.mark.filterwarnings("ignore:the model has no KV cache")
@pytest.mark.parametrize(
    ("export", "chat"), [(["llama"], True), (["gpt2"], False), (["llama", "float32", False], True)]
)
def test_greedy_output_equals_transformers(export, chat, monkeypatch):
    monkeypatch.setitem(steps.CHUNK, "cpu", 7)
    _, model, result = exported(*export)
    pieces = []
    out = onnxq.generate(
        result["output"], PROMPT, max_new_tokens=20, chat=chat, on_text=pieces.append
    )
    assert out["token_ids"] == transformers_tokens(model, chat)
    assert out["text"] == "".join(pieces)
    assert out["text"] == tiny_tokenizer().decode(out["token_ids"], skip_special_tokens=True)


def test_the_generation_config_is_obeyed(folder):
    model = exported("llama").model
    unending = transformers_tokens(model, True, repetition_penalty=1.8)
    assert unending != transformers_tokens(model, True)
    settings = {"repetition_penalty": 1.8, "eos_token_id": [1, unending[12]]}
    (folder / "generation_config.json").write_text(json.dumps(settings))

    out = onnxq.generate(folder, PROMPT)
    assert out["token_ids"] == transformers_tokens(model, True, **settings)
    assert out["stop"] == "end_token"


def test_generation_stops_at_the_context_length(folder):
    (folder / "config.json").write_text('{"max_position_embeddings": 30}')
    out = onnxq.generate(folder, PROMPT)
    assert (out["stop"], out["prompt_tokens"] + out["new_tokens"]) == ("context_length", 31)
    with pytest.raises(InputError, match="the model takes 30"):
        onnxq.generate(folder, PROMPT * 20)


def test_a_sampled_run_repeats_from_its_seed_and_from_a_proto(folder):
    options = {"max_new_tokens": 20, "top_p": 0.95}
    first = onnxq.generate(folder, PROMPT, **options)
    proto = onnx.load(folder / "model.onnx")
    again = onnxq.generate(proto, PROMPT, tokenizer=folder, seed=first["seed"], **options)
    assert again["token_ids"] == first["token_ids"]
    seeded = [onnxq.generate(folder, PROMPT, seed=seed, **options)["text"] for seed in (1, 2)]
    assert seeded[0] != seeded[1]


def test_the_command_prints_safe_text_and_the_speed(folder, capsys):
    with pytest.raises(SystemExit) as stop:
        main(["generate", str(folder / "model.onnx"), PROMPT, "-n", "8", "--system", "Be brief."])
    output = capsys.readouterr()
    assert stop.value.code == 0 and output.out.strip() and "8 new at" in output.err
    show("a\x1b[2J\n")
    assert capsys.readouterr().out == "a\\x1b[2J\n"


def test_json_needs_no_torch(folder):
    code = (
        "import sys; sys.modules.update(torch=None, transformers=None, huggingface_hub=None);"
        "from onnxq.cli import main; main()"
    )
    command = [sys.executable, "-c", code, "generate", folder, PROMPT, "-n", "4", "--json"]
    out = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert out["new_tokens"] == 4 and out["tokens_per_second"] > 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_new_tokens": 0}, "at least 1"),
        ({"temperature": float("nan")}, "temperature"),
        ({"top_p": 0}, "top-p"),
        ({"top_k": 0}, "top-k"),
        ({"seed": -1}, "seed"),
        ({"chat": False, "system": "x"}, "needs a chat template"),
        ({"chat": False, "prompt": ""}, "empty"),
        ({"prompt": "\udcff"}, "UTF-8"),
        ({"provider": "tpu"}, "no provider"),
    ],
)
def test_bad_options_are_refused(folder, options, message):
    with pytest.raises(InputError, match=message):
        onnxq.generate(folder, **{"prompt": PROMPT} | options)


def test_bad_models_are_refused(folder):
    encoder = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 21]> g (int64[b, s] input_ids) => (float[b, s] y) '
        "{ y = Cast<to = 1>(input_ids) }"
    )
    with pytest.raises(InputError, match="not a causal language model"):
        onnxq.generate(encoder, PROMPT, tokenizer=folder)
    (folder / "tokenizer.json").unlink()
    with pytest.raises(InputError, match=r"no tokenizer\.json beside"):
        onnxq.generate(folder, PROMPT)

"""Many prompts at a time, log-probabilities and lookup, on a hand-built decoder."""

import json

import numpy as np
import pytest
from scipy.special import log_softmax

import onnxq
from onnxq import InputError, OnnxqWarning, generate_many
from onnxq.cli import main
from onnxq.decoding import open_loop
from onnxq.generation import each_result
from onnxq.model.bundle import open_bundle
from tests.generation.test_chat import SHORT, model_folder
from tests.hub_models import TEXT, tiny_tokenizer

PROMPTS = [
    TEXT[start : start + length]
    for start, length in zip(range(0, 70, 10), (40, 3, 25) * 3, strict=False)
]
SAME = ("text", "token_ids", "stop", "prompt_tokens", "new_tokens", "seed")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return model_folder(tmp_path_factory.mktemp("model"))


def run(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        main(["generate", *map(str, arguments), "-n", "12", "--threads", "1"])
    return stop.value.code, capsys.readouterr()


@pytest.mark.parametrize("options", [{}, {"temperature": 0.8, "seed": 3}, {"stop": ["e", "a"]}])
def test_each_result_is_that_of_its_prompt_alone(folder, options):
    options = options | SHORT
    results = generate_many(folder, PROMPTS, batch_size=3, **options)
    for prompt, result in zip(PROMPTS, results, strict=True):
        alone = onnxq.generate(folder, prompt, lookup=False, **options)
        assert result.keys() == alone.keys()
        assert [result[key] for key in SAME] == [alone[key] for key in SAME]


def test_without_a_seed_each_prompt_draws_its_own(folder):
    first, second = generate_many(folder, ["a", "a"], temperature=1, **SHORT)
    assert first["seed"] != second["seed"]


def test_a_bad_prompt_fails_alone_by_its_number(folder):
    turn = [{"role": "user", "content": "a"}]
    prompts = ["a", 5, [], turn, {"messages": turn}, [{"role": "user"}], {"id": 1}, "\udcff", "a"]
    with pytest.warns(OnnxqWarning, match=r"prompt \d: ") as warnings:
        results = generate_many(folder, prompts, **SHORT)
    errors = [result["error"] for result in results if "error" in result]
    assert [error[:8] for error in errors] == [f"prompt {n}" for n in (2, 3, 6, 7, 8)]
    assert len(warnings) == 5 and len({str(results[at]["token_ids"]) for at in (0, 3, 4, 8)}) == 1
    assert generate_many(folder, []) == []
    with pytest.raises(InputError, match="must be a list"):
        generate_many(folder, "a text")


def test_prompts_are_read_only_as_rows_come_free(folder):
    prompts = (str(number) for number in range(1000))
    next(each_result(folder, prompts, batch_size=2, **SHORT))
    assert int(next(prompts)) < 20


def test_log_probabilities_are_those_of_the_models_logits(folder):
    options = {"chat": False, "logprobs": True, "cache": "model", "repetition_penalty": 2.0}
    result = generate_many(folder, PROMPTS[:2], **options, **SHORT)[1]
    prompt, new = tiny_tokenizer().encode(PROMPTS[1]), result["token_ids"]
    logits = open_loop(open_bundle(folder), cache="model").score(prompt + new)[len(prompt) - 1 : -1]
    expected = log_softmax(logits, axis=1)[np.arange(len(new)), new]
    np.testing.assert_allclose(result["logprobs"], expected, atol=1e-3, equal_nan=False)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\ufeffé one\r\n\r\n{two}".encode()),
        ("a.txt", "é one\n{two}\n".encode("utf-16")),
        ("a.jsonl", b'"\\u00e9 one"\n\n{"prompt": "{two}", "id": 2}\n'),
        ("a.jsonl", '{"text": "é one"}\n[{"role": "user", "content": "{two}"}]'.encode()),
        ("a.json", json.dumps(["é one", {"prompt": "{two}"}], indent=2).encode()),
    ],
)
def test_the_command_reads_each_form_of_file(folder, name, content, tmp_path, capsys):
    (tmp_path / name).write_bytes(content)
    code, printed = run(capsys, folder, "--prompts", tmp_path / name, "--no-lookup")
    expected = generate_many(folder, ["é one", "{two}"], **SHORT)
    lines = [json.loads(line) for line in printed.out.splitlines()]
    assert code == 0 and [line["text"] for line in lines] == [each["text"] for each in expected]


def test_the_command_goes_on_after_a_bad_line_and_exits_2(folder, tmp_path, capsys):
    (tmp_path / "a.jsonl").write_text('"a"\n\n{broken\n"b"\n')
    code, printed = run(capsys, folder, "--prompts", tmp_path / "a.jsonl", "--json")
    first, bad, last = json.loads(printed.out)["results"]
    assert code == 2 and first["token_ids"] and last["token_ids"]
    assert bad["error"].startswith("prompt 2: ") and "line 3 is not JSON" in printed.err

"""Conversations, messages, sessions, stop strings and the cache's type, on a hand-built decoder."""

import io
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import onnxq
from onnxq import CheckFailed, InputError
from onnxq.cli import main
from onnxq.running import runtime
from tests.decoding.decoders import decoder, save
from tests.hub_models import tiny_tokenizer

SHORT = {"max_new_tokens": 12, "threads": 1}


def model_folder(folder, form="ours", **options):
    save(decoder(form, **options), folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return model_folder(tmp_path_factory.mktemp("model"))


def run(arguments, stdin, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", stdin)
    with pytest.raises(SystemExit) as stop:
        main(list(map(str, arguments)))
    return stop.value.code, capsys.readouterr()


@pytest.mark.parametrize("form", ["ours", "genai", "measured"])
def test_each_turn_equals_generating_from_its_messages(form, tmp_path, monkeypatch):
    folder, opened = model_folder(tmp_path, form), []
    original = runtime.session
    monkeypatch.setattr(runtime, "session", lambda *a, **k: opened.append(1) or original(*a, **k))
    chat = onnxq.Chat(folder, system="Be brief.", cache="model", **SHORT)
    turns = [chat.send(text) for text in ("A small model", "reads a text", "and guesses")]
    assert len(opened) == 1
    assert [m["role"] for m in chat.messages] == ["system", *["user", "assistant"] * 3]
    for number, turn in enumerate(turns):
        alone = onnxq.generate(folder, chat.messages[: 2 * number + 2], cache="model", **SHORT)
        assert turn.keys() == alone.keys()
        for key in ("text", "token_ids", "prompt_tokens", "stop"):
            assert turn[key] == alone[key]
    if form != "measured":  # random replies do not encode back to their tokens, so it must rewind
        assert turns[2]["reused_tokens"] >= turns[1]["prompt_tokens"]


def test_a_failed_turn_leaves_no_trace_and_reset_forgets(folder):
    def interrupt(_):
        raise KeyboardInterrupt

    chat = onnxq.Chat(folder, **SHORT)
    with pytest.raises(KeyboardInterrupt):
        chat.send("the answers", on_text=interrupt)
    with pytest.raises(InputError, match="temperature"):
        chat.send("the answers", temperature=-1)
    first = chat.send("A small model")
    assert first["text"] == onnxq.generate(folder, "A small model", **SHORT)["text"]
    assert chat.send("more", max_new_tokens=np.int64(3))["new_tokens"] == 3
    chat.reset()
    assert chat.send("A small model")["text"] == first["text"]


def test_threads_that_share_a_chat_take_turns(folder):
    shared, alone = (onnxq.Chat(folder, **SHORT) for _ in range(2))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(shared.send, "abcd"))
    for turn in shared.messages[::2]:
        alone.send(turn["content"])
    assert shared.messages == alone.messages and len(alone.messages) == 8
    with pytest.raises(InputError, match="is replying"):
        shared.send("a", on_text=shared.send)


def test_tools_and_arguments_reach_the_template_from_everywhere(tmp_path, monkeypatch, capsys):
    folder = model_folder(tmp_path)
    (folder / "chat_template.jinja").write_text(
        "{{ tools[0].name }}{{ 'quiet' if think is false }}{{ mood }}"
        "{% for m in messages %}{{ m.role }}{{ m.content }}{{ m.tool_calls }}{% endfor %}"
    )
    tools, call = [{"name": "add"}], {"role": "assistant", "tool_calls": [7]}
    earlier, answer = [{"role": "user", "content": "a"}, call], {"role": "tool", "content": "2"}
    raw = onnxq.generate(folder, "addquietgladuseraassistant[7]tool2", chat=False, **SHORT)
    options = {"tools": tools, "template_args": {"think": False, "mood": "glad"}, **SHORT}
    results = [onnxq.generate(folder, [*earlier, answer], **options)]
    results.append(onnxq.Chat(folder, **options).send([*earlier, answer]))

    file = tmp_path / "request.json"
    flags = ["--tools", file, "--messages", file, "-n", 12, "--threads", 1, "--json"]
    flags += ["--template-arg", "think=False", "--template-arg", "mood=glad"]
    file.write_text(json.dumps({"tools": tools, "messages": [*earlier, answer]}))
    results.append(json.loads(run(["generate", folder, *flags], None, monkeypatch, capsys)[1].out))
    file.write_text(json.dumps({"tools": tools, "messages": earlier}))
    _, printed = run(["chat", folder, *flags], io.StringIO("/tool 2\n"), monkeypatch, capsys)
    for result in [*results, *json.loads(printed.out)["turns"]]:
        assert (result["prompt_tokens"], result["text"]) == (raw["prompt_tokens"], raw["text"])


def test_the_models_own_length_and_stop_strings_are_defaults(folder, tmp_path):
    whole = onnxq.generate(folder, "A text", max_new_tokens=20)
    copy = shutil.copytree(folder, tmp_path / "copy")

    def reply(settings, **options):
        (copy / "generation_config.json").write_text(json.dumps(settings))
        return onnxq.generate(copy, "A text", **options)

    assert reply({"max_new_tokens": 5, "max_length": 99})["token_ids"] == whole["token_ids"][:5]
    assert reply({"max_length": whole["prompt_tokens"] + 3})["new_tokens"] == 3
    assert reply({"max_new_tokens": 5}, max_new_tokens=7)["new_tokens"] == 7
    stop = whole["text"][9:13]
    assert reply({"stop_strings": stop})["text"] == whole["text"].partition(stop)[0]
    with pytest.raises(InputError, match="sets guidance_scale"):
        reply({"guidance_scale": 2.0})


def test_a_folder_with_a_model_and_its_rewrite_means_the_rewrite(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    (copy / "model.onnx").rename(copy / "model.int4.onnx")
    (copy / "model.onnx").write_text("the float model")
    expected = onnxq.generate(folder, "A text", **SHORT)["text"]
    assert onnxq.generate(copy, "A text", **SHORT)["text"] == expected
    assert onnxq.Chat(copy, **SHORT).send("A text")["text"] == expected


def test_without_a_template_turns_continue_one_text(folder):
    chat = onnxq.Chat(folder, chat=False, **SHORT)
    reply = chat.send("A small")["text"]
    whole = onnxq.generate(folder, f"A small{reply} model", chat=False, **SHORT)
    assert chat.send(" model")["token_ids"] == whole["token_ids"]


def test_generate_takes_a_session(folder):
    expected = onnxq.generate(folder, "A text", cache="model", **SHORT)["token_ids"]
    session = onnxq.session(folder, threads=1)
    assert onnxq.generate(session, "A text", max_new_tokens=12)["token_ids"] == expected
    with pytest.raises(InputError, match="threads"):
        onnxq.generate(session, "A text", threads=1)
    with pytest.raises(InputError, match="cache type is fixed"):
        onnxq.generate(session, "A text", cache="int8")


def test_a_stop_string_ends_the_text_before_it(folder):
    whole = onnxq.generate(folder, "A text", max_new_tokens=40)
    stop, pieces = whole["text"][9:13], []
    cut = onnxq.generate(folder, "A text", stop=["never said", stop], on_text=pieces.append)
    assert cut["text"] == "".join(pieces) == whole["text"].partition(stop)[0]
    assert cut["stop"] == "stop_string" and cut["new_tokens"] < 20


def test_values_beyond_float16_get_the_models_own_cache(tmp_path):
    folder = model_folder(tmp_path, loudness=1e6)
    expected = onnxq.generate(folder, "A text", cache="model", **SHORT)
    result = onnxq.generate(folder, "A text", **SHORT)
    assert (result["token_ids"], result["cache"]) == (expected["token_ids"], "float32")
    with pytest.raises(CheckFailed, match="NaN"):
        onnxq.generate(folder, "A text", cache="float16", **SHORT)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([], {}, "no messages"),
        ([{"role": "user"}], {}, "message 1 must"),
        (["text"], {}, "'prompt' must be"),
        ([{"role": "user", "content": "a"}], {"chat": False}, "needs a chat template"),
        ("a", {"stop": ""}, "stop string is empty"),
        ("a", {"stop": [1]}, "'stop' must be"),
        ("a", {"cache": "int4"}, "cache must be one of"),
        ("a", {"top_k": 2.5}, "'top_k' must be"),
    ],
)
def test_bad_arguments_are_named(folder, prompt, options, message):
    with pytest.raises(InputError, match=message):
        onnxq.generate(folder, prompt, **options)


def test_the_command_answers_each_line(folder, monkeypatch, capsys):
    lines = "\ufeffA small model\r\n\nreads\n/reset\nA small model\n/exit\nunread\n"
    command = ["chat", folder, "-n", 6, "--threads", 1]
    code, printed = run([*command, "--json"], io.StringIO(lines), monkeypatch, capsys)
    first, second, third = json.loads(printed.out)["turns"]
    assert code == 0 and first["token_ids"] == third["token_ids"]
    assert second["reused_tokens"] >= first["prompt_tokens"]
    code, printed = run(command, io.StringIO(lines), monkeypatch, capsys)
    assert code == 0 and printed.err.count("6 new") == 3 and "cached" in printed.err


def test_at_a_terminal_a_refused_turn_does_not_end_the_chat(tmp_path, monkeypatch, capsys):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    command = ["chat", model_folder(tmp_path, "tables"), "-n", 2]
    lines = "long " * 200 + "\nshort\n"
    code, printed = run(command, Terminal(lines), monkeypatch, capsys)
    assert code == 0 and "the turn is dropped" in printed.err and "2 new" in printed.err
    code, printed = run(command, io.StringIO(lines), monkeypatch, capsys)
    assert code == 2 and "the model takes 200" in printed.err

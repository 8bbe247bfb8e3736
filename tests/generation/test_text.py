"""Streamed text against decoding it whole, and what the files beside a model say."""

import json
import random

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import onnxq
from onnxq import InputError
from onnxq.generation.text import TextStream
from onnxq.model.generation_config import GenerationConfig
from tests.decoding.decoders import VOCABULARY, decoder, save
from tests.hub_models import tiny_tokenizer


def sentencepiece():
    """As Llama 2's: a mark for the space, which decoding strips at the start, and byte tokens."""
    words = [f"<0x{byte:02X}>" for byte in range(256)]
    words += [f"▁w{number}" for number in range(256, VOCABULARY)]
    tokenizer = Tokenizer(models.WordLevel({word: at for at, word in enumerate(words)}))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return tokenizer


def streamed(tokenizer, ids, before=(), stops=()):
    pieces = []
    stream = TextStream(tokenizer, before, stops, pieces.append)
    for token in ids:
        if not stream.stopped:
            stream.add(token)
    assert stream.finish() == "".join(pieces)
    return pieces


def test_only_whole_characters_are_streamed():
    tokenizer = tiny_tokenizer().backend_tokenizer
    ids = tokenizer.encode("né 你🙂").ids
    assert streamed(tokenizer, ids) == list("né 你🙂")
    assert streamed(tokenizer, ids[:-1]) == list("né 你\ufffd")


def test_any_tokens_and_stops_give_the_whole_text_cut_at_the_first_stop():
    tokenizer, chance = tiny_tokenizer().backend_tokenizer, random.Random(0)
    for _ in range(300):
        ids = chance.choices(range(VOCABULARY), k=chance.randrange(30))
        whole = tokenizer.decode(ids)
        assert "".join(streamed(tokenizer, ids)) == whole
        start = chance.randrange(len(whole) + 1)
        stop = whole[start : start + chance.randrange(1, 6)] + chance.choice(["", "§§"]) or "§§"
        assert "".join(streamed(tokenizer, ids, stops=[stop])) == whole.partition(stop)[0]


@pytest.mark.parametrize("before", ["a", "你🙂🙂🙂", "broken \ufffd", "<|end|>"])
def test_no_part_of_the_prompt_is_streamed(before):
    tokenizer = tiny_tokenizer().backend_tokenizer
    earlier, ids = (tokenizer.encode(text).ids for text in (before, "é x"))
    assert streamed(tokenizer, ids, earlier) == list("é x")


def test_a_stray_byte_loses_no_text():
    euro, stray = list("€".encode()), 0xFF
    assert (
        "".join(streamed(sentencepiece(), [256, *euro, stray, 257, 258])) == "w256€\ufffd w257 w258"
    )


def test_a_continuation_keeps_its_first_space(tmp_path):
    tokenizer = sentencepiece()
    assert streamed(tokenizer, [257, 258], before=[256]) == [" w257", " w258"]
    save(decoder("ours"), tmp_path)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    replies = [onnxq.generate(tmp_path, f"w{n}", max_new_tokens=1) for n in range(256, 276)]
    words = [reply for reply in replies if reply["token_ids"][0] >= 256]
    assert words and all(reply["text"] == f" w{reply['token_ids'][0]}" for reply in words)
    with pytest.raises(InputError, match="the tokenizer cannot encode"):
        onnxq.generate(tmp_path, "unknown")


@pytest.mark.parametrize(
    ("file", "content", "question", "answer"),
    [
        ("genai_config.json", {"search": {"repetition_penalty": 1.3}}, "repetition_penalty", 1.3),
        ("genai_config.json", {"model": {"context_length": 9}}, "context_length", 9),
        ("config.json", {"text_config": {"max_position_embeddings": 7}}, "context_length", 7),
        ("config.json", {"text_config": None}, "context_length", None),
        ("chat_template.json", {"chat_template": "{{ 1 }}"}, "chat_template", "{{ 1 }}"),
    ],
)
def test_settings_are_found_where_each_tool_keeps_them(file, content, question, answer, tmp_path):
    (tmp_path / file).write_text(json.dumps(content))
    assert getattr(GenerationConfig([tmp_path]), question)() == answer


def test_a_template_saved_on_windows_reads_the_same(tmp_path):
    (tmp_path / "chat_template.jinja").write_bytes("a\r\né".encode("utf-8-sig"))
    assert GenerationConfig([tmp_path]).chat_template() == "a\né"
    (tmp_path / "chat_template.jinja").write_bytes("é".encode("utf-16"))
    with pytest.raises(InputError, match="not UTF-8"):
        GenerationConfig([tmp_path]).chat_template()

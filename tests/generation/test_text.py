"""Streamed text against decoding it whole."""

import json
import random

import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import onnxq
from onnxq import InputError
from onnxq.generation.text import TextStream
from onnxq.model.tokenizer import load_tokenizer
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


@pytest.mark.parametrize("before", ["漢字語", "🙂🙂🙂", "é" * 9, "漢" + "<s>" * 9, "\ufffd"])
def test_the_prompt_and_the_stream_join_to_what_the_tokenizer_decodes(before):
    tokenizer = sentencepiece()
    tokenizer.add_special_tokens(["<s>"])
    text, special = before.replace("<s>", ""), [tokenizer.token_to_id("<s>")]
    earlier = [256, *text.encode(), *special * before.count("<s>")]
    for ids in ([257, 258], [*"語".encode(), 257], [*special, 257]):
        joined = tokenizer.decode(earlier) + "".join(streamed(tokenizer, ids, earlier))
        assert joined == tokenizer.decode(earlier + ids)


@pytest.mark.parametrize(
    ("written", "stops", "expected"),
    [
        ("one<|begin|>two", ["<|begin|>"], "one"),
        ("one\n<|begin|>user two", ["\n<|begin|>user"], "one"),
        ("one<|begin|>tool<|begin|>user", ["<|begin|>user"], "onetool"),
        ("one<|begin|>two", ["<|begin|>x", "g"], "onetwo"),  # the token's letters are no text
        ("one<|end|>two", ["et"], "on"),
        ("one<|beg|in|>two", ["<|begin|>"], "one"),  # spelled out in ordinary tokens
    ],
)
def test_a_stop_string_may_hold_special_tokens(written, stops, expected):
    tokenizer = tiny_tokenizer().backend_tokenizer
    parts = written.replace("beg|in", "beg\0in").split("\0")
    ids = [id for part in parts for id in tokenizer.encode(part).ids]
    assert "".join(streamed(tokenizer, ids, stops=stops)) == expected


def test_tokens_that_only_the_tokenizers_config_lists_are_added(tmp_path):
    tiny_tokenizer().save_pretrained(tmp_path)
    listed = {
        VOCABULARY + 1: {"content": "<plain>", "special": False},
        VOCABULARY: {"content": "<|image|>", "special": True},
        1: {"content": "<|end|>", "special": True, "rstrip": True, "normalized": False},
    }
    path = tmp_path / "tokenizer_config.json"
    config = json.loads(path.read_text()) | {"add_bos_token": True}
    path.write_text(json.dumps(config | {"added_tokens_decoder": listed}))
    ours, theirs = load_tokenizer(tmp_path), transformers.AutoTokenizer.from_pretrained(tmp_path)
    text = "a<|image|><plain><|end|>  b"
    ids = ours.encode(text).ids
    assert ids == theirs.encode(text) and ours.decode(ids) == "a<plain>b"
    path.write_text('{"added_tokens_decoder": {"1": "a"}}')
    with pytest.raises(InputError, match="added_tokens_decoder"):
        load_tokenizer(tmp_path)

"""The token loop: batches and lookup, against one text at a time and one token at a time."""

import numpy as np
import pytest

from onnxq import CheckFailed, InputError
from onnxq.decoding import Continuation, continuations, decode, decode_one, open_loop
from onnxq.decoding.kv_cache import as_cache_type
from onnxq.decoding.lookup import Lookup
from onnxq.model.bundle import open_bundle
from tests.decoding.decoders import (
    FORMS,
    VOCABULARY,
    assert_close,
    count_runs,
    decoder,
    text,
    whole_run,
)


def opened(model, cache="model"):
    return open_loop(open_bundle(model), threads=1, cache=cache)


@pytest.mark.parametrize("form", FORMS)
def test_a_batch_gives_what_whole_runs_do(form):
    model, random = decoder(form), np.random.default_rng(0)
    prompts = [text(12)[: random.integers(12)] + text(n, seed=n) for n in (1, 70, 5, 5, 30, 2)]
    prompts += prompts[-1:] * 2
    texts = [Continuation(ids, int(random.integers(1, 12)), logprobs=True) for ids in prompts]
    assert len(list(decode(opened(model), texts, rows=3))) == sum(each.limit for each in texts)
    for each in texts:
        logits = whole_run(model, each.text[:-1])[len(each.prompt) - 1 :]
        assert each.tokens == logits.argmax(axis=1).tolist()
        expected = logits.max(axis=1) - np.logaddexp.reduce(logits, axis=1)
        assert_close(each.log_probabilities, expected)


def test_rows_of_any_lengths_share_runs_and_their_prefix():
    loop = opened(decoder("ours"))
    shapes = count_runs(loop)
    texts = [
        Continuation(text(20) + text(n, seed=n), limit) for n, limit in ((2, 2), (10, 4), (5, 3))
    ]
    list(decode(loop, texts, rows=2, lookup=False))
    assert [each.reused for each in texts] == [0, 20, 16]  # a prompt's run has at least 9 tokens
    assert shapes == [(1, 22), (1, 10), (2, 1), (1, 9), (2, 1), (2, 1)]


def test_where_only_rows_of_one_length_share_a_run_the_short_ones_catch_up():
    loop = opened(decoder("peeking"))
    shapes = count_runs(loop)
    texts = [Continuation(text(n, seed=n), limit) for n, limit in ((5, 5), (3, 6), (4, 2))]
    list(decode(loop, texts, rows=2))
    prompts, catching_up, together = [(1, 5), (1, 3)], [(1, 1)] * 2, [(2, 1)] * 3
    assert shapes == [*prompts, *catching_up, *together, (1, 1), (1, 4), (1, 1)]


def test_a_batch_is_bounded_in_rows_and_bytes(monkeypatch):
    loop, pulled = opened(decoder("ours")), []
    monkeypatch.setattr(continuations, "_BATCH_BYTES", 200 * loop.steps.token_bytes)

    def endless():
        for number in range(1000):
            pulled.append(number)
            yield Continuation(text(150 if number % 7 == 3 else 10, seed=number), 3)

    done = 0
    for each in decode(loop, endless(), rows=4):
        done += each.finished
        assert len(pulled) <= done + 5
        assert loop.steps.cache.rows * loop.steps.cache.slots <= 2 * 200
        if done == 30:
            break


def test_a_bad_prompt_fails_alone():
    model = decoder("genai")  # it takes 200 tokens
    prompts = [text(5), [VOCABULARY + 5], text(198), text(300), text(7)]
    texts = [Continuation(ids, 6) for ids in prompts]
    list(decode(opened(model), texts))
    assert [len(each.tokens) for each in texts] == [6, 0, 3, 0, 6]
    assert [isinstance(each.error, InputError) for each in texts] == [
        False,
        True,
        True,
        True,
        False,
    ]
    assert texts[4].tokens == list(decode_one(opened(model), Continuation(text(7), 6)))


def test_logits_that_are_not_finite_fail_the_text():
    loop = opened(decoder("ours", ending="y = MatMul(normed, head) logits = Div(y, zero)"))
    with pytest.raises(CheckFailed, match="NaN or infinity"):
        list(decode_one(loop, Continuation([3], 4)))


def test_the_longest_match_is_followed_and_says_how_far():
    words = list(range(100, 140))
    assert Lookup([*words, 7, 102, 103, 9, *words[:4]]).guess(9) == words[4:7]
    assert Lookup([*words, *words[:3]]).guess(9) == words[3:4]
    assert Lookup([*words, *words[:2]]).guess(9) == []  # until guesses have paid
    assert [len(Lookup(words + words[:30]).guess(most)) for most in (9, 6, 2, 0)] == [7, 3, 1, 0]
    assert Lookup([1, 2] * 3).guess(9) == [1, 2, 1]


def test_guessing_backs_off_when_it_fails():
    words = [1, 2, 3]
    lookup, guesses = Lookup(words), 0
    for number in range(200):
        words += [100 + number, 1, 2, 3]
        if guessed := lookup.guess(3):
            guesses += len(guessed)
            lookup.learn(len(guessed), 0)
    assert 0 < guesses < 15


def test_an_opening_graphs_keys_are_stored_as_attention_would_store_them():
    wide, narrow = (opened(decoder("ours"), cache) for cache in ("model", "int8"))
    for loop in (wide, narrow):
        loop.begin(text(30))
    keys, stored = (x.steps.cache.block.arrays["past_0_key"][:, :, :30] for x in (wide, narrow))
    np.testing.assert_array_equal(as_cache_type(keys, stored.dtype), stored)

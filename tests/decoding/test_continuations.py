"""The token loop: batches and lookup, against one text at a time and one token at a time."""

import numpy as np
import pytest
from onnx import helper, numpy_helper

import onnxq
from onnxq import CheckFailed, InputError
from onnxq.decoding import Continuation, continuations, decode, decode_one, open_loop
from onnxq.decoding.kv_cache import as_cache_type
from onnxq.decoding.lookup import Lookup
from onnxq.decoding.sampler import Sampler, Sampling
from onnxq.model.bundle import open_bundle
from tests.decoding.decoders import FORMS, VOCABULARY, assert_close, decoder, text, whole_run


def opened(model, cache="model"):
    return open_loop(open_bundle(model), threads=1, cache=cache)


def count_runs(loop):
    """The shape of the ids of each run from now on."""
    shapes, run = [], loop.steps.run

    def counted(first, rows, ids, scored):
        shapes.append(np.shape(ids))
        return run(first, rows, ids, scored)

    loop.steps.run = counted
    return shapes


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
        Continuation(text(20) + text(n, seed=n), limit) for n, limit in ((2, 2), (9, 4), (5, 3))
    ]
    list(decode(loop, texts, rows=2, lookup=False))
    assert [each.reused for each in texts] == [0, 20, 20]
    assert shapes == [(1, 22), (1, 9), (2, 1), (1, 5), (2, 1), (2, 1)]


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


@pytest.fixture(scope="module")
def quantized(tmp_path_factory):
    """Its MatMuls compute in int8, which makes much of any difference in the last bit."""
    path = tmp_path_factory.mktemp("quantized") / "model.onnx"
    onnxq.rewrite(decoder("ours"), path, bits=4)
    return path


@pytest.mark.parametrize("cache", ["model", "float16", "int8"])
def test_a_pass_of_guesses_gives_the_bits_of_steps(quantized, cache):
    loop, ids = opened(quantized, cache), text(800)
    for held in (1, 46, 382, 766):  # where attention divides the slots in another way
        loop.begin(ids[:held])
        steps = [loop.append([token]) or loop.logits().copy() for token in ids[held : held + 4]]
        for count in (2, 3, 4):
            loop.rewind(held)
            assert loop.append_guesses(ids[held : held + count])
            np.testing.assert_array_equal(loop.scored_logits(), steps[:count])


@pytest.mark.parametrize("temperature", [0, 0.02])
def test_lookup_saves_runs_and_changes_no_token(quantized, temperature):
    results = []
    for lookup in (False, True):
        loop, sampler = opened(quantized), Sampler(Sampling(temperature), seed=1)
        shapes = count_runs(loop)
        written = Continuation(text(9), 150, choose=sampler.choose, logprobs=True)
        list(decode_one(loop, written, lookup))
        assert loop.tokens == written.text[:-1]
        results.append((written.tokens, written.log_probabilities, len(shapes)))
    (*plain, steps), (*guessed, passes) = results
    assert guessed == plain and passes < steps == 150


def test_a_model_whose_passes_differ_from_its_steps_goes_without():
    """This one adds a trace of the count of tokens in the run."""
    model = decoder("ours", ending="y = MatMul(normed, head) logits = Add(y, trace)")
    model.graph.initializer.append(numpy_helper.from_array(np.float32(1e-3), "little"))
    model.graph.node.extend(
        [
            helper.make_node("ReduceSum", ["normed"], ["all"], keepdims=0),
            helper.make_node("Mul", ["all", "little"], ["trace"]),
        ]
    )
    loop = opened(model)
    loop.begin(text(9))
    assert not loop.append_guesses(text(3)) and not loop.checks_guesses
    assert loop.tokens == text(9)


def test_short_rows_of_5_bits_go_without(quantized, tmp_path):
    onnxq.rewrite(decoder("ours"), tmp_path / "five.onnx", bits=5)
    assert opened(quantized).checks_guesses and not opened(tmp_path / "five.onnx").checks_guesses


def test_guessing_backs_off_when_it_fails():
    words = [1, 2, 3]
    lookup, guesses = Lookup(words), 0
    for number in range(200):
        words += [100 + number, 1, 2, 3]
        if guessed := lookup.guess(3):
            guesses += len(guessed)
            lookup.learn(len(guessed), 0)
    assert 0 < guesses < 20


def test_an_opening_graphs_keys_are_stored_as_attention_would_store_them():
    wide, narrow = (opened(decoder("ours"), cache) for cache in ("model", "int8"))
    for loop in (wide, narrow):
        loop.begin(text(30))
    keys, stored = (x.steps.cache.block.arrays["past_0_key"][:, :, :30] for x in (wide, narrow))
    np.testing.assert_array_equal(as_cache_type(keys, stored.dtype), stored)

"""Batches, shared prefixes and lookup give each token the very logits that a lone text gets."""

from functools import cache

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import onnxq
from onnxq.decoding import Continuation, decode, decode_one, open_loop, steps
from onnxq.decoding.sampler import Sampler, Sampling
from onnxq.model.bundle import open_bundle
from tests.decoding.decoders import count_runs, decoder, text
from tests.decoding.pretend_cuda import Card

# Each is a form of decoder and how it is rewritten. All but the first round activations to int8,
# which makes much of any difference in the last bit.
KINDS = {
    "float": ("ours", None),
    "4 bits": ("ours", {"bits": 4}),
    "5 bits": ("ours", {"bits": 5}),
    "a bias": ("bias", {"bits": 4}),
    "a carried cache": ("peeking", {"bits": 4}),
    "GroupQueryAttention": ("genai", {"bits": 4}),
    "MatMulNBits": ("genai", {"bits": 4, "target": "ort"}),
}


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    @cache
    def made(kind):
        form, options = KINDS[kind]
        if options is None:
            return decoder(form)
        path = tmp_path_factory.mktemp("quantized") / "model.onnx"
        onnxq.rewrite(decoder(form), path, **options)
        return path

    return made


def opened(model, cache="model", provider="cpu"):
    return open_loop(open_bundle(model), provider, threads=1, cache=cache)


class Recorded(Continuation):
    """Keeps the logits of each of its tokens."""

    def __init__(self, prompt, limit):
        super().__init__(prompt, limit, choose=self._choose)
        self.logits = []

    def _choose(self, scores, text):
        self.logits.append(scores)
        return int(scores.argmax())


def assert_as_if_alone(loop, prompts, limits, rows):
    """Returns the texts of the batch, and the shapes of its runs."""
    expected = [Recorded(*each) for each in zip(prompts, limits, strict=True)]
    for each in expected:
        loop.rewind()
        list(decode_one(loop, each, lookup=False))
    loop.rewind()
    shapes, texts = count_runs(loop), [Recorded(each.prompt, each.limit) for each in expected]
    list(decode(loop, texts, rows=rows))
    for got, wanted in zip(texts, expected, strict=True):
        np.testing.assert_array_equal(got.logits, wanted.logits, strict=True)
        assert np.isfinite(got.logits).all()
    return texts, shapes


@pytest.mark.parametrize(
    ("kind", "cache"),
    [*((kind, "model") for kind in KINDS), ("4 bits", "float16"), ("5 bits", "int8")],
)
def test_a_batch_gives_each_text_the_bits_that_it_gets_alone(model_of, kind, cache, monkeypatch):
    monkeypatch.setitem(steps.CHUNK, "cpu", 40)
    loop, random, stem = opened(model_of(kind), cache), np.random.default_rng(0), text(150)
    # Prompts that end just past a chunk, that are a step or two long, and that are repeated.
    prompts = [stem[:n] for n in (130, 41, 83, 1, 8, 9, 5, 130, 12)]
    for seed in range(1, 20):
        prompts.append(stem[: random.integers(150)] + text(random.integers(1, 14), seed))
    limits = random.integers(1, 25, len(prompts)).tolist()
    texts, shapes = assert_as_if_alone(loop, prompts, limits, rows=19)
    widest = max(rows for rows, _ in shapes)
    assert widest == 1 if kind == "MatMulNBits" else widest > (4 if loop.steps.mixes_lengths else 1)
    assert (sum(each.reused for each in texts) > 300) == loop.steps.can_rewind


def test_a_prompt_that_quotes_a_reply_reads_it_as_a_prompt(model_of):
    loop, first = opened(model_of("4 bits"), "float16"), Continuation(text(20), 30)
    list(decode_one(loop, first))
    texts, _ = assert_as_if_alone(loop, [text(20), first.text + text(12)], [30, 5], rows=1)
    assert texts[1].reused == 20


def with_ending(path, nodes):
    """The rewritten model, with these nodes between its `scores` and its logits."""
    model = onnx.load(path)
    (head,) = (node for node in model.graph.node if "logits" in node.output)
    head.output[0] = "scores"
    model.graph.initializer.append(numpy_helper.from_array(np.float32(1e-3), "little"))
    model.graph.node.extend(nodes)
    return model


# It adds a trace of all the tokens in the run.
TRACE = (
    helper.make_node("ReduceSum", ["x0"], ["all"], keepdims=0),
    helper.make_node("Mul", ["all", "little"], ["trace"]),
    helper.make_node("Add", ["scores", "trace"], ["logits"]),
)
ONE_SCALE = (
    helper.make_node("DynamicQuantizeLinear", ["scores"], ["codes", "scale", "zero_point"]),
    helper.make_node("DequantizeLinear", ["codes", "scale", "zero_point"], ["logits"]),
)


@pytest.mark.parametrize("nodes", [TRACE, ONE_SCALE], ids=["trace", "one scale"])
def test_rows_that_would_change_each_other_run_apart(model_of, nodes):
    loop = opened(with_ending(model_of("4 bits"), nodes))
    prompts = [text(length, seed=length) for length in (12, 3, 20, 7, 5)]
    _, shapes = assert_as_if_alone(loop, prompts, [6] * 5, rows=3)
    assert sum(rows > 1 for rows, _ in shapes) <= 1


@pytest.mark.parametrize("cache", ["model", "float16", "int8"])
def test_a_pass_of_guesses_gives_the_bits_of_steps(model_of, cache):
    loop, ids = opened(model_of("4 bits"), cache), text(800)
    for held in (1, 44, 380, 764):  # where attention divides the slots in another way
        loop.begin(ids[:held], room=8)
        steps = [loop.append([token]) or loop.logits().copy() for token in ids[held : held + 8]]
        for count in range(2, 9):
            loop.rewind(held)
            assert loop.append_guesses(ids[held : held + count])
            np.testing.assert_array_equal(loop.scored_logits(), steps[:count])


@pytest.mark.parametrize("provider", ["cpu", "cuda"])
@pytest.mark.parametrize("temperature", [0, 0.02])
def test_lookup_saves_runs_and_changes_no_token(model_of, temperature, provider, monkeypatch):
    model, results = model_of("4 bits"), []
    card = Card(monkeypatch) if provider == "cuda" else None
    for lookup in (False, True):
        loop, sampler = opened(model, provider=provider), Sampler(Sampling(temperature), seed=1)
        shapes = count_runs(loop)
        choose = sampler.choose if temperature else None
        written = Continuation(text(9), 150, choose=choose, logprobs=True)
        list(decode_one(loop, written, lookup))
        assert loop.tokens == written.text[:-1]
        results.append((written.tokens, written.log_probabilities, len(shapes)))
    (*plain, steps), (*guessed, passes) = results
    assert guessed == plain and passes < steps == 150
    if card:  # each size of pass is captured once, and the prompt is all that runs node by node
        session = card.sessions[-1]
        assert len(session.captures) == len(set(shapes[1:])) > 1
        assert session.replays == passes - 1 - len(session.captures)


def test_guesses_never_make_the_cache_grow(model_of):
    loop = opened(model_of("4 bits"))
    loop.begin(text(62))
    assert not loop.append_guesses(text(4)) and loop.checks_guesses
    assert loop.append_guesses(text(2)) and loop.steps.cache.slots == 64


def test_a_model_whose_passes_differ_from_its_steps_goes_without(model_of):
    loop = opened(with_ending(model_of("4 bits"), TRACE))
    loop.begin(text(9))
    assert not loop.append_guesses(text(3)) and not loop.checks_guesses
    assert loop.tokens == text(9)

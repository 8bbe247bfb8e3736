"""Graphs whose behaviour depends on the length, against whole runs of them."""

import json

import numpy as np
import pytest

import onnxq
from onnxq.decoding import Continuation, decode, decode_one, loop_on, open_loop, steps
from onnxq.model.bundle import open_bundle
from onnxq.model.interface import Interface
from tests.decoding.decoders import FORMS, assert_close, decoder, save, text, whole_run

SWITCH = 70  # past the first stride of lengths that the loop takes together
_ANGLES = """
    column = Unsqueeze(position_ids, two) places = Cast<to = 1>(column)
    angles = Mul(places, chosen) cosines = Cos(angles) sines = Sin(angles)"""
_LIMIT = f"limit = Constant<value_int = {SWITCH}>() slow = Mul(frequencies, frequencies)"
_WHERE = "long = Greater(total, limit) chosen = Where(long, slow, frequencies)"
_IF = """long = Greater(total, limit) chosen = If(long)<
    then_branch = yes () => (float[8] a) { a = Identity(slow) },
    else_branch = no () => (float[8] b) { b = Identity(frequencies) }>"""
_BLEND = """short = LessOrEqual(total, limit) weight = Cast<to = 1>(short)
    part = Mul(frequencies, weight) chosen = Add(slow, part)"""
_GROWING = """most = Max(total, limit) size = Cast<to = 1>(most) base = Cast<to = 1>(limit)
    ratio = Div(base, size) chosen = Mul(frequencies, ratio)"""
TOTALS = {
    "largest position": "top = ReduceMax<keepdims = 0>(position_ids) total = Add(top, one)",
    "last position": """back = Neg(one) top = Gather<axis = 1>(position_ids, back)
        first = Sub(one, one) row = Gather(top, first) total = Add(row, one)""",
    "mask's width": "shape = Shape(attention_mask) total = Gather(shape, one)",
    "mask's sum": "total = ReduceSum<keepdims = 0>(attention_mask)",
    "past and hidden": """rows = Gather(table, input_ids) shape = Shape(rows)
        new = Gather(shape, one) old = Shape<start = 2, end = 3>(past_0_key)
        both = Add(new, old) total = Squeeze(both)""",
}
CASES = [(total, _WHERE) for total in TOTALS] + [("mask's width", _IF), ("mask's sum", _BLEND)]


@pytest.fixture(autouse=True)
def short_chunks(monkeypatch):
    monkeypatch.setitem(steps.CHUNK, "cpu", 16)


def switching(total="largest position", choice=_WHERE):
    return decoder("ours", shared=f"{_LIMIT} {TOTALS[total]} {choice} {_ANGLES}")


def opened(model, **options):
    return open_loop(open_bundle(model), threads=1, cache="model", **options)


def assert_crosses_like_whole_runs(loop, model):
    ids = text(SWITCH + 40)
    for length in (40, SWITCH, SWITCH + 1, SWITCH + 40, 30):  # turns, and then a shorter text
        loop.begin(ids[:length])
        assert_close(loop.logits(), whole_run(model, ids[:length])[-1])
    loop.begin(ids[: SWITCH - 2])
    for length in range(SWITCH - 1, SWITCH + 4):
        loop.append([ids[length - 1]])
        assert_close(loop.logits(), whole_run(model, ids[:length])[-1])
    assert_close(loop.score(ids, step=8), whole_run(model, ids))


@pytest.mark.parametrize(("total", "choice"), CASES, ids=range(len(CASES)))
def test_a_switch_applies_to_the_whole_text(total, choice):
    model = switching(total, choice)
    assert_crosses_like_whole_runs(opened(model), model)


def test_sessions_and_carried_caches_switch_too(tmp_path):
    model = switching()
    assert_crosses_like_whole_runs(opened(model, in_place=False), model)
    for source in (model, save(model, tmp_path)):
        assert_crosses_like_whole_runs(loop_on(onnxq.session(source, threads=1)), model)


def test_group_query_attention_takes_its_tables_from_an_if():
    tables = f"""{FORMS["genai"][0]} limit = Constant<value_int = {SWITCH}>()
        long = Greater(width, limit) turned = If(long)<
            then_branch = yes () => (float[200, 8] a) {{ a = Neg(sin) }},
            else_branch = no () => (float[200, 8] b) {{ b = Identity(sin) }}>"""
    model = decoder("genai", shared=tables)
    for node in model.graph.node:
        if node.op_type == "GroupQueryAttention":
            node.input[8] = "turned"
    assert_crosses_like_whole_runs(opened(model), model)


def test_each_side_of_a_switch_is_still_chunked_and_reused():
    loop, ids = opened(switching()), text(SWITCH + 60)
    assert loop.steps.lengths.cuts(0, 40, [16, 32]) == [16, 32]
    assert loop.steps.lengths.cuts(0, 120, range(16, 120, 16)) == [80, 96, 112]
    assert [loop.begin(ids[:n]) for n in (30, 50, 100, 120)] == [0, 30, 0, 100]


def cached_run(model, ids, prompt):
    """As transformers generates: the prompt in one run, and then a token at a time."""
    inputs, session = Interface(model.graph).tokens, onnxq.session(model, threads=1)
    state = inputs.initial_state(1)
    for start, end in [(0, prompt), *((at, at + 1) for at in range(prompt, len(ids)))]:
        feeds = inputs.step_feeds(np.array([ids[start:end]]), np.ones((1, end), np.int64))
        logits, *presents = session.run(None, feeds | state)
        state = dict(zip(state, presents, strict=True))
    return logits[0, -1]


@pytest.mark.parametrize(
    ("choice", "model_type"), [(_GROWING, "phi3"), (_GROWING, "llama"), (_WHERE, "llama")]
)
def test_cached_keys_are_kept_where_transformers_keeps_them(choice, model_type, tmp_path):
    model, ids = switching(choice=choice), text(SWITCH + 30)
    config = {"model_type": model_type, "transformers_version": "5"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    loop = opened(save(model, tmp_path))
    for prompt in (SWITCH - 3, SWITCH + 20):
        loop.begin(ids[:prompt])
        for token in ids[prompt : prompt + 6]:
            loop.append([token])
        assert_close(loop.logits(), cached_run(model, ids[: prompt + 6], prompt))


def test_rows_on_both_sides_of_a_switch_share_a_batch():
    model = switching()
    prompts = [text(length, seed=length) for length in (10, 12, SWITCH - 3, SWITCH + 9, SWITCH + 5)]
    alone = [list(decode_one(opened(model), Continuation(ids, 8), lookup=False)) for ids in prompts]
    together = [Continuation(ids, 8) for ids in prompts]
    list(decode(opened(model), together))
    assert [each.tokens for each in together] == alone


def test_ordinary_uses_of_a_length_are_no_switch():
    scaled = """shape = Shape(normed) back = Neg(one) width = Gather(shape, back)
        size = Cast<to = 1>(width) root = Sqrt(size) y = Div(normed, root)
        logits = MatMul(y, head)"""
    for model in (*map(decoder, FORMS), decoder("ours", ending=scaled)):
        for in_place in (True, False):
            assert opened(model, in_place=in_place).steps.lengths is None

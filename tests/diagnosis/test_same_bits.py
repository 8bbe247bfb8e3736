"""On the CPU, Attention gives a token the same bits whatever else is in its pass.

Batches, shared prefixes and lookup rely on this to leave a reply as it would be alone.
"""

import itertools

import numpy as np
import pytest

import onnxq
from onnxq.diagnosis.attention.rows import SCALE_BYTES, write_rows
from onnxq.diagnosis.nodes import node_model

SIZE, LENGTH = 32, 900
FORMS = {
    "float32": {"heads": 9, "kv_heads": 3},
    "float16": {"heads": 9, "kv_heads": 3, "cache": "float16"},
    "int8, window": {"heads": 2, "kv_heads": 2, "cache": "int8", "window": 151},
    "float32, window": {"heads": 5, "kv_heads": 1, "window": 100},
    "a group too wide to stream": {"heads": 10, "kv_heads": 1, "cache": "float16"},
}
each_form = pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)


def text(form, seed):
    """Each token's query, key and value. Their sizes differ, so that a shared step would show."""
    random = np.random.default_rng(seed)
    values = random.normal(size=(LENGTH, (form["heads"] + 2 * form["kv_heads"]) * SIZE))
    return (values * random.uniform(0.2, 2, (LENGTH, 1))).astype(np.float32)


def empty_cache(form, slots=LENGTH):
    kind = form.get("cache", "float32")
    width = SIZE + SCALE_BYTES * (kind == "int8")
    return [np.zeros((1, form["kv_heads"], slots, width), kind)] * 2


def attend(form, tokens, cache, starts, threads=1):
    """The output and the new cache, for tokens that follow `starts` slots in each row."""
    last = np.array(starts, np.int32) + tokens.shape[1] - 1
    inputs = {"query": tokens, "key": None, "value": None, "past_key": cache[0]}
    inputs |= {"past_value": cache[1], **dict.fromkeys(map(str, range(7))), "last": last}
    attributes = form | {"head_size": SIZE, "causal": 1}
    model, feeds = node_model("Attention", "float32", inputs, attributes, ["y", "keys", "values"])
    output, *presents = onnxq.session(model, threads=threads).run(None, feeds)
    return output, [present.astype(cache[0].dtype) for present in presents]


@each_form
def test_a_row_of_a_batch_gets_the_bits_of_a_lone_step(form):
    lengths = [3, 47, 48, 130, 385, 770, 899] * 2
    tokens = text(form, 0)
    _, cache = attend(form, tokens[None], empty_cache(form), [0])
    batch = [half.repeat(len(lengths), axis=0) for half in cache]
    together, _ = attend(form, tokens[lengths, None], batch, lengths, threads=3)
    for row, length in enumerate(lengths[:7]):
        snug = [np.ascontiguousarray(half[:, :, : length + 1]) for half in cache]
        alone, _ = attend(form, tokens[None, [length]], snug, [length])
        np.testing.assert_array_equal(together[row], alone[0])


def assert_tokens_get_the_bits_of_steps(form, start, count):
    tokens, draw = text(form, 1), np.random.default_rng(1)
    cache = [
        write_rows(draw.normal(size=(*half.shape[:3], SIZE)), half.dtype.name).astype(half.dtype)
        for half in empty_cache(form)
    ]
    together, _ = attend(form, tokens[None, :count], cache, [start], threads=2)
    for at in range(count):
        alone, cache = attend(form, tokens[None, [at]], cache, [start + at])
        np.testing.assert_array_equal(together[0, at], alone[0, 0])


@each_form
@pytest.mark.parametrize("start", [44, 765])  # the count of parts changes within these passes
def test_eight_tokens_get_the_bits_of_a_step_for_each(form, start):
    assert_tokens_get_the_bits_of_steps(form, start, 8)


@each_form
def test_a_prompt_gets_the_same_bits_wherever_it_is_cut(form):
    tokens = text(form, 2)[None, :500]
    whole, _ = attend(form, tokens, empty_cache(form, 500), [0])
    cache = empty_cache(form)
    for start, end in itertools.pairwise([0, 9, 42, 235, 245, 491, 500]):
        chunk, cache = attend(form, tokens[:, start:end], cache, [start], threads=2)
        np.testing.assert_array_equal(chunk, whole[:, start:end])

"""Cross-attention is fused in each spelling, and whatever the op cannot do stays in the graph.

For a long run of mutants: python -m tests.rewriter.attention.test_cross FIRST_SEED COUNT
"""

import itertools
import sys
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from onnx import TensorProto, helper

from tests import graphs
from tests.rewriter.attention import planted
from tests.rewriter.attention.forms import MICROSOFT, WIDTH, Block, Form
from tests.rewriter.planted.mutations import mutate

SOURCE, MASK = "encoder_hidden_states", "encoder_attention_mask"
PASTS = ("past_key_values.0.encoder.key", "past_key_values.0.encoder.value")
PRESENTS = ("present.0.encoder.key", "present.0.encoder.value")
# With `cache` the keys and values are inputs, as in a decoder with a past.
FIRST = Form(cache=False, causal=False, kv_heads=4, low=planted.LOWEST)
LATER = replace(FIRST, cache=True)
# The batch, the tokens and the source's length.
SIZES = ((1, 1, 40), (3, 1, 7), (2, 5, 5), (3, 40, 3), (2, 12, 90), (0, 3, 4), (2, 0, 4))


class CrossBlock(Block):
    def model(self):
        form = self.form
        self.tokens, self.past = self.size("x", 1), self.constant(0)
        self.total, self.pasts = self.size(MASK, 1), PASTS
        width = form.heads * form.size
        query = self.by_head(self.product(self.rms_norm("x", WIDTH), WIDTH, width), form.heads)
        key, value = PASTS if form.cache else map(self.projected, PRESENTS)
        if form.quirk == "clip":
            key = self.op("Clip", key, -1.0, 1.0)
        if form.quirk == "reversed_keys":
            key = self.cut(key, -1, -(2**62), -1, axis=2)
        if form.quirk == "one_source":  # the first row's, for the whole batch
            key, value = (self.cut(x, 0, 1, axis=0) for x in (key, value))
        if form.quirk == "wide_values":
            value, width = self.op("Concat", value, self.op("Neg", value), axis=3), 2 * width
        context = self.op("Transpose", self.attend(query, key, value), perm=[0, 2, 1, 3])
        merged = self.op("Reshape", context, [0, 0, width])
        self.op("Add", "x", self.product(merged, width, WIDTH), outputs=["y"])
        return self.finish()

    def by_head(self, x, count, name=None):
        split = self.op("Reshape", x, [0, 0, count, self.form.size])
        return self.op("Transpose", split, perm=[0, 2, 1, 3], outputs=name and [name])

    def projected(self, name):
        count = self.form.kv_heads
        return self.by_head(self.product(SOURCE, WIDTH, count * self.form.size), count, name)

    def attend(self, query, key, value):
        form = self.form
        if form.core == "matmul":
            return self.spelled_out(query, key, value)
        seen = self.seen(form.causal)
        mask = seen if form.hiding == "where" else self.offsets(seen)
        if form.core == "standard":
            is_causal = int(form.hiding == "attribute")
            return self.op("Attention", query, key, value, mask, scale=0.3, is_causal=is_causal)
        if not form.cache:
            key, value = self.merged(key), self.merged(value)
        inputs = (self.merged(query), key, value, "", "", mask)
        context = self.op("MultiHeadAttention", *inputs, domain=MICROSOFT, num_heads=form.heads)
        return self.by_head(context, form.heads)

    def for_each_head(self, x, past, present):
        form = self.form
        if form.heads == form.kv_heads:
            return x
        spread = self.op(
            "Expand", self.along("Unsqueeze", x, 2), [form.heads // form.kv_heads, 1, 1]
        )
        return self.op("Reshape", spread, self.shape(0, form.heads, self.size(x, 2), form.size))

    def seen(self, causal):
        """[batch or 1, 1, tokens, slots]"""
        own = self.op("Reshape", self.op("Range", 0, self.tokens, 1), [1, 1, -1, 1])
        age = self.op("Sub", own, self.op("Range", 0, self.total, 1))
        seen = self.op("Greater", age, -1) if causal else self.op("Equal", age, age)
        if self.form.quirk == "band":
            seen = self.op("Greater", age, -30)
        if not self.form.padding:
            return seen
        flags = self.along("Unsqueeze", self.along("Unsqueeze", MASK, 1), 1)
        return self.op("And", seen, self.op("Cast", flags, to=TensorProto.BOOL))

    def finish(self):
        form, declare = self.form, helper.make_tensor_value_info
        stream = ["batch", "tokens", WIDTH]
        cached = ["batch", form.kv_heads, "source_out", form.size]  # optimum's other name for it
        inputs = [
            declare("x", self.element, stream),
            declare(MASK, TensorProto.INT64, ["batch", "source"]),
        ]
        outputs = [declare("y", self.element, stream)]
        if form.cache:
            inputs += [declare(name, self.element, cached) for name in PASTS]
        else:
            inputs.append(declare(SOURCE, self.element, ["batch", "source", WIDTH]))
            is_returned = form.quirk != "no_presents"
            outputs += [declare(name, self.element, cached) for name in PRESENTS if is_returned]
        if form.quirk == "weights_output":
            outputs.append(declare("weights", self.element, [None] * 4))
        graph = helper.make_graph(self.nodes, "block", inputs, outputs, self.constants)
        opsets = [helper.make_opsetid("", form.opset), helper.make_opsetid(MICROSOFT, 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def feeds(form, batch, tokens, slots):
    """The first row's source is whole, and the others are padded anywhere but at one slot."""
    mask = np.random.default_rng(slots).integers(0, 3, (batch, slots))
    mask[:1] = mask[:, slots // 2] = 1
    shapes = dict.fromkeys(PASTS, (batch, form.kv_heads, slots, form.size))
    shapes = shapes if form.cache else {SOURCE: (batch, slots, WIDTH)}
    shapes["x"] = (batch, tokens, WIDTH)
    return {MASK: mask} | {
        name: graphs.normal(*shape, seed=seed, dtype=form.dtype)
        for seed, (name, shape) in enumerate(shapes.items())
    }


def compare(form, model, tolerance=2e-3):
    """The rewrite's summary, or None if the float graph never runs. Fails if a result differs."""
    answers = []
    for size in SIZES if form.core == "matmul" else SIZES[:-2]:  # the nodes take no empty input
        given = feeds(form, *size)
        try:
            session = graphs.session(model, level=graphs.LEVELS[0], quiet=True)
            answers.append((size, given, session.run(None, given, planted.QUIET)))
        except Exception:  # a mutant that does not load, or does not run at this size
            continue
    if not any(given["x"].size for _, given, _ in answers):
        return None
    summary = graphs.rewrite(model, bits=4, check=False, **graphs.LOSSLESS)
    sessions = [
        graphs.session(summary.model, library=ours, level=graphs.LEVELS[0])
        for ours in (True, False)
    ]
    for session, (size, given, expected) in itertools.product(sessions, answers):
        for got, wanted in zip(session.run(None, given), expected, strict=True):
            assert got.shape == wanted.shape
            planted.assert_alike(got, wanted, tolerance, f"sizes {size}")
    return summary


FUSED = [
    (FIRST, "padding"),
    (LATER, "padding"),
    (replace(FIRST, quirk="no_presents", padding=False, opset=11), ""),
    (replace(FIRST, kv_heads=2, softcap=2.0, hiding="where"), "padding, soft cap"),
    (replace(LATER, kv_heads=1, hiding="fill", opset=13), "padding"),
    (replace(LATER, core="standard", kv_heads=2, hiding="where"), "padding"),
    (replace(FIRST, core="mha"), "padding"),
    (replace(LATER, core="mha"), "padding"),
    (replace(LATER, alibi=True), "bias"),
    # These masks tie a key to its query's place, which the op's own mask cannot.
    (replace(FIRST, causal=True), "bias"),
    (replace(LATER, quirk="band", padding=False), "bias"),
    # These stay in front of the op.
    (replace(LATER, quirk="clip"), "padding"),
    (replace(FIRST, quirk="reversed_keys"), "padding"),
]


@pytest.mark.parametrize(("form", "features"), FUSED)
def test_cross_attention_is_fused(form, features):
    summary = compare(form, CrossBlock(form).model())
    (entry,) = summary["attention"]
    assert (entry["op"], ", ".join(entry["features"])) == ("ai.onnxq CrossAttention", features)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_later_step_is_three_nodes_that_read_the_cache_where_it_is(dtype):
    form = replace(LATER, kv_heads=2, dtype=dtype, low=-3e4)
    fused = compare(form, CrossBlock(form).model(), 1e-2).model
    assert graphs.ops(fused) == ["QuantMatMul", "CrossAttention", "Int4MatMul"]
    assert fused.graph.node[1].input[1:] == [*PASTS, MASK]


@pytest.mark.parametrize(
    ("form", "reason"),
    [
        (replace(LATER, quirk="one_source"), "for each row of the batch"),
        (replace(LATER, quirk="wide_values"), "not heads like its queries'"),
        (replace(FIRST, quirk="weights_output"), "is an output"),
        (replace(FIRST, quirk="squared_weights"), "nothing like its Mul node"),
        (replace(FIRST, sinks="last"), "other tokens than its queries"),
        (replace(FIRST, core="standard", hiding="attribute"), "other tokens than its queries"),
    ],
)
def test_a_near_miss_is_left(form, reason):
    (entry,) = compare(form, CrossBlock(form).model())["attention"]
    assert entry["op"] is None and reason in entry["reason"]


def mutant(seed):
    """What became of a fused form after one change to it."""
    form = FUSED[seed % len(FUSED)][0]
    form = replace(form, opset=max(form.opset, 14))
    model, change = mutate(CrossBlock(form).model(), np.random.default_rng(seed))
    try:
        summary = compare(form, model, 2e-2 if "Cast through" in change else 2e-3)
    except Exception as error:
        raise AssertionError(f"seed {seed}: {change}: {str(error)[:300]}\n{form}") from error
    if summary is None:
        return "invalid"
    return "fused" if any(entry["op"] for entry in summary["attention"]) else "left"


def test_mutants():
    assert {"fused", "left"} <= set(map(mutant, range(len(FUSED))))


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    print(Counter(map(mutant, range(first, first + count))))

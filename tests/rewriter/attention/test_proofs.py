"""What is taken into the op is right at every length and value, and the rest stays in the graph."""

from dataclasses import replace

import numpy as np
import pytest

from tests import graphs
from tests.rewriter.attention import forms, planted
from tests.rewriter.attention.forms import Form
from tests.rewriter.attention.talk import rewrite

ENCODER = Form(cache=False, causal=False, kv_heads=4)


def outcome(form, lengths=(1, 6, 40)):
    """The features or the reason, once the results have been compared."""
    model = forms.build(form)
    answers = list(planted.answers(form, model, lengths, np.random.default_rng(0)))
    assert any(feeds["attention_mask"].shape[1] == max(lengths) for feeds, _ in answers)
    (entry,) = planted.compare(form, model, answers)
    features = [name for name in entry["features"] if "cache" not in name]
    return ", ".join(features) if entry["op"] else entry["reason"]


@pytest.mark.parametrize(
    ("triangle", "real"),
    [("trilu", "one"), ("joined", "positive"), ("table", "gathered"), ("ages", "arithmetic")],
)
def test_the_exporters_masks_are_dropped(triangle, real):
    form = Form(triangle=triangle, real=real, window=7)
    assert outcome(form) == "causal, window 7, padding"
    assert not {"And", "Trilu", "Where"} & set(graphs.ops(rewrite(form)[1].model))


@pytest.mark.parametrize(("number", "quirk"), list(enumerate(forms.MASK_QUIRKS)))
def test_any_other_mask_is_a_bias_with_the_same_meaning(number, quirk):
    hiding, low = (("where", -1e9), ("add", planted.LOWEST), ("fill", -3e4))[number % 3]
    assert outcome(Form(quirk=quirk, hiding=hiding, low=low), (1, 6, 150)) == "bias"


@pytest.mark.parametrize("hiding", ["add", "where"])
def test_a_standard_node_gives_zeros_for_a_query_that_sees_nothing(hiding):
    assert (
        outcome(Form(core="standard", quirk="strict", hiding=hiding, low=planted.LOWEST)) == "bias"
    )


def test_a_mask_that_is_computed_with_refuses_other_values_than_0_and_1():
    form = replace(ENCODER, real="arithmetic")
    session = graphs.session(rewrite(form)[1].model, library=True)
    for value in (-1, 2):
        with pytest.raises(Exception, match="'attention_mask' may hold only 0 and 1"):
            session.run(None, forms.feeds(form, np.array([[1, value, 0]]), 3))


@pytest.mark.parametrize(
    ("form", "expected"),
    [
        (Form(pairs=8, quirk="longrope"), "causal, padding, RoPE"),
        (Form(pairs=4, angles="wide_table"), "causal, padding, RoPE"),
        (Form(pairs=8, quirk="halves_part"), "causal, padding"),
        (Form(pairs=4, angles="wide_table", quirk="halves_part"), "causal, padding"),
        (Form(alibi=True, hiding="where", low=planted.LOWEST), "causal, padding, bias"),
        (Form(low=-500.0), "bias"),
    ],
    ids=lambda value: value if isinstance(value, str) else value.quirk,
)
def test_what_changes_at_long_lengths(form, expected):
    assert outcome(form) == expected


@pytest.mark.parametrize(
    ("form", "reason"),
    [
        (replace(ENCODER, padding=False, quirk="blocks", core="standard"), "other tokens"),
        (Form(alibi=True, hiding="where", quirk="strict"), "no one bias can express"),
        (
            Form(core="mha", kv_heads=4, hiding="attribute", quirk="strict", low=planted.LOWEST),
            "outweigh",
        ),
    ],
)
def test_what_no_form_of_the_op_computes_is_left(form, reason):
    assert reason in outcome(form)


def test_float16_cannot_hold_a_bias_that_replaces_scores():
    (entry,) = rewrite(Form(hiding="where", quirk="strict", dtype=np.float16))[1]["attention"]
    assert "float16 bias" in entry["reason"]


def test_mutants():
    outcomes = [planted.check(seed) for seed in range(20)]
    assert {"fused", "biased", "left"} <= set(outcomes)

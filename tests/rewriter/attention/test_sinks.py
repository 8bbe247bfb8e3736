"""Attention with sinks is fused, and what only resembles it is left."""

from dataclasses import replace

import numpy as np
import pytest

from tests import graphs
from tests.rewriter.attention import planted
from tests.rewriter.attention.forms import Form
from tests.rewriter.attention.talk import conversations, rewrite, talk, tolerance
from tests.rewriter.attention.test_proofs import ENCODER, outcome

GPT_OSS = Form(sinks="shifted", pairs=8, window=4, low=planted.LOWEST)


@pytest.mark.parametrize(
    ("form", "features"),
    [
        (GPT_OSS, "causal, window 4, padding, sinks, RoPE"),
        (replace(GPT_OSS, opset=13, core="bmm"), "causal, window 4, padding, sinks, RoPE"),
        (Form(sinks="first", softcap=2.0, hiding="where"), "causal, padding, soft cap, sinks"),
        (Form(sinks="last", quirk="late_rows_blind"), "bias, sinks"),
        (replace(ENCODER, sinks="last"), "padding, sinks"),
        (Form(sinks="last", core="gqa", pairs=8), "causal, sinks, RoPE"),
        (Form(sinks="last", core="gqa", quirk="smooth"), "causal, sinks"),
    ],
    ids=lambda value: value if isinstance(value, str) else value.core,
)
def test_sinks_are_fused(form, features):
    assert outcome(form) == features


@pytest.mark.parametrize(
    ("quirk", "reason"),
    [
        ("token_sinks", "sinks are not constant"),
        ("two_sinks", "not one column for each head"),
        ("far_sinks", "sinks are not within"),
        ("scaled_sinks", "nothing like its Mul node"),
        ("column_maximum", "scores are read elsewhere"),
        ("other_column_dropped", "nothing like its Slice node"),
    ],
)
def test_a_near_miss_is_left(quirk, reason):
    assert reason in outcome(Form(sinks="shifted", quirk=quirk), lengths=(6,))


@pytest.mark.parametrize(
    ("dtype", "options"), [(np.float16, {}), (np.float32, {"attention": "gqa"})]
)
def test_a_conversation_with_sinks(dtype, options):
    form = replace(GPT_OSS, dtype=dtype, low=-3e4, window=0)
    original, summary = rewrite(form, **options)
    assert "sinks" in summary["attention"][0]["features"]
    for mask, steps in conversations(form, counts_ones=bool(options)):
        expected, _ = talk(form, graphs.session(original), mask, steps)
        for library in (True, False):
            actual, _ = talk(form, graphs.session(summary.model, library=library), mask, steps)
            graphs.assert_close([actual], [expected], tolerance(form))

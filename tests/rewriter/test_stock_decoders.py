"""Without the library, a decoder's attention appends to a cache in place if that has room."""

import numpy as np
import pytest

from tests import graphs
from tests.rewriter.attention import forms
from tests.rewriter.attention.forms import Form
from tests.rewriter.attention.talk import padded_batch, rewrite, talk

CONVERSATIONS = [(np.ones((1, 12), np.int64), [1, 7, 1, 3]), (padded_batch(), [7, 1, 1, 1, 1])]


@pytest.mark.parametrize(
    "form",
    [Form(core="merged", pairs=8, angles="node"), Form(pairs=4, norms="qk", window=3), Form()],
    ids=["exported", "window and norms", "no RoPE"],
)
def test_one_buffer_is_past_and_present_wherever_the_padding_lies(form):
    original, summary = rewrite(form)
    for level in (graphs.LEVELS[0], graphs.LEVELS[-1]):
        session = graphs.session(summary.model, level=level)
        for mask, steps in CONVERSATIONS:
            expected, presents = talk(form, graphs.session(original), mask, steps)
            actual, buffers = talk(form, session, mask, steps, slots=16)
            graphs.assert_close([actual], [expected], 1e-5)
            graphs.assert_close([each[:, :, : sum(steps)] for each in buffers], presents, 1e-5)


def test_a_token_that_sees_only_padding_gets_what_the_kernel_gives():
    form = Form()
    model = rewrite(form)[1].model
    roomy = [np.zeros((4, form.kv_heads, 16, form.size), np.float32)] * 2
    feeds = forms.feeds(form, padded_batch(), 11, roomy)
    by_body, by_kernel = (graphs.run(model, feeds, library=ours) for ours in (False, True))
    graphs.assert_close(by_body[:1], by_kernel[:1], 1e-5)


def test_q_k_and_v_are_one_matmul_beside_grouped_query_attention():
    form = Form(pairs=8)
    original, summary = rewrite(form, target="ort", attention="gqa")
    assert graphs.ops(summary.model).count("MatMulNBits") == 2
    expected, actual = (
        talk(form, graphs.session(model), *CONVERSATIONS[0])[0]
        for model in (original, summary.model)
    )
    graphs.assert_close([actual], [expected], 1e-5)

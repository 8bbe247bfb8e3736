"""Sampling and chat templates, against transformers' own."""

import numpy as np
import pytest
import torch
import transformers

from onnxq import InputError
from onnxq.decoding import NOT_FINITE
from onnxq.decoding.sampler import Sampling
from onnxq.model.chat_template import render_chat
from tests.hub_models import BEGIN, tiny_tokenizer

TEMPLATE = """
{{- bos_token }}
{% for message in messages %}
    {% if loop.index > 2 %}{% break %}{% endif %}
    {% generation %}
{{ message | tojson }}
    {%- endgeneration %}
{% endfor %}
{% if tools is none and add_generation_prompt %}{{ strftime_now("%%") }}{% endif %}
"""


@pytest.mark.parametrize(
    ("temperature", "k", "p"), [(1.0, 99, 1.0), (0.7, 10, 1.0), (1.3, 20, 0.8)]
)
def test_probabilities_equal_transformers(temperature, k, p):
    scores = np.random.default_rng(k).normal(size=50).astype(np.float32)
    expected = torch.from_numpy(scores)[None]
    for step in (
        transformers.TemperatureLogitsWarper(temperature),
        transformers.TopKLogitsWarper(k),
        transformers.TopPLogitsWarper(p),
    ):
        expected = step(None, expected)
    tokens, chances = Sampling(temperature, k, p).candidates(scores)
    actual = np.bincount(tokens, chances, 50)
    np.testing.assert_allclose(actual, expected.softmax(-1)[0], atol=1e-6, equal_nan=False)


def test_nan_logits_are_not_decoded():
    assert Sampling().choose(np.array([0, np.nan, 1]), [], np.random.default_rng(0)) == NOT_FINITE


def test_a_template_renders_as_in_transformers():
    messages = [{"role": "user", "content": f"<é {turn}>"} for turn in range(3)]
    expected = tiny_tokenizer().apply_chat_template(
        messages, chat_template=TEMPLATE, tokenize=False, add_generation_prompt=True
    )
    assert render_chat(TEMPLATE, messages, {"bos_token": BEGIN}) == expected


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('no system role') }}", "no system role"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{% if %}", "template failed"),
    ],
)
def test_a_bad_template_is_refused(template, message):
    with pytest.raises(InputError, match=message):
        render_chat(template, [], {})

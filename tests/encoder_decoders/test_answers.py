"""The answers that compare and calibration have a model write, a batch at a time."""

import numpy as np
import pytest

from onnxq.comparison.measuring import measure
from onnxq.data.sources import open_answerer
from onnxq.model.bundle import open_bundle
from tests.decoding.decoders import count_runs
from tests.encoder_decoders.models import exported

SOURCES = [np.random.default_rng(seed).integers(5, 200, (1, 7)) for seed in range(5)]


@pytest.fixture(autouse=True)
def short_answers(monkeypatch):
    monkeypatch.setattr("onnxq.data.answers.MOST_TOKENS", 6)


@pytest.mark.parametrize("is_sampled", [False, True])
def test_answers_share_runs_and_are_those_written_alone(is_sampled):
    answerer = open_answerer(open_bundle(exported("t5")[0]), None, "cpu")
    seeds = range(len(SOURCES))
    alone = [
        next(answerer.answers([source], [seed] if is_sampled else None)).tokens
        for source, seed in zip(SOURCES, seeds, strict=True)
    ]
    shapes = count_runs(answerer.loop)
    answers = answerer.answers(SOURCES, seeds if is_sampled else None)
    assert [answer.tokens for answer in answers] == alone and (4, 1) in shapes


def test_each_source_is_compared_with_its_own_answer():
    bundle = open_bundle(exported("t5")[0])
    samples = [{"input_ids": np.concatenate(part)} for part in (SOURCES[:3], SOURCES[3:])]
    figures = measure(bundle, bundle, samples)
    assert figures.samples == len(SOURCES) and figures.result()["kl"] == pytest.approx(0, abs=1e-9)

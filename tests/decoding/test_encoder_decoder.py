"""An encoder is a first step that fills a state. The rest is the loop of a causal model."""

import pytest

import onnxq
from onnxq.decoding import Continuation, decode, open_loop
from onnxq.model.bundle import DECODER, WITH_PAST, open_bundle
from tests.decoding.decoders import (
    assert_answers,
    assert_close,
    save_encoder_decoder,
    text,
    whole_answer,
)


@pytest.fixture
def folder(tmp_path):
    return save_encoder_decoder(tmp_path)


def opened(folder, **options):
    return open_loop(open_bundle(folder), threads=1, **options)


@pytest.mark.parametrize(
    ("cache", "dtype", "tolerance"),
    [("auto", "float32", 1e-4), ("float16", "float16", 1e-2), ("int8", "int8", 0.15)],
)
def test_the_decoder_appends_in_place_to_a_cache_of_any_type(folder, cache, dtype, tolerance):
    loop = opened(folder, cache=cache)
    assert loop.steps.cache and loop.cache_type == dtype
    assert_answers(loop, folder, tolerance)


def test_a_carried_cache_and_none_give_the_same(folder):
    assert_answers(opened(folder, in_place=False), folder)
    (folder / f"{WITH_PAST}.onnx").unlink()
    loop = opened(folder)
    assert not loop.has_state
    assert_answers(loop, folder)


@pytest.mark.parametrize("in_place", [True, False])
def test_each_row_answers_its_own_source(folder, in_place):
    loop = opened(folder, in_place=in_place)
    sources = [text(length, seed) for seed, length in enumerate((6, 6, 6, 9, 6))]
    texts = [
        Continuation([1, 2], limit, source=loop.encode([source]))
        for source, limit in zip(sources, (7, 3, 9, 5, 4), strict=True)
    ]
    list(decode(loop, texts, rows=4))
    for source, each in zip(sources, texts, strict=True):
        logits = whole_answer(folder, source, each.text[:-1])[1:]
        assert each.tokens == logits.argmax(axis=1).tolist()


def test_the_feeds_are_those_of_the_files_own_graphs(folder):
    loop, ids = opened(folder, in_place=False), text(5)
    source, expected = loop.encode([text(7)]), whole_answer(folder, text(7), ids)
    first, later = (onnxq.session(folder / f"{role}.onnx") for role in (DECODER, WITH_PAST))
    loop.rewind(source=source)
    assert_close(first.run(["logits"], loop.feeds(ids))[0][0], expected)
    loop.begin(ids[:4], source=source)
    assert_close(later.run(["logits"], loop.feeds(ids[4:]))[0][0], expected[4:])

"""When `auto` takes a float16 cache."""

import numpy as np
import pytest
from onnx import helper, numpy_helper

import onnxq
from onnxq.decoding import Continuation, decode_one, open_loop
from onnxq.model.bundle import open_bundle
from tests.decoding.decoders import assert_close, decoder, text, whole_run

QUERIES, KEYS, VALUES = slice(0, 32), slice(32, 48), slice(48, 64)


def changed(scales=(), offsets=()):
    """The first layer's queries, keys and values are scaled, and then offset."""
    model = decoder("ours")
    arrays = {"scales": np.ones(64, np.float32), "offsets": np.zeros(64, np.float32)}
    for array, changes in zip(arrays.values(), (scales, offsets), strict=True):
        for place, value in changes:
            array[place] = value
    model.graph.initializer.extend(numpy_helper.from_array(a, name) for name, a in arrays.items())
    next(node for node in model.graph.node if node.output == ["qkv0"]).output[0] = "plain"
    model.graph.node.append(helper.make_node("Mul", ["plain", "scales"], ["scaled"]))
    model.graph.node.append(helper.make_node("Add", ["scaled", "offsets"], ["qkv0"]))
    return model


HARMED = {
    "offset keys": {"offsets": [(47, 600), (15, 60), (31, 60)]},
    "offset keys that RoPE turns fast": {"offsets": [(32, 3000), (0, 1), (16, 1), (46, 3000)]},
    "keys too large": {"scales": [(KEYS, 1e6), (QUERIES, 1e-6)]},
    "keys too small": {"scales": [(KEYS, 1e-8), (QUERIES, 1e8)]},
    "values too large": {"scales": [(VALUES, 1e6)]},
}


@pytest.mark.parametrize("changes", HARMED.values(), ids=HARMED)
def test_a_cache_that_float16_would_harm_stays_wide(changes):
    model, ids = changed(**changes), text(40)
    narrow = open_loop(open_bundle(model), threads=1, cache="float16")
    assert not np.abs(narrow.score(ids) - whole_run(model, ids)).max() < 0.05
    assert open_loop(open_bundle(model), threads=1).cache_type == "float32"


@pytest.mark.parametrize("scale", [1, 100])
def test_an_ordinary_cache_is_narrowed(scale):
    model = changed(scales=[(KEYS, scale), (QUERIES, 1 / scale)])
    loop = open_loop(open_bundle(model), threads=1)
    assert loop.cache_type == "float16" and not loop.tokens
    assert_close(loop.score(text(40)), whole_run(model, text(40)), 0.01)


def test_a_rare_token_that_overflows_widens_the_cache():
    model, rare = decoder("ours"), 1
    loudness = np.where(np.arange(320) == rare, 1e6, 1).astype(np.float32)[:, None]
    model.graph.initializer.append(numpy_helper.from_array(loudness, "loudness"))
    next(node for node in model.graph.node if node.output == ["qkv0"]).output[0] = "plain"
    model.graph.node.append(helper.make_node("Gather", ["loudness", "input_ids"], ["factor"]))
    model.graph.node.append(helper.make_node("Mul", ["plain", "factor"], ["qkv0"]))
    loops = [open_loop(open_bundle(model), threads=1, cache=cache) for cache in ("auto", "model")]
    assert loops[0].cache_type == "float16"
    prompt = [*text(5), rare, *text(3)]
    with pytest.warns(onnxq.OnnxqWarning, match="not finite with a float16 cache"):
        widened, expected = (list(decode_one(loop, Continuation(prompt, 6))) for loop in loops)
    assert widened == expected and loops[0].cache_type == "float32"

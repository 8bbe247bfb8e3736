"""What a narrow cache loses, and the sites of a model whose attention is fused."""

from pathlib import Path

import numpy as np
import pytest

import onnxq
from tests.graphs import square_product

CACHED_LLAMA = Path(__file__).parents[1] / "released" / "0.1.0" / "float.onnx"
IDS = np.random.default_rng(0).integers(256, size=(2, 40))
PADDED = {"input_ids": IDS, "attention_mask": np.arange(40) >= np.array([[0], [9]])}


def rewritten(**options):
    return onnxq.rewrite(CACHED_LLAMA, options.pop("output"), compute="float", **options)["output"]


def test_a_narrow_cache_is_measured_in_steps_whether_asked_for_or_stored(tmp_path):
    wide = rewritten(output=tmp_path / "wide.onnx")
    twin = rewritten(output=tmp_path / "twin.onnx")
    errors = {}
    for cache in ("float16", "int8"):
        narrow = rewritten(output=tmp_path / f"{cache}.onnx", cache=cache)
        stored = onnxq.compare(wide, narrow, inputs=PADDED)
        asked = onnxq.compare(wide, twin, inputs=PADDED, cache=cache)
        assert stored["cache"] == asked["cache"] == cache and stored["predictions"] == 71
        assert stored["relative_error"] == pytest.approx(asked["relative_error"], rel=1e-3)
        errors[cache] = stored["relative_error"]
    exact = onnxq.compare(wide, twin, inputs=PADDED, cache="model")["relative_error"]
    assert 10 * exact < errors["float16"] < errors["int8"] / 5 < 0.01


def test_an_encoder_decoder_steps_through_the_cache_that_is_asked_for():
    folder = Path(__file__).parents[1] / "released" / "0.2.0" / "t5"
    own, narrow = (
        onnxq.compare(folder, folder, inputs={"input_ids": IDS[:1, :9]}, cache=cache)
        for cache in (None, "int8")
    )
    assert (own["cache"], narrow["cache"]) == (None, "int8")
    assert 10 * own["relative_error"] < narrow["relative_error"] < 0.2


def test_a_model_without_a_cache_is_refused():
    with pytest.raises(onnxq.InputError, match="that has a cache"):
        onnxq.compare(square_product(), square_product(), cache="int8")


@pytest.mark.parametrize("cache", ["same", "int8"])
def test_fusing_attention_and_norms_changes_no_sites_own_error(tmp_path, cache):
    def own_errors(name, **options):
        candidate = rewritten(output=tmp_path / name, **options)
        sites = onnxq.compare(CACHED_LLAMA, candidate, inputs=PADDED, by_site=True)["sites"]
        return {(s["site"], s["layer"]): s["own_error"] for s in sites if not s["measured_with"]}

    fused, apart = own_errors("fused.onnx", cache=cache), own_errors("apart.onnx", fuse=False)
    assert {"attn_q", "attn_k", "attn_v", "attn_proj"} <= {site for site, _ in fused}
    assert fused == pytest.approx({site: apart[site] for site in fused}, rel=0.01)

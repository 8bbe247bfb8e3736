"""The sites of a vision-language model's graphs, what fuses in them, and their tied weight."""

import numpy as np
import pytest

import onnxq
from onnxq.graph import load, storage
from tests.exporting.vision_host import SIZES, Host, question
from tests.vision_language import FAMILIES, exported

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(export leaves out|stayed uncalibrated|calibration data|TensorRT)"
)


@pytest.mark.parametrize("name", FAMILIES)
def test_every_linear_of_a_layer_is_named(name):
    weights = onnxq.sites(exported(name).folder, "weights")["sites"]

    def names(graph, *, in_layer):
        own = (entry for entry in weights if entry["graph"] == graph)
        return {entry["site"] for entry in own if (entry["layer"] is not None) == in_layer}

    separate, mlp = {"attn_q", "attn_k", "attn_v"}, {"mlp_up", "mlp_down"}
    vision = {"attn_proj"} | mlp | ({"attn_qkv"} if "qwen" in name else separate)
    assert names("vision_encoder", in_layer=True) - {"mlp_gate"} == vision
    assert names("vision_encoder", in_layer=False) - {"embed"} == {"other"}  # the projector
    assert names("embed_tokens", in_layer=False) == {"embed"}
    assert names("decoder_model", in_layer=True) == separate | mlp | {"attn_proj", "mlp_gate"}
    assert names("decoder_model", in_layer=False) == {"lm_head"}


@pytest.mark.parametrize("name", FAMILIES)
def test_attention_fuses_and_the_logits_stay_close(name, tmp_path):
    _, folder, model, _ = exported(name)
    summary = onnxq.rewrite(folder, tmp_path, bits=8, compute="float")
    left = [(each["graph"], each["layer"]) for each in summary["attention"] if not each["op"]]
    # The number of Qwen2.5-VL's windows depends on the grid's values, which no proof follows.
    assert left == ([("vision_encoder.onnx", 0)] if name == "qwen2_5_vl" else [])
    decoder = [each for each in summary["attention"] if each["graph"].startswith("decoder")]
    assert decoder and all("RoPE" in each["features"] for each in decoder)

    inputs = question(name, SIZES[1])
    actual, expected = (Host(each, model).greedy_logits(inputs, 1) for each in (tmp_path, folder))
    assert np.linalg.norm(actual - expected) < 0.05 * np.linalg.norm(expected)


def tables(folder):
    """Where the embedding's table lies in the data file, and where the decoder's tensors do."""
    embedding, decoder = (
        [
            storage.extent(tensor)
            for tensor in load(folder / f"{graph}.onnx").proto.graph.initializer
            if tensor.external_data
        ]
        for graph in ("embed_tokens", "decoder_model_merged")
    )
    return max(embedding, key=lambda extent: extent.length), decoder


@pytest.mark.parametrize(
    ("options", "rule", "bits"),
    [
        ({}, "", 8),
        ({"target": "ort"}, "", 8),
        ({"target": "qdq"}, "", 8),
        ({}, 'sites = "lm_head"\nbits = 4', 4),
        ({}, 'sites = "embed"\nbits = 4\nblock_size = 16', 4),
        ({}, 'sites = "embed"\nbits = 4\n[[rule]]\nsites = "lm_head"\nbits = 6', 6),
        ({"calibration": "self"}, 'sites = "lm_head"\nbits = 4', 4),
        ({"exclude": "lm_head"}, "", None),
    ],
)
def test_a_tied_table_is_quantized_and_stored_once(options, rule, bits, tmp_path):
    recipe = tmp_path / "recipe.toml" if rule else None
    if recipe:
        recipe.write_text(f"[[rule]]\n{rule}")
    summary = onnxq.rewrite(exported("qwen2_vl").folder, tmp_path / "out", recipe=recipe, **options)
    widths = [each["bits"] for each in summary["weights"] if each["name"] == "lm_head.weight"]
    assert widths == ([bits] if bits else [])
    table, in_decoder = tables(tmp_path / "out")
    assert table in in_decoder

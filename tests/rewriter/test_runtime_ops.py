"""An encoder as ONNX Runtime's BERT optimizer writes it."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto

import onnxq
from tests import graphs
from tests.graphs import LOSSLESS, node, normal, ternary

WIDTH, MICROSOFT = 32, "com.microsoft"
# The last row has a hole, where a count of its ones hides other tokens than the mask does.
MASK = np.int32([[1] * 7, [1] * 4 + [0] * 3, [1, 0, 1, 1, 1, 0, 0]])
FEEDS = {"ids": np.int32(np.arange(21).reshape(3, 7)), "kinds": 1 - MASK, "attention_mask": MASK}
MASKS = {"raw": "attention_mask", "embedding's": "lengths", "summed": "sums", "none": ""}


def encoder(mask="raw", dtype=np.float32, opset=11, **attention):
    def fused(op, inputs, outputs, **attributes):
        return node(op, inputs.split(" "), outputs.split(), domain=MICROSOFT, **attributes)

    axes = {"axes": [1]} if opset < 13 else {}
    summing = node(
        "ReduceSum", ["attention_mask", "one"][: 2 - len(axes)], ["sums"], keepdims=0, **axes
    )
    nodes = [
        *[summing] * (mask == "summed"),
        fused(
            "EmbedLayerNormalization",
            "ids kinds words places types g s attention_mask",
            "x lengths",
        ),
        fused("Attention", f"x qkv qkv_b {MASKS[mask]}".strip(), "c", num_heads=2, **attention),
        node("MatMul", ["c", "out"], "o"),
        fused("SkipLayerNormalization", "o x g s b", "h"),
        node("MatMul", ["h", "up"], "u"),
        fused("BiasGelu", "u up_b", "a"),
        node("MatMul", ["a", "down"], "d"),
        fused("SkipLayerNormalization", "h d g s b", "y"),
    ]
    matrices = {"words": (40, WIDTH), "places": (36, WIDTH), "qkv": (WIDTH, 3 * WIDTH)}
    matrices |= {"out": (WIDTH, WIDTH), "up": (WIDTH, 64), "down": (64, WIDTH)}
    others = {"types": (2, WIDTH), "qkv_b": (3 * WIDTH,), "up_b": (64,)} | dict.fromkeys(
        "gsb", (WIDTH,)
    )
    constants = {
        name: (ternary if name in matrices else normal)(*shape, seed=seed, dtype=dtype)
        for seed, (name, shape) in enumerate((matrices | others).items())
    }
    proto = graphs.model(nodes, FEEDS, constants | {"one": [1]}, opset=opset, dtype=dtype)
    for port in proto.graph.input:
        port.CopyFrom(onnx.helper.make_tensor_value_info(port.name, TensorProto.INT32, ["b", "t"]))
    return proto


@pytest.mark.parametrize(("dtype", "opset"), [(np.float32, 11), (np.float16, 18)])
@pytest.mark.parametrize("mask", MASKS)
def test_its_layer_becomes_five_nodes(mask, dtype, opset):
    original = encoder(mask, dtype, opset, scale=0.4)
    summary = graphs.rewrite(original, **LOSSLESS)
    assert len(summary["weights"]) == 6 and not graphs.large_floats(summary.model)
    assert [entry["features"] for entry in summary["attention"]] == [["padding"] * (mask != "none")]
    ops = graphs.ops(summary.model)
    block = ["QuantMatMul", "Attention", "Int4MatMul", "QuantMatMul", "Int4MatMul"]
    assert [op for op in ops if op.endswith(("MatMul", "Attention", "Gelu"))] == block
    assert [op for op in ops if "Norm" in op] == ["SkipLayerNormalization"]
    graphs.assert_runs_alike(original, summary.model, FEEDS, 2e-3 if opset == 11 else 1e-2)


def test_a_causal_one_stays_causal():
    original = encoder(unidirectional=1)
    graphs.assert_runs_alike(original, graphs.rewrite(original, **LOSSLESS).model, FEEDS)


@pytest.mark.parametrize(
    ("attention", "options"),
    [({"do_rotary": 1}, {}), ({}, {"attention": "keep"}), ({}, {"fuse": False})],
)
def test_an_attention_that_is_not_opened_is_said_to_be_slow(attention, options):
    summary = graphs.rewrite(encoder(**attention), compute="int8", **options)
    assert "Dequantize" in graphs.ops(summary.model)
    assert any("attn_qkv need a float matrix" in line for line in summary["slow_paths"])


def test_its_sites_compare_with_the_originals(tmp_path):
    onnx.save(encoder("embedding's"), tmp_path / "model.onnx")
    np.savez(tmp_path / "data.npz", **FEEDS)
    output = onnxq.rewrite(tmp_path / "model.onnx", bits=6)["output"]
    report = onnxq.compare(
        tmp_path / "model.onnx", output, inputs=tmp_path / "data.npz", by_site=True
    )
    errors = {entry["site"]: entry["own_error"] for entry in report["sites"]}
    assert errors.keys() == {"attn_qkv", "attn_proj", "mlp_up", "mlp_down"}
    assert all(0 < error < 0.1 for error in errors.values())

"""Norms and channel scales inside the product that reads them."""

import numpy as np
import pytest
from onnx import TensorProto

from tests import graphs
from tests.graphs import node, normal

K, N = 64, 48
MICROSOFT = "com.microsoft"


def mean(x, name, axis=-1):
    return node("ReduceMean", [x], [name], axes=[axis])


def spelled(kind, root="Div", axis=-1):
    """From x to n, without gain or shift."""
    centering = [mean("x", "mean", axis), node("Sub", ["x", "mean"], ["c"])]
    return [
        *(centering if kind == "layer" else [node("Identity", ["x"], ["c"])]),
        node("Pow", ["c", "two"], ["squares"]),
        mean("squares", "variance", axis),
        node("Add", ["epsilon", "variance"], ["sum"]),
        *{
            "Div": [node("Sqrt", ["sum"], ["r"]), node("Div", ["c", "r"], ["n"])],
            "Pow": [node("Pow", ["sum", "minus_half"], ["r"]), node("Mul", ["r", "c"], ["n"])],
            "times the root": [node("Sqrt", ["sum"], ["r"]), node("Mul", ["c", "r"], ["n"])],
        }[root],
    ]


AFFINE = [node("Mul", ["n", "gain"], ["g"]), node("Add", ["shift", "g"], ["a"])]
SHIFTED_FIRST = [node("Add", ["n", "shift"], ["g"]), node("Mul", ["g", "gain"], ["a"])]
SKIP = {"outputs": ["a", "", "", "total"], "domain": MICROSOFT, "epsilon": 0.1}
NORMS = {
    "rms": [*spelled("rms"), node("Mul", ["gain", "n"], ["a"])],
    "rms by a power": [*spelled("rms", "Pow"), *SHIFTED_FIRST],
    "layer": [*spelled("layer"), *AFFINE],
    "layer with no gain": [*spelled("layer", "Pow", axis=2), node("Identity", ["n"], ["a"])],
    "LayerNormalization": [node("LayerNormalization", ["x", "gain", "shift"], ["a"], epsilon=0.1)],
    "Simplified": [node("SimplifiedLayerNormalization", ["x", "gain"], ["a"], epsilon=0.1)],
    "SkipSimplified": [node("SkipSimplifiedLayerNormalization", ["x", "skip", "gain"], **SKIP)],
    "Skip": [node("SkipLayerNormalization", ["x", "skip", "gain", "shift"], **SKIP)],
}
LOOKALIKES = {
    "times the root": [*spelled("rms", "times the root"), *AFFINE],
    "over the tokens": [*spelled("layer", axis=1), *AFFINE],
    "over two axes": [node("LayerNormalization", ["x", "matrix"], ["a"], axis=1)],
    "a gain for each token": [*spelled("rms"), node("Mul", ["n", "matrix"], ["a"])],
    "a bias first": [
        node("SkipLayerNormalization", ["x", "skip", "gain", "shift", "gain"], **SKIP)
    ],
    "through integers": [
        *spelled("rms"),
        node("Cast", ["n"], ["whole"], to=TensorProto.INT32),
        node("Cast", ["whole"], ["a"], to=TensorProto.FLOAT),
    ],
}


def normed_product(norm, after=(), outputs=("y",), dtype=np.float32, weight=graphs.ternary):
    feeds = {"x": normal(2, 3, K, dtype=dtype) + 1, "skip": normal(2, 3, K, seed=1, dtype=dtype)}
    numbers = {"two": 2, "epsilon": 0.1, "minus_half": -0.5, "matrix": normal(3, K, seed=4)}
    numbers |= {"gain": normal(K, seed=2), "shift": normal(K, seed=3), "w": weight(K, N)}
    nodes = [*norm, *(after or [node("MatMul", ["a", "w"], ["y"])])]
    constants = {name: np.asarray(value, dtype) for name, value in numbers.items()}
    constants |= {"rows": [-1, K], "half_rows": [-1, K // 2], "half_w": constants["w"][: K // 2]}
    read = {name for step in nodes for name in step.input}
    constants = {name: value for name, value in constants.items() if name in read}
    outputs = [*outputs, *["total"] * ("total" in norm[0].output)]
    return graphs.model(nodes, feeds, constants, outputs, dtype=dtype), feeds


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("name", NORMS)
def test_a_norm_goes_into_its_product(name, dtype):
    original, feeds = normed_product(NORMS[name], dtype=dtype)
    fused = graphs.rewrite(original, **graphs.LOSSLESS).model
    assert graphs.ops(fused) == ["Add"] * name.startswith("Skip") + ["QuantMatMul"]
    tolerance = 1e-5 if dtype == np.float32 else 3e-3
    graphs.assert_runs_alike(original, fused, feeds, tolerance, graphs.LEVELS)


@pytest.mark.parametrize("name", LOOKALIKES)
def test_what_only_looks_like_one_stays(name):
    original, feeds = normed_product(LOOKALIKES[name])
    summary = graphs.rewrite(original, **graphs.LOSSLESS)
    assert summary["fusions"]["norm"] == 0
    graphs.assert_runs_alike(original, summary.model, feeds, 1e-5)


@pytest.mark.parametrize(
    ("shape", "weight", "count"), [("rows", "w", 1), ("half_rows", "half_w", 0)]
)
def test_a_view_between_them_must_keep_the_rows(shape, weight, count):
    after = [node("Reshape", ["a", shape], ["flat"]), node("Gemm", ["flat", weight], ["y"])]
    original, feeds = normed_product(NORMS["layer"], after)
    summary = graphs.rewrite(original, **graphs.LOSSLESS)
    assert summary["fusions"]["norm"] == count
    graphs.assert_runs_alike(original, summary.model, feeds, 1e-5)


@pytest.mark.parametrize(("seen", "count"), [("x", 1), ("c", 0), ("n", 0), ("a", 0)])
def test_a_norm_stays_if_a_value_in_it_is_rounded_or_returned(seen, count):
    original, feeds = normed_product(NORMS["layer"])
    options = {"sites": f"weights,tensor:{seen}", "act_bits": 3, **graphs.LOSSLESS}
    fused, kept = (graphs.rewrite(original, fuse=fuse, **options) for fuse in (True, False))
    assert fused["fusions"]["norm"] == count
    graphs.assert_runs_alike(kept.model, fused.model, feeds, 1e-5)
    if seen != "x":
        original, feeds = normed_product(NORMS["layer"], outputs=("y", seen))
        summary = graphs.rewrite(original, **graphs.LOSSLESS)
        assert summary["fusions"]["norm"] == 0
        graphs.assert_runs_alike(original, summary.model, feeds, 1e-5)


@pytest.mark.parametrize("name", ["layer", "a gain for each token"])
def test_channel_scales_go_into_the_gain(name, tmp_path):
    original, feeds = normed_product((NORMS | LOOKALIKES)[name], weight=normal)
    loud = np.where(np.arange(K) % 9, 1, 30).astype(np.float32)
    samples = {
        key: np.stack([normal(*x.shape, seed=i) * loud for i in range(60)])
        for key, x in feeds.items()
    }
    np.savez(tmp_path / "data.npz", **{key: x.reshape(-1, 3, K) for key, x in samples.items()})
    options = {"calibration": tmp_path / "data.npz", "symmetric": False}
    fused, kept = (graphs.rewrite(original, fuse=fuse, **options).model for fuse in (True, False))
    assert graphs.ops(kept).count("Mul") == graphs.ops(original).count("Mul") + 1
    assert graphs.ops(fused).count("Mul") == (name != "layer")
    graphs.assert_runs_alike(kept, fused, feeds, 1e-5)

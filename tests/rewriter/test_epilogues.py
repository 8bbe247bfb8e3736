"""What follows a product in a plain MLP or an encoder's block goes into its node."""

import numpy as np
import pytest
from onnx import TensorProto, helper

import onnxq
from tests import graphs
from tests.graphs import LEVELS, LOSSLESS, node, normal, ternary
from tests.rewriter.test_fusion import ACTIVATIONS, NUMBERS, SILU, tagged
from tests.rewriter.test_prologues import NORMS

K, N = 64, 48
MICROSOFT = "com.microsoft"
CONSTANTS = {
    **NUMBERS,
    **{"zero": 0, "six": 6, "two": 2, "epsilon": 0.1, "minus_half": -0.5},
    **{"w": ternary(K, N), "back": ternary(N, K, seed=1), "bias": normal(N)},
    **{"gain": normal(K, seed=2), "shift": normal(K, seed=3), "back_bias": normal(K, seed=4)},
}
BIASED = [node("MatMul", "xw", "m"), node("Add", ["m", "bias"], "g")]
FUNCTIONS = {
    **ACTIVATIONS,
    "relu": ("relu", [node("Relu", "g", "a")]),
    "max": ("relu", [node("Max", ["zero", "g"], "a")]),
    "clip": ("relu", [node("Clip", ["g", "zero"], "a")]),
    "relu6": (None, [node("Clip", ["g", "zero", "six"], "a")]),
    "a ceiling": (None, [node("Clip", ["g", "", "zero"], "a")]),
    "a floor of one": (None, [node("Max", ["g", "one"], "a")]),
    "tanh alone": (None, [node("Tanh", "g", "a")]),
}


def build(nodes, outputs="a", dtype=np.float32, rows=(2, 3), opset=20, **more):
    """A model of the nodes, with those constants and inputs that they read, and its feeds."""
    read = {name for step in nodes for name in step.input}
    inputs = {"x": normal(*rows, K, dtype=dtype), "skip": normal(*rows, K, seed=1, dtype=dtype)}
    feeds = {name: value for name, value in inputs.items() if name in read}
    constants = {name: np.asarray(value, dtype) for name, value in CONSTANTS.items()} | more
    made = {name for step in nodes for name in step.output}
    constants = {name: value for name, value in constants.items() if name in read - made}
    return graphs.model(nodes, feeds, constants, outputs, opset=opset, dtype=dtype), feeds


def attribute(proto, name):
    found = (a for n in proto.graph.node for a in n.attribute if a.name == name)
    values = map(helper.get_attribute_value, found)
    return [value.decode() if isinstance(value, bytes) else value for value in values]


def rewritten_alike(original, feeds, tolerance=1e-5, **options):
    summary = graphs.rewrite(original, **LOSSLESS | options)
    graphs.assert_runs_alike(original, summary.model, feeds, tolerance, [LEVELS[0], LEVELS[-1]])
    return summary


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float16, 5e-3)])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_an_activation_is_known_by_what_it_computes(name, dtype, tolerance):
    expected, function = FUNCTIONS[name]
    fused = rewritten_alike(*build([*BIASED, *function], dtype=dtype), tolerance).model
    assert attribute(fused, "activation") == ([expected] if expected else [])
    assert (graphs.ops(fused) == ["QuantMatMul"]) == bool(expected)


@pytest.mark.parametrize(("op", "expected"), [("BiasGelu", "gelu"), ("FastGelu", "gelu_tanh")])
@pytest.mark.parametrize("source", "mg")
def test_a_function_that_adds_the_bias_itself(op, expected, source):
    nodes = [*BIASED[: "mg".index(source) + 1], node(op, [source, "bias"], "a", domain=MICROSOFT)]
    fused = rewritten_alike(*build(nodes)).model
    assert attribute(fused, "activation") == [expected] * (source == "m")


@pytest.mark.parametrize(
    ("dtype", "inner", "count"),
    [(np.float16, TensorProto.FLOAT, 1), (np.float32, TensorProto.FLOAT16, 0)],
)
def test_a_function_may_be_computed_in_float32(dtype, inner, count):
    outer = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    casts = [node("Cast", "m", "g", to=inner), *SILU, node("Cast", "a", "y", to=outer)]
    summary = rewritten_alike(*build([BIASED[0], *casts], "y", dtype), 3e-3)
    assert summary["fusions"]["activation"] == count


def test_a_reshape_before_the_function_comes_after_it():
    """As in GPT-2. `compare` matches tensors by name, so none may keep its name and change."""
    nodes = [node("Gemm", ["x", "w", "bias"], "m"), node("Reshape", ["m", "shape"], "g"), *SILU]
    fused = rewritten_alike(*build(nodes, rows=(6,), shape=[2, 3, N])).model
    assert graphs.ops(fused) == ["QuantMatMul", "Reshape"]
    assert fused.graph.node[0].output[0] not in "mg"


@pytest.mark.parametrize("seen", "gs")
def test_a_function_stays_if_a_value_in_it_is_returned_or_rounded(seen):
    assert not rewritten_alike(*build([*BIASED, *SILU], "a" + seen))["fusions"]["activation"]
    rounded = graphs.rewrite(build([*BIASED, *SILU])[0], sites=f"weights,tensor:{seen}")
    assert not rounded["fusions"]["activation"]


def sliced(name, start, end, step="step1", axis="last"):
    return node("Slice", ["p", start, end, axis, step], [name])


INTEGERS = {"at0": [0], "at1": [1], "middle": [N // 2], "end": [2**62], "last": [-1], "axis2": [2]}
INTEGERS |= {"step1": [1], "step2": [2], "sizes": [N // 2] * 2, "third": [N // 3]}
CUTS = {
    "split": (1, [node("Split", "p", "gu", axis=-1, num_outputs=2)]),
    "up first": (1, [node("Split", ["p", "sizes"], "ug", axis=2)]),
    "slices": (1, [sliced("g", "at0", "middle"), sliced("u", "middle", "end", axis="axis2")]),
    "in turn": (1, [sliced("u", "at0", "end", "step2"), sliced("g", "at1", "end", "step2")]),
    "chunk": (
        1,
        [
            node("Shape", "p", ["shape"]),
            node("Gather", ["shape", "last"], ["width"]),
            node("Div", ["width", "step2"], ["cut"]),
            sliced("g", "at0", "cut"),
            sliced("u", "cut", "width"),
        ],
    ),
    "by rows": (0, [node("Split", "p", "gu", axis=0, num_outputs=2)]),
    "one half twice": (0, [sliced("g", "at0", "middle"), sliced("u", "at0", "middle")]),
}


@pytest.mark.parametrize("grid", [{}, {"block_size": "tensor"}, {"bits": 3}], ids=str)
@pytest.mark.parametrize("name", CUTS)
def test_a_gate_and_up_that_arrive_as_one_product(name, grid):
    count, cut = CUTS[name]
    product = [BIASED[0], node("Add", ["m", "bias"], "p")]
    original, feeds = build([*product, *cut, *SILU, node("Mul", "au", "y")], "y", **INTEGERS)
    fused, kept = (graphs.rewrite(original, fuse=fuse, **grid).model for fuse in (True, False))
    assert attribute(fused, "gate") == ["silu"] * count
    assert (set(graphs.ops(fused)) <= {"Expand", "Int4MatMul", "QuantMatMul"}) == bool(count)
    graphs.assert_runs_alike(kept, fused, feeds, 1e-5)


def test_halves_stay_if_the_shape_of_the_whole_is_returned():
    nodes = [node("MatMul", "xw", "p"), *CUTS["chunk"][1], *SILU, node("Mul", "au", "y")]
    nodes.append(node("Cast", ["width"], "z", to=TensorProto.FLOAT))
    summary = rewritten_alike(*build(nodes, "yz", **INTEGERS))
    assert summary["fusions"]["gate"] == 0


def scaled_branch(factors, dtype=np.float32):
    nodes = [
        tagged(node("MatMul", ["x", "square"], "m"), "mlp_down"),
        node("Add", ["m", "back_bias"], "b"),
        node("Mul", ["factors", "b"], "s"),
        node("Add", ["s", "skip"], "y"),
    ]
    more = {"factors": np.asarray(factors, dtype), "square": ternary(K, K, dtype=dtype)}
    original, feeds = build(nodes, "y", dtype, **more)
    return original, feeds | {"skip": feeds["skip"] * np.abs(factors).mean().astype(dtype)}


@pytest.mark.parametrize(
    ("factors", "count"),
    [
        (normal(K), 1),
        (normal(1, 1, K), 1),
        (np.float32(0.22), 1),
        (normal(K) * 1e7, 1),  # the scales outgrow float16
        (normal(K) * 1e-5, 0),  # or it would lose them
        (normal(3, 1), 0),
        (normal(3, K), 0),
    ],
)
def test_a_layer_scale_goes_into_the_weight(factors, count):
    summary = rewritten_alike(*scaled_branch(factors), 1e-3)
    assert summary["fusions"]["residual"] == count
    assert ("Mul" not in graphs.ops(summary.model)) == bool(count)


def post_norm_block(norm, dtype=np.float32, **more):
    mlp = [
        tagged(node("MatMul", "aw", "p"), "mlp_up"),
        node("Relu", "p", "h"),
        tagged(node("MatMul", ["h", "back"], "o"), "mlp_down"),
        node("Add", "oa", "y"),
    ]
    return build([*norm, *mlp], "y", dtype, opset=17, **more)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float16, 3e-3)])
@pytest.mark.parametrize("name", NORMS)
def test_a_norm_that_also_feeds_the_residual_is_returned_by_its_product(name, dtype, tolerance):
    fused = rewritten_alike(*post_norm_block(NORMS[name], dtype), tolerance).model
    assert attribute(fused, "normed") == [1]
    # ONNX Runtime's own norms have no known shape, so the last Add may stay.
    assert set(graphs.ops(fused)) <= {"Add", "QuantMatMul", "Int4MatMul"}


def test_one_of_several_products_returns_their_norm():
    products = [
        node("MatMul", "aw", "p"),
        node("MatMul", ["a", "other"], "q"),
        node("Neg", "a", "y"),
    ]
    original, feeds = build([*NORMS["layer"], *products], "pqy", opset=17, other=ternary(K, 20))
    fused = rewritten_alike(original, feeds).model
    assert sorted(graphs.ops(fused)) == ["Neg", "QuantMatMul", "QuantMatMul"]
    assert attribute(fused, "normed") == [1]


def test_a_returned_norm_does_not_keep_the_channel_scales(tmp_path):
    original, feeds = post_norm_block(NORMS["layer"], w=normal(K, N))
    loud = np.where(np.arange(K) % 9, 1, 30).astype(np.float32)
    np.savez(tmp_path / "data.npz", x=normal(120, 3, K) * loud)
    options = {"calibration": tmp_path / "data.npz", "bits": 3}
    fused, kept = (graphs.rewrite(original, fuse=fuse, **options).model for fuse in (True, False))
    assert graphs.ops(fused) == ["QuantMatMul", "Cast", "Div", "QuantMatMul"]
    graphs.assert_runs_alike(kept, fused, feeds, 1e-5)


def test_a_post_norm_layer_is_five_nodes_with_the_same_sites():
    b = graphs.Builder()
    x = b.norm("x")
    for layer in "01":
        x = b.norm(b.op("Add", x, b.attention(x, layer)))
        x = b.norm(b.op("Add", x, b.mlp(x, layer)))
    original, feeds = b.model(x), {"x": normal(2, 5, graphs.WIDTH)}
    original.graph.input[0].CopyFrom(graphs.declare("x", feeds["x"], ["b", "t", graphs.WIDTH]))
    fused, kept = (graphs.rewrite(original, fuse=fuse).model for fuse in (True, False))
    assert [op for op in graphs.ops(fused) if "Norm" in op or op in ("Add", "Relu")] == [
        "LayerNormalization"
    ]
    graphs.assert_runs_alike(kept, fused, feeds, 1e-5)
    names = [site["site"] for site in onnxq.sites(fused, "weights")["sites"]]
    assert names == ["attn_qkv", "attn_proj", "mlp_up", "mlp_down"] * 2

"""Every way of writing a product with a constant weight is quantized, and computes the same."""

import itertools

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import onnxq
from tests import graphs
from tests.graphs import LOSSLESS, TARGETS, node, normal, ternary

K, N = 200, 191
X, W = normal(2, 3, K), ternary(K, N)
IDS = np.array([[0, N - 1, -2], [7, 7, 100]])
SPELLINGS = {}


def spelling(name, nodes, feeds=None, constants=None, *, weights=1, **options):
    feeds = feeds or {"x": X}
    constants = {"w": W} if constants is None else constants
    SPELLINGS[name] = (graphs.model(nodes, feeds, constants, **options), feeds, weights)


def matmul(weight="w", x="x", y="y", **options):
    return node("MatMul", [x, weight], [y], **options)


def behind(name, nodes, constants, **options):
    spelling(name, [*nodes, matmul("v")], constants=constants, **options)


def branch(nodes, output, constants=None):
    return graphs.graph(nodes, constants=constants, outputs=[output])


def function(name, inputs, nodes, **options):
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("local", 1)]
    return helper.make_function("local", name, inputs, ["out"], nodes, opsets, **options)


spelling("plain", [matmul()])
spelling("vector input", [matmul()], {"x": X[0, 0]})
for opset in (7, 9, 11, 13, 21, 23):
    spelling(f"opset {opset}", [matmul()], opset=opset)
for x in (X[0, 0], X[0], X, X[None]):
    spelling(f"leading one, rank {x.ndim}", [matmul()], {"x": x}, {"w": W[None]})
for x, w in ((X[0, 0], W.T), (X[0].T, W.T), (X.transpose(0, 2, 1), W.T), (X[0].T, W.T[None])):
    spelling(f"weight on the left, {w.ndim} by {x.ndim}", [matmul("x", "w")], {"x": x}, {"w": w})
for trans_a, trans_b, left in itertools.product((0, 1), repeat=3):
    a, b = (W.T, X[0].T) if left else (X[0], W)
    a, b = a.T if trans_a else a, b.T if trans_b else b
    inputs = ["w", "x", "c"] if left else ["x", "w", "c"]
    spelling(
        f"gemm {trans_a} {trans_b} {left}",
        [node("Gemm", inputs, ["y"], transA=trans_a, transB=trans_b, alpha=0.5, beta=-2.0)],
        {"x": b if left else a},
        {"w": a if left else b, "c": normal(3 if left else N)},
    )
for shape in [(N,), (1, N), (3, 1), (3, N), (), (1,)]:
    gemm = node("Gemm", ["x", "w", "c"], ["y"])
    spelling(f"gemm addend {shape}", [gemm], {"x": X[0]}, {"w": W, "c": normal(*shape)})
spelling("gemm run-time addend", [gemm], {"x": X[0], "c": normal(N)})
spelling("gemm no addend", [node("Gemm", ["x", "w"], ["y"])], {"x": X[0]})
for shape in [(N,), (1, 1, N), (1, 1, 1, N), (3, 1)]:
    nodes = [matmul(y="p"), node("Add", ["c", "p"], ["y"])]
    spelling(f"added {shape}", nodes, constants={"w": W, "c": normal(*shape)})
for equation, w in (("bsk,kn->bsn", W), ("...k,nk->...n", W.T), ("bsk,kn->nbs", W), ("abk,kn", W)):
    einsum = node("Einsum", ["x", "w"], ["y"], equation=equation)
    spelling(f"einsum {equation}", [einsum], constants={"w": w})
for equation, x, w in (
    ("bsk,khd->bshd", X, ternary(K, 4, 8)),
    ("...k,hdk->...hd", X, ternary(4, 8, K)),
    ("bshd,hdn->bsn", X.reshape(2, 3, 4, 50), ternary(4, 50, N)),
    ("bsk,khd->bhsd", X, ternary(K, 4, 8)),
):
    spelling(
        f"einsum {equation}", [node("Einsum", "xw", "y", equation=equation)], {"x": x}, {"w": w}
    )
spelling(
    "fused matmul",
    [node("FusedMatMul", ["x", "w"], ["y"], domain="com.microsoft", transB=1, alpha=0.25)],
    constants={"w": W.T},
)
spelling(
    "fused attention",
    [node("Attention", ["x", "w", "b"], ["y"], domain="com.microsoft", num_heads=2)],
    constants={"w": ternary(K, 96), "b": normal(96)},
)

behind("constant node", [node("Constant", [], ["v"], value=numpy_helper.from_array(W))], {})
behind("transpose", [node("Transpose", ["w"], ["v"])], {"w": W.T})
behind("cast", [node("Cast", ["w"], ["v"], to=TensorProto.FLOAT)], {"w": W.astype(np.float16)})
behind("cast like", [node("CastLike", ["w", "x"], ["v"])], {"w": W.astype(np.float16)})
behind("reshape", [node("Reshape", ["w", "s"], ["v"])], {"w": W.reshape(-1), "s": [K, N]})
behind("scaled", [node("Mul", ["w", "s"], ["v"])], {"w": W, "s": np.float32(2)})
behind("concat", [node("Concat", ["a", "b"], ["v"], axis=1)], {"a": W[:, :90], "b": W[:, 90:]})
behind("one of a stack", [node("Gather", ["w", "i"], ["v"])], {"w": ternary(2, K, N), "i": 1})
behind(
    "opset 11 axes",
    [
        node("Unsqueeze", ["w"], ["a"], axes=[0]),
        node("Transpose", ["a"], ["b"], perm=[2, 1, 0]),
        node("Squeeze", ["b"], ["v"], axes=[2]),
    ],
    {"w": W.T},
    opset=11,
)
spelling(
    "split in two",
    [node("Split", ["w"], ["a", "b"], axis=1), matmul("a"), matmul("b", y="z")],
    constants={"w": ternary(K, 64)},
    outputs=["y", "z"],
    weights=2,
)
spelling(
    "also asked for its shape",
    [matmul(y="p"), node("Shape", ["w"], ["s"], start=1), node("Expand", ["p", "s"], ["y"])],
)
spelling("two users", [matmul(), node("Neg", ["x"], ["n"]), matmul(x="n", y="z")], outputs="yz")
spelling("both ways", [matmul(y="h"), node("Transpose", ["w"], ["t"]), matmul("t", "h")])
for opset in (9, 17):
    tied = [node("Gather", ["w", "ids"], ["x"]), node("Transpose", ["w"], ["t"]), matmul("t")]
    spelling(f"tied, opset {opset}", tied, {"ids": IDS}, {"w": W.T}, opset=opset)
spelling(
    "tied the other way",
    [node("Transpose", ["w"], ["t"]), node("Gather", ["t", "ids"], ["x"]), matmul()],
    {"ids": IDS.astype(np.int32)},
)
spelling(
    "tied as two copies",
    [node("Gather", ["table", "ids"], ["x"]), matmul()],
    {"ids": IDS},
    {"w": W, "table": W.T},
)
spelling("columns looked up", [node("Gather", ["w", "ids"], ["y"], axis=1)], {"ids": IDS})

for flag in (False, True):
    branches = {
        "then_branch": branch([matmul(y="t")], "t"),
        "else_branch": branch(
            [matmul(y="a"), matmul("own", "a", "t")], "t", {"own": ternary(N, N, seed=1)}
        ),
    }
    feeds = {"x": X, "flag": np.array(flag)}
    spelling(f"if {flag}", [node("If", ["flag"], ["y"], **branches)], feeds, weights=2)
loop_body = graphs.graph(
    [matmul(x="state", y="next"), node("Identity", ["go"], ["again"])],
    {"i": np.array(0), "go": np.array(True), "state": X},
    outputs=["again", "next"],
)
loop_body.output[0].type.tensor_type.elem_type = TensorProto.BOOL
spelling(
    "loop",
    [node("Loop", ["count", "", "x"], ["y"], body=loop_body)],
    constants={"w": ternary(K, K), "count": 2},
)

scaled_gemm = node("Gemm", ["a", "b"], ["out"])
scaled_gemm.attribute.append(helper.make_attribute_ref("alpha", onnx.AttributeProto.FLOAT))
FUNCTIONS = [
    function("Scaled", "ab", [scaled_gemm], attribute_protos=[helper.make_attribute("alpha", 3.0)]),
    function("Outer", "ab", [node("Scaled", ["a", "b"], ["out"], domain="local")]),
    function(
        "Holder",
        "a",
        [node("Constant", [], ["b"], value=numpy_helper.from_array(W)), matmul("b", "a", "out")],
    ),
]
spelling(
    "functions",
    [
        node("Outer", ["x", "w"], ["y"], domain="local"),
        node("Holder", ["x"], ["z"], domain="local"),
    ],
    {"x": X[0]},
    functions=FUNCTIONS,
    outputs="yz",
    weights=2,
)
spelling(
    "float16",
    [matmul(y="p"), node("Add", ["p", "c"], ["y"])],
    {"x": X.astype(np.float16)},
    {"w": W.astype(np.float16), "c": normal(N, dtype=np.float16)},
    dtype=np.float16,
)
spelling("float16 tied", tied, {"ids": IDS}, {"w": W.T.astype(np.float16)}, dtype=np.float16)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", SPELLINGS)
def test_spelling(name, target, tmp_path):
    original, feeds, weights = SPELLINGS[name]
    before = original.SerializeToString()
    (tmp_path / "model.onnx").write_bytes(before)
    summary = graphs.rewrite(original, target=target, **LOSSLESS)
    from_file = graphs.rewrite(tmp_path, target=target, **LOSSLESS)
    assert from_file["weights"] == summary["weights"]
    assert original.SerializeToString() == before
    assert len(summary["weights"]) == weights
    assert not graphs.large_floats(summary.model)
    if all(output.type.tensor_type.HasField("shape") for output in original.graph.output):
        onnx.checker.check_model(summary.model, full_check=True)
    graphs.assert_runs_alike(original, summary.model, feeds)
    graphs.assert_close(graphs.run(from_file["output"], feeds), graphs.run(original, feeds))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("block_size", [16, 32, 64, 128, "auto", "channel", "tensor"])
@pytest.mark.parametrize("k", [200, 256])
def test_every_format_computes_with_the_quantizers_weights(k, block_size, bits, symmetric, target):
    options = {"block_size": block_size, "bits": bits, "symmetric": symmetric}
    original, feeds = graphs.linear(k, N)
    rewritten = graphs.rewrite(original, target=target, **options).model
    dequantized = onnxq.quantize(normal(k, N), **options).dequantize()
    original.graph.initializer[0].CopyFrom(numpy_helper.from_array(dequantized, "w"))
    graphs.assert_runs_alike(original, rewritten, feeds, 1e-5)


@pytest.mark.parametrize("target", TARGETS)
def test_bfloat16(target):
    narrow = ml_dtypes.bfloat16
    nodes = [
        node("Gather", ["w", "ids"], ["x"]),
        node("Transpose", ["w"], ["t"]),
        matmul("t", y="p"),
        node("Cast", ["p"], ["y"], to=TensorProto.FLOAT),
    ]
    original = graphs.model(nodes, {"ids": IDS}, {"w": W.T.astype(narrow)})
    rewritten = graphs.rewrite(original, target=target, **LOSSLESS).model
    assert not graphs.large_floats(rewritten)
    if target == "qdq":  # ONNX Runtime has no bfloat16 MatMul on the CPU
        results = [ReferenceEvaluator(rewritten).run(None, {"ids": IDS})]
    else:
        results = [graphs.run(rewritten, {"ids": IDS}, library=flag) for flag in (False, True)]
    for result in results:
        graphs.assert_close(result, [W.T[IDS] @ W], 2e-2)


@pytest.mark.parametrize("target", TARGETS)
def test_nodes_with_the_same_name(target):
    nodes = [matmul(y="p", name="same"), matmul("v", "p", name="same")]
    original = graphs.model(nodes, {"x": X}, {"w": W, "v": ternary(N, 32)})
    rewritten = graphs.rewrite(original, target=target, **LOSSLESS).model
    graphs.assert_close(graphs.run(rewritten, {"x": X}), [X @ W @ ternary(N, 32)])


@pytest.mark.parametrize("target", TARGETS)
def test_initializers_listed_as_inputs_below_ir_4(target):
    nodes = [matmul(y="p"), node("Mul", ["p", "gain"], ["y"])]
    constants = {"w": W, "gain": normal(N)}
    original = graphs.model(nodes, {"x": X, **constants}, constants, opset=8)
    original.ir_version = 3
    rewritten = graphs.rewrite(original, target=target, **LOSSLESS).model
    assert [entry.name for entry in rewritten.graph.input] == ["x"]
    assert not graphs.large_floats(rewritten)
    graphs.assert_runs_alike(original, rewritten, {"x": X})


@pytest.mark.parametrize(("first", "second"), list(itertools.product(TARGETS, repeat=2)))
def test_nothing_is_quantized_twice(first, second):
    nodes = [*tied[:2], matmul("t", y="p"), matmul("v", "p", name="last")]
    original = graphs.model(nodes, {"ids": IDS}, {"w": W.T, "v": ternary(N, 64)})
    partly = graphs.rewrite(original, target=first, exclude="node:last", **LOSSLESS)
    assert [entry["name"] for entry in partly["weights"]] == ["w"]
    wholly = graphs.rewrite(partly.model, target=second, **LOSSLESS)
    assert [entry["name"] for entry in wholly["weights"]] == ["v"]
    graphs.assert_runs_alike(original, wholly.model, {"ids": IDS})
    again = graphs.rewrite(wholly.model, target=second)
    assert again["weights"] == [] and again.model == wholly.model


def test_what_stays_float_is_listed_with_its_size_and_reason():
    constants = {
        "experts": ternary(2, K, 16),
        "default": W,
        "small": ternary(K, 4),
        "double": W.astype(np.float64),
        "narrow": ternary(600, 2),
        "shared": W,
        "codes": np.ones((K, N), np.int8),
        "step": np.float32(0.1),
    }
    nodes = [
        *(matmul(name, y=f"y_{name}") for name in ("experts", "default", "small", "shared")),
        node("Cast", ["x"], ["wide"], to=TensorProto.DOUBLE),
        matmul("double", "wide", "y_double"),
        node("Gather", ["narrow", "ids"], ["y_narrow"]),
        node("Add", ["shared", "x"], ["y_sum"]),
        node("Cast", ["codes"], ["levels"], to=TensorProto.FLOAT),
        node("Mul", ["levels", "step"], ["restored"]),
        matmul("restored"),
    ]
    summary = graphs.rewrite(graphs.model(nodes, {"x": X, "ids": IDS, "default": W}, constants))
    assert [entry["name"] for entry in summary["weights"]] == ["shared"]
    expected = {
        "experts": "stacked",
        "default": "overridable",
        "small": "under 1,024",
        "double": "float64",
        "narrow": "not get smaller",
        "shared": "also read in float",
        "step": "already quantized",
    }
    assert [entry["name"] for entry in summary["skipped"]] == list(expected)
    for entry in summary["skipped"]:
        assert expected[entry["name"]] in entry["reason"]
        assert entry["bytes"] == constants[entry["name"]].nbytes
    assert "default" in [entry.name for entry in summary.model.graph.input]

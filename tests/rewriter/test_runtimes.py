"""The output is right at every optimization level, on any provider, and for any input."""

import numpy as np
import onnx
import onnx.inliner
import onnxruntime
import pytest
from onnx import helper

import onnxq
from onnxq.rewriter import rewrite_ready
from onnxq.rewriter.plan import ReadyWeight
from tests import graphs
from tests.graphs import LEVELS, LOSSLESS, TARGETS, node, normal, ternary

FORMATS = [{}, {"bits": 8}, {"block_size": "channel"}, {"block_size": "tensor", "bits": 8}]


@pytest.mark.parametrize("shape", [(2, 3, 256), ("b", "l", 256), None], ids=str)
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("options", FORMATS, ids=str)
@pytest.mark.parametrize("target", TARGETS)
def test_int8_compute_at_every_level(target, options, dtype, shape):
    """The product lies between ops without float16 kernels, where ONNX Runtime would widen it."""
    feeds = {"x": normal(2, 3, 256, dtype=dtype)}
    nodes = [node("Erf", "x", "a"), node("MatMul", "aw", "p"), node("Erf", "p", "y")]
    weight = {"w": normal(256, 48, dtype=dtype) / 32}
    original = with_free_shapes(graphs.model(nodes, feeds, weight, dtype=dtype))
    original.graph.input[0].CopyFrom(graphs.declare("x", feeds["x"], shape))
    rewritten = graphs.rewrite(original, target=target, compute="int8", **options).model
    graphs.assert_runs_alike(original, rewritten, feeds, 0.2, LEVELS, exact=False)
    unfolded = onnxruntime.InferenceSession(
        rewritten.SerializeToString(), disabled_optimizers=["ConstantFolding"]
    )
    graphs.assert_close(unfolded.run(None, feeds), graphs.run(original, feeds), 0.2)


@pytest.mark.parametrize("target", TARGETS)
def test_a_llama_at_every_level(tied_llama, target, tmp_path):
    feeds = {"input_ids": np.random.default_rng(0).integers(0, 256, (2, 9))}
    rewritten = graphs.rewrite(tied_llama, tmp_path, target=target, compute="int8").model
    graphs.assert_runs_alike(rewritten, rewritten, feeds, 0.05, LEVELS, exact=False)


@pytest.mark.parametrize("options", [*FORMATS, {"bits": 8, "block_size": "channel"}], ids=str)
@pytest.mark.parametrize("spelling", ["MatMul", "Gemm", "transposed"])
@pytest.mark.parametrize("sites", ["weights", "weights,linear_in"])
def test_qdq_loads_with_a_product_in_a_branch(sites, spelling, options):
    product = {
        "MatMul": node("MatMul", "xw", "t"),
        "Gemm": node("Gemm", "xw", "t"),
        "transposed": node("Gemm", "xw", "t", transB=1),
    }[spelling]
    shared = graphs.graph([product], outputs="t")
    own = graphs.graph([node("MatMul", "xv", "t")], constants={"v": normal(64, 64)}, outputs="t")
    feeds = {"x": normal(3, 64), "flag": np.array(True)}
    choice = node("If", ["flag"], "y", then_branch=shared, else_branch=own)
    original = graphs.model([choice], feeds, {"w": ternary(64, 64)})
    rewritten = graphs.rewrite(original, target="qdq", sites=sites, **LOSSLESS, **options).model
    graphs.assert_runs_alike(original, rewritten, feeds, 0.02, LEVELS, exact=False)


def with_free_shapes(proto):
    for port in (*proto.graph.input, *proto.graph.output):
        port.type.tensor_type.ClearField("shape")
    return proto


@pytest.mark.parametrize("sites", ["weights", "weights,linear_in"])
@pytest.mark.parametrize("target", TARGETS)
def test_indices_of_any_shape(target, sites):
    nodes = [node("Gather", ["e", "ids"], "x"), node("MatMul", "xw", "y")]
    constants = {"e": ternary(50, 96), "w": ternary(96, 40)}
    original = with_free_shapes(graphs.model(nodes, {"ids": np.array([1])}, constants))
    rewritten = graphs.rewrite(original, target=target, sites=sites, **LOSSLESS).model
    for shape in [(), (0,), (2, 0), (0, 3), (1, 2, 1, 3)]:
        ids = np.random.default_rng(0).integers(-50, 50, shape)
        graphs.assert_runs_alike(original, rewritten, {"ids": ids}, levels=[LEVELS[0], LEVELS[-1]])


@pytest.mark.parametrize("group", ["token", "tensor", 16])
@pytest.mark.parametrize("target", TARGETS)
def test_empty_activations_can_be_rounded(target, group):
    original = with_free_shapes(graphs.model([node("Neg", "x", "y")], {"x": normal(1)}, {}))
    rewritten = graphs.rewrite(original, target=target, sites="tensor:x", act_group=group).model
    for shape in [(0, 40), (2, 0, 40), (0,), (3, 0)]:
        graphs.assert_runs_alike(original, rewritten, {"x": normal(*shape)})


@pytest.mark.parametrize(("rows", "skipped_rows"), [((2, 5), (1, 5)), ((1, 5), (2, 1))])
def test_a_residual_that_broadcasts_only_at_run_time(rows, skipped_rows):
    product = node("MatMul", "xw", "p")
    product.metadata_props.add(key="onnxq.site", value="mlp_down")
    feeds = {"x": normal(*rows, 64), "r": normal(*skipped_rows, 64)}
    original = graphs.model([product, node("Add", "pr", "y")], feeds, {"w": ternary(64, 64)})
    for port in (*original.graph.input, *original.graph.output):
        port.CopyFrom(graphs.declare(port.name, feeds["x"], ["batch", "length", 64]))
    summary = graphs.rewrite(original, **LOSSLESS)
    graphs.assert_runs_alike(original, summary.model, feeds)


def table_inputs(proto, feeds):
    """What reaches the model's GatherBlockQuantized, and that node's attributes."""
    proto = onnx.inliner.inline_local_functions(proto)
    (gather,) = (n for n in proto.graph.node if n.op_type == "GatherBlockQuantized")
    codes, _, scales, zeros = gather.input
    proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in (codes, scales, zeros))
    attributes = {a.name: helper.get_attribute_value(a) for a in gather.attribute}
    return *graphs.run(proto, feeds)[1:], attributes["bits"], attributes["block_size"]


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize(("bits", "block_size"), [(4, 32), (4, 16), (4, "channel"), (8, 32)])
@pytest.mark.parametrize("k", [32, 70, 96, 128])
@pytest.mark.parametrize("target", ["onnxq", "ort"])
def test_a_table_reads_alike_without_row_padding(target, k, bits, block_size, symmetric, tmp_path):
    """ONNX Runtime's CUDA kernel finds a value's scale and zero from its flat index alone."""
    table, feeds = normal(41, k), {"ids": np.arange(41)}
    original = graphs.model([node("Gather", ["e", "ids"], "y")], feeds, {"e": table})
    recipe = tmp_path / "recipe.toml"
    recipe.write_text(f'[[rule]]\nsites = "embed"\nbits = {bits}')
    options = {"block_size": block_size, "symmetric": symmetric}
    rewritten = graphs.rewrite(original, target=target, recipe=recipe, **options).model
    expected = onnxq.quantize(table, bits=bits, axis=1, **options).dequantize()
    np.testing.assert_array_equal(graphs.run(rewritten, feeds)[0], expected)

    codes, scales, zeros, bits, size = table_inputs(rewritten, feeds)

    def values(packed):
        parts = [packed & 15, packed >> 4] if bits == 4 else [packed]
        return np.stack(parts, axis=-1).reshape(-1).astype(np.float32)

    blocks = np.arange(len(values(codes))) // size
    flat = (values(codes) - values(zeros)[blocks]) * scales.reshape(-1)[blocks]
    np.testing.assert_array_equal(flat.reshape(41, -1)[:, :k], expected)


@pytest.mark.parametrize(
    "options", [{"symmetric": True}, {"symmetric": False}, {"bits": 8}], ids=str
)
def test_float16_weights_near_the_limit_stay_finite(options):
    weight = np.clip(normal(64, 32) * 4e4, -65504, 65504).astype(np.float16)
    feeds = {"x": (normal(3, 64) / 100).astype(np.float16)}
    original = graphs.model([node("MatMul", "xw", "y")], feeds, {"w": weight}, dtype=np.float16)
    assert np.abs(onnxq.quantize(weight, **options).dequantize()).max() <= 65504
    for target in TARGETS:
        rewritten = graphs.rewrite(original, target=target, **options).model
        graphs.assert_runs_alike(original, rewritten, feeds, 0.2, [LEVELS[0], LEVELS[-1]])


@pytest.mark.parametrize(("scale", "stored"), [(4364, np.float16), (-4368, np.float32)])
def test_float16_scales_keep_every_level_within_float16(scale, stored, tmp_path):
    """CUDA kernels multiply such scales out in float16, whatever the model's type."""
    values = np.tile(np.float32([[0], [15 * abs(scale)]]), (32, 48))
    assert onnxq.quantize(values, method="rtn").scales.dtype == stored

    scales = np.full((48, 2), scale, np.float16)
    weight = onnxq.QuantizedWeight(np.ones((48, 64), np.uint8), scales, None, 4, 32, 64)
    ready = {"w": ReadyWeight(4, 32, True, lambda: weight)}
    proto = rewrite_ready(graphs.linear()[0], tmp_path, ready).model
    (written,) = (t for t in proto.graph.initializer if t.name == proto.graph.node[0].input[2])
    assert onnx.numpy_helper.to_array(written).dtype == stored

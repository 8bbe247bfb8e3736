"""A file that is wrong is mended, or else never written."""

import numpy as np
import onnx
import pytest
from onnx import helper

import onnxq
from onnxq import cli
from onnxq.errors import CheckFailed
from onnxq.rewriter import emitting
from onnxq.running.probing import graph_runner
from tests import graphs
from tests.graphs import normal, parsed

pytestmark = pytest.mark.usefixtures("checked")

CHAIN = """(float[n, 64] x) => (float[n, 64] y) {
    a = MatMul(x, u) r = Tanh(a) s = Mul(r, gains) b = MatMul(s, v) t = Tanh(b)
    y = MatMul(t, w) }"""


def chain(gains=None, **weights):
    gains = np.ones(64, np.float32) if gains is None else gains
    return parsed(CHAIN, gains=gains, **dict.fromkeys("uvw", (64, 64)) | weights)


def attention_model(offset):
    """A bias on the keys adds the same to all of a query's scores, so it changes no result."""
    model = parsed(
        """(int64[b, t] input_ids, float[b, 2, p, 32] past_key, float[b, 2, p, 32] past_value)
        => (float[b, t, 64] logits,
            float[b, 2, s, 32] present_key, float[b, 2, s, 32] present_value)
        { x = Gather(table, input_ids) q = MatMul(x, wq) c = MatMul(x, wk) v = MatMul(x, wv)
          k = Add(c, bias)
          mixed, present_key, present_value = Attention<is_causal = 1, q_num_heads = 2,
              kv_num_heads = 2>(q, k, v, , past_key, past_value)
          logits = MatMul(mixed, head) }""",
        table=normal(64, 64),
        bias=np.float32(offset) * (np.arange(64) % 32 == 0),
        **dict.fromkeys(("wq", "wk", "wv", "head"), (64, 64)),
    )
    model.opset_import[0].version = 23
    return model


def error(model, rewritten, feeds):
    expected, actual = (graphs.run(each, feeds, library=True)[0] for each in (model, rewritten))
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def plant(monkeypatch, damage):
    """Make every rewrite's passes end in `damage(graph)`, as a bug in one of them would."""
    real = emitting.apply_plan

    def damaged(*arguments):
        proto = real(*arguments)
        damage(proto.graph)
        return proto

    monkeypatch.setattr(emitting, "apply_plan", damaged)


def after(graph, name, op, **attributes):
    """Put a node between the tensor `name` and its readers."""
    index, maker = next((i, node) for i, node in enumerate(graph.node) if name in node.output)
    maker.output[list(maker.output).index(name)] = f"{name}.sound"
    inputs = [f"{name}.sound"] * (2 if op == "Concat" else 1)
    graph.node.insert(index + 1, helper.make_node(op, inputs, [name], **attributes))


def negate_attention(graph):
    for name in [node.output[0] for node in graph.node if node.op_type == "Attention"]:
        after(graph, name, "Neg")


@pytest.mark.parametrize("options", [{}, {"bits": 4}, {"bits": 2}, {"bits": 8}], ids=str)
def test_a_wrong_fusion_is_undone_whatever_the_width(llama, monkeypatch, options):
    plant(monkeypatch, negate_attention)
    with pytest.warns(onnxq.OnnxqWarning) as said:
        summary = onnxq.rewrite(onnx.load(llama), **options)
    assert "so onnxq left attention unfused" in str(said[0].message)
    assert summary["check"]["retreats"] == ["left attention unfused"]
    assert "Attention" not in graphs.ops(summary.model) and summary["fusions"]["gate"]


@pytest.mark.parametrize("target", ["onnxq", "ort"])
@pytest.mark.parametrize("in_pieces", [False, True])
def test_only_the_matmul_with_a_huge_channel_gets_float_compute(
    target, in_pieces, monkeypatch, tmp_path
):
    if in_pieces:
        monkeypatch.setattr(graph_runner, "_MOST_WHOLE_BYTES", 0)
        monkeypatch.setattr(graph_runner, "_PIECE_BYTES", 1024)
    gains, v = np.ones(64, np.float32), normal(64, 64) / 8
    gains[::32], v[::32] = 3000, 0
    model = chain(gains, v=v)
    onnx.save(model, tmp_path / "m.onnx")
    with pytest.warns(onnxq.OnnxqWarning, match="float compute for 'v'"):
        summary = onnxq.rewrite(tmp_path / "m.onnx", target=target, bits=8, symmetric=True)
    assert [w["compute"] for w in summary["weights"]] == ["int8", "float", "int8"]
    assert error(model, summary.model, {"x": normal(50, 64)}) < 0.03
    assert {file.name for file in tmp_path.iterdir()} == {
        "m.onnx",
        "m.int4.onnx",
        "m.int4.onnx.data",
    }


@pytest.mark.parametrize("target", graphs.TARGETS)
def test_a_weight_that_no_width_can_hold_stays_in_float(target):
    gains, v = np.ones(64, np.float32), normal(64, 64) / 8
    gains[::32], v[::32] = 0, 1e4  # rows that meet only zeros, and drown the rest of their blocks
    model = chain(gains, v=v)
    with pytest.warns(onnxq.OnnxqWarning, match="left in float 'v'"):
        summary = onnxq.rewrite(model, target=target)
    assert [weight["name"] for weight in summary["weights"]] == ["u", "w"]
    assert error(model, summary.model, {"x": normal(50, 64)}) < 0.15


@pytest.mark.parametrize(("offset", "kept"), [(0, "FLOAT16"), (1e5, "FLOAT")])
@pytest.mark.filterwarnings("ignore::onnxq.OnnxqWarning")
def test_a_narrow_cache_is_kept_only_if_cached_steps_agree(offset, kept):
    summary = onnxq.rewrite(attention_model(offset), cache="float16", bits=8)
    past = summary.model.graph.input[1].type.tensor_type.elem_type
    assert onnx.TensorProto.DataType.Name(past) == kept
    assert summary["check"]["retreats"] == ["kept the KV cache's type"] * bool(offset)


@pytest.mark.parametrize(
    ("op", "attributes", "cause"),
    [
        ("Sqrt", {}, "gives NaN or infinity in 'y'"),
        ("Neg", {}, "is far off"),
        ("Concat", {"axis": 0}, "changes the shape of 'y'"),
        ("NoSuchOp", {}, "cannot load"),
    ],
)
def test_if_nothing_helps_the_old_output_stays(
    op, attributes, cause, monkeypatch, tmp_path, capsys
):
    onnx.save(chain(), tmp_path / "m.onnx")
    onnxq.rewrite(tmp_path / "m.onnx")
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    plant(monkeypatch, lambda graph: after(graph, "y", op, **attributes))
    with pytest.raises(SystemExit) as exit:
        cli.main(["rewrite", str(tmp_path / "m.onnx"), "--bits", "4"])
    assert exit.value.code == 1 and cause in capsys.readouterr().err
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before
    with pytest.raises(CheckFailed, match=cause):
        onnxq.rewrite(chain())


def test_two_bits_are_obeyed_and_their_loss_is_reported():
    model = chain()
    with pytest.warns(onnxq.OnnxqWarning, match="what the chosen formats lose"):
        summary = onnxq.rewrite(model, bits=2)
    check = summary["check"]
    assert {weight["bits"] for weight in summary["weights"]} == {2} and not check["retreats"]
    actual = error(model, summary.model, {"x": normal(200, 64)})
    assert check["relative_error"] == pytest.approx(actual, rel=0.15) and not check["meets_floor"]
    assert "floor" in summary["advice"][0]


def test_a_shape_that_follows_the_values_is_no_fault():
    model = parsed(
        """(float[n, 64] x) => (float[m] y) {
        a = MatMul(x, w) b = Reshape(a, flat) c = Greater(b, zero) y = Compress(b, c) }""",
        w=(64, 1024),
        flat=np.int64([-1]),
        zero=np.float32(0),
    )
    summary = onnxq.rewrite(model)
    assert not summary["check"]["checked"] and "Compress" in summary["check"]["reason"]
    assert [weight["bits"] for weight in summary["weights"]] == [6]


NOISY = """(float[n, 64] x) => (float[n, 64] y, float[n, 64] z) {{ {} y = MatMul(z, w) }}"""


@pytest.mark.parametrize(
    "noise",
    [
        "n = RandomNormalLike(x) z = Add(x, n)",
        "n = RandomUniformLike<low = -2.0, high = 2.0, seed = 3.0>(x) z = Mul(x, n)",
        "p = Sigmoid(x) n = Bernoulli(p) z = Mul(x, n)",
        "z = Dropout(x, half, yes)",
    ],
)
def test_both_sides_draw_the_same_numbers(noise, tmp_path):
    w = normal(64, 64) / 8
    model = parsed(NOISY.format(noise), w=w, half=np.float32(0.5), yes=np.array(True))
    np.savez(tmp_path / "data.npz", x=normal(2048, 64))
    for calibration in (None, tmp_path / "data.npz"):
        summary = onnxq.rewrite(model, calibration=calibration)
        assert summary["check"]["relative_error"] < 0.1 and not summary["check"]["retreats"]
        y, z = graphs.run(summary.model, {"x": normal(256, 64, seed=1)}, library=True)
        graphs.assert_close([y], [z @ w], 0.1)


def test_a_jump_excuses_no_nan(monkeypatch):
    text = "(float[n, 64] x) => (float[n, 4] y) { a = MatMul(x, w) y, i = TopK<largest = 0>(a, k) }"
    plant(monkeypatch, lambda graph: after(graph, "y", "Sqrt"))
    with pytest.raises(CheckFailed, match="NaN"):
        onnxq.rewrite(parsed(text, w=(64, 64), k=np.int64([4])))

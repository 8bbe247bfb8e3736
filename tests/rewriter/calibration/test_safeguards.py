"""Calibration on data and models that could make it do harm."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto

import onnxq
from onnxq import InputError, OnnxqWarning
from onnxq.graph import load
from onnxq.rewriter.calibration import load_samples, solving
from onnxq.running.probing import sessions as opening
from tests.graphs import parsed, square_product
from tests.samples import correlated

pytestmark = pytest.mark.filterwarnings("error::onnxq.OnnxqWarning")

RANDOM = np.random.default_rng(0)
SENTENCE = RANDOM.integers(256, size=20)
DEGENERATE = {
    "one token": np.zeros((16, 128), int),
    "three tokens in any order": RANDOM.integers(3, size=(16, 128)),
    "one sentence": np.tile(SENTENCE, (16, 6)),
    "unmarked padding": np.pad(RANDOM.integers(256, size=(16, 8)), ((0, 0), (0, 120))),
}


def calibrated(model, folder, arrays, **options):
    np.savez(folder / "data.npz", **arrays)
    return onnxq.rewrite(model, calibration=folder / "data.npz", **options).model


def errors(model, candidate, **options):
    """Without calibration, and with it."""
    pair = onnxq.rewrite(model).model, candidate
    return [onnxq.compare(model, each, **options)["relative_error"] for each in pair]


@pytest.mark.parametrize("ids", DEGENERATE.values(), ids=DEGENERATE)
def test_repetitive_tokens_do_no_harm_and_are_named(tmp_path, ids):
    model = parsed(
        """(int64[b, t] input_ids) => (float[b, t, 256] logits) {
            h = Gather(table, input_ids) a = MatMul(h, up) r = Relu(a)
            logits = MatMul(r, head) }""",
        table=(256, 64),
        up=(64, 128),
        head=(128, 256),
    )
    with pytest.warns(OnnxqWarning, match="so repetitive that they count as"):
        candidate = calibrated(model, tmp_path, {"input_ids": ids})
    before, after = errors(model, candidate)
    assert after <= 1.01 * before


def test_a_few_examples_over_and_over_do_no_harm(tmp_path):
    with pytest.warns(OnnxqWarning, match="they count as 5,.*'w' stayed uncalibrated"):
        candidate = calibrated(square_product(), tmp_path, {"x": np.tile(correlated(5), (200, 1))})
    before, after = errors(square_product(), candidate)
    assert after == before


def test_nothing_but_padding_is_refused(llama, tmp_path):
    arrays = {"input_ids": np.ones((4, 8), int), "attention_mask": np.zeros((4, 8), int)}
    with pytest.raises(InputError, match="all padding"):
        calibrated(llama, tmp_path, arrays, output=tmp_path / "out.onnx")


def test_a_fit_that_loses_on_held_out_rows_is_dropped(tmp_path, monkeypatch):
    real = solving.gptq
    monkeypatch.setattr(solving, "gptq", lambda rows, *rest: real(1.2 * rows, *rest))
    with pytest.warns(OnnxqWarning, match="'w' stayed uncalibrated, which did better"):
        candidate = calibrated(square_product(), tmp_path, {"x": correlated(600)})
    before, after = errors(square_product(), candidate)
    assert after == before


@pytest.mark.parametrize("target", ["onnxq", "ort"])
def test_channel_scales_never_enlarge_a_float16_input(tmp_path, target):
    weight = RANDOM.standard_normal((64, 64)) * 1e-3
    weight[1::8] *= 8
    text = "(float16[n, 64] x) => (float16[n, 64] y) { y = MatMul(x, w) }"
    model = parsed(text, w=weight.astype(np.float16))
    x = (RANDOM.standard_normal((600, 64)) * 6000).astype(np.float16)
    candidate = calibrated(model, tmp_path, {"x": x}, target=target)
    # Larger than any value that calibration saw.
    before, after = errors(model, candidate, inputs={"x": np.sign(x) * 65000})
    assert after < before


def test_channel_scales_can_be_turned_off(tmp_path):
    x = RANDOM.standard_normal((600, 64)) * np.tile([40, *[1] * 15], 4)
    for wanted in (True, False):
        model = calibrated(
            square_product(), tmp_path, {"x": x}, target="ort", channel_scales=wanted
        )
        assert ("Mul" in [node.op_type for node in model.graph.node]) == wanted


@pytest.mark.parametrize("options", [{}, {"max_size": "9kB"}])
def test_a_bfloat16_model_calibrates(tmp_path, options):
    model = parsed(
        f"""(bfloat16[n, 64] x) => (float[n, 64] y) {{ a = MatMul(x, v) r = Tanh(a)
            b = MatMul(r, w) y = Cast<to={TensorProto.FLOAT}>(b) }}""",
        **{
            name: (RANDOM.standard_normal((64, 64)) / 8).astype(ml_dtypes.bfloat16) for name in "vw"
        },
    )
    candidate = calibrated(model, tmp_path, {"x": correlated(600)}, **options)
    before, after = errors(model, candidate, inputs={"x": correlated(100, seed=1)})
    assert after < 0.7 * before


def test_a_piece_too_large_for_one_proto_gives_the_same_result(tmp_path, monkeypatch):
    text = "(float[n, 64] x) => (float[n, 64] y) { h = MatMul(x, v) y = MatMul(h, w) }"
    model, arrays = parsed(text, v=(64, 64), w=(64, 64)), {"x": correlated(600)}
    expected = calibrated(model, tmp_path, arrays, sites="weight:w")
    monkeypatch.setattr(opening, "_MOST_INLINE_BYTES", 1000)
    monkeypatch.setattr(opening.tempfile, "tempdir", str(tmp_path))
    assert calibrated(model, tmp_path, arrays, sites="weight:w") == expected
    assert not list(tmp_path.glob("onnxq-*"))


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_large_npz_is_sampled_throughout_and_never_held_whole(tmp_path, save):
    rows = np.arange(400_000, dtype=np.float32)
    save(tmp_path / "data.npz", x=np.broadcast_to(rows[:, None], (len(rows), 64)))
    model = load(square_product())
    tracemalloc.start()
    samples = load_samples(model, tmp_path / "data.npz")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    chosen = np.concatenate([sample["x"][:, 0] for sample in samples])
    assert len(set(chosen)) == 16384 and 0.3 < np.mean(chosen > 200_000) < 0.7
    assert peak < 0.6 * rows.nbytes * 64

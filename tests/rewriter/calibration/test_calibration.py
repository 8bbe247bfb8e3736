import json

import numpy as np
import pytest

import onnxq
from onnxq.analysis.weights import find_weights
from onnxq.graph import load
from onnxq.rewriter.calibration import (
    activation_ranges,
    choose_formats,
    load_samples,
    own_text,
)
from onnxq.rewriter.calibration import samples as sampling
from onnxq.rewriter.calibration.incremental import IncrementalModel
from onnxq.rewriter.calibration.stages import find_stages
from onnxq.rewriter.journal import Journal
from tests.graphs import bigram, parsed, square_product
from tests.samples import correlated, prose

pytestmark = pytest.mark.filterwarnings("error::onnxq.OnnxqWarning", "ignore:TensorRT")


def calibrated(model, folder, arrays, **options):
    np.savez(folder / "data.npz", **arrays)
    return onnxq.rewrite(model, calibration=folder / "data.npz", **options)


def kl(llama, text, name, **options):
    path = onnxq.rewrite(llama, llama.with_name(name), **options)["output"]
    return onnxq.compare(llama, path, text=text)["kl"]


@pytest.mark.parametrize("target", ["onnxq", "ort", "qdq"])
def test_text_calibration_cuts_the_divergence(llama, texts, target):
    train, test = texts
    plain = kl(llama, test, "plain.onnx", target=target)
    assert kl(llama, test, "text.onnx", target=target, calibration=train, blend=False) < 0.2 * plain


def test_blending_keeps_the_gain_on_other_text(llama, texts, tmp_path):
    (other := tmp_path / "other.txt").write_text("".join(map(chr, range(33, 2000))), "utf-8")
    losses = {}
    for blend in (None, False):
        summary = onnxq.rewrite(llama, tmp_path / "out.onnx", calibration=texts[0], blend=blend)
        assert any("own text" in step for step in summary["steps"]) == (blend is None)
        losses[blend] = [
            onnxq.compare(llama, summary["output"], text=t, windows=2)["kl"]
            for t in (texts[1], other)
        ]
    assert losses[None][1] < 0.8 * losses[False][1]
    assert losses[None][0] < 0.3 * losses[None][1]


def test_a_large_model_blends_only_when_asked(llama, texts, monkeypatch):
    monkeypatch.setattr(sampling, "_MOST_WEIGHTS_TO_BLEND", 1000)
    monkeypatch.setattr(sampling, "sample_tokens", lambda *_: np.full(600, 7))
    alone, journal = load_samples(load(llama), texts[0], blend=False), Journal()
    assert len(load_samples(load(llama), texts[0], journal=journal)) == len(alone)
    assert journal.steps[0].startswith("--blend would")
    assert len(load_samples(load(llama), texts[0], blend=True)) == len(alone) + 2


def test_jsonl_records_may_differ_in_length(llama, texts, tmp_path):
    records = (json.dumps({"text": prose(1 + seed % 5, seed)}) for seed in range(2, 22))
    (tmp_path / "a.jsonl").write_text("\n".join(records))
    plain = kl(llama, texts[1], "plain.onnx")
    assert (
        kl(llama, texts[1], "jsonl.onnx", calibration=tmp_path / "a.jsonl", blend=False)
        < 0.3 * plain
    )


def test_a_messy_file_gives_the_same_model(llama, texts, tmp_path):
    (tmp_path / "messy.txt").write_text(texts[0].read_text().replace("\n", "\r\n\r\n"), "utf-16")
    for name, source in (("a.onnx", texts[0]), ("b.onnx", tmp_path / "messy.txt")):
        onnxq.rewrite(llama, tmp_path / name, calibration=source, blend=False)
    assert onnxq.compare(tmp_path / "a.onnx", tmp_path / "b.onnx")["max_error"] == 0


SPELLINGS = {
    "gemm": "y = Gemm<transB=1, alpha=2.0>(x, w)",
    "transposed input": "t = Transpose(x) y = Gemm<transA=1>(t, w)",
    "weight first": "t = Transpose(x) p = MatMul(w, t) y = Transpose(p)",
    "transposed weight": "t = Transpose(w) y = MatMul(x, t)",
    "shared weight": "a = MatMul(x, w) n = Neg(x) b = MatMul(n, w) y = Sub(a, b)",
    "broadcast residual": "m = ReduceMean(x) p = MatMul(x, w) y = Add(p, m)",
    "sequence across a cut": """s = SequenceConstruct(x) p = MatMul(x, w) e = SequenceAt(s, zero)
        q = MatMul(e, v) y = Add(p, q)""",
    "subgraph before": """r = If(yes) <then_branch = a () => (float[n, 64] o) { o = Neg(x) },
        else_branch = b () => (float[n, 64] o2) { o2 = Abs(x) }> y = MatMul(r, w)""",
}


@pytest.mark.parametrize("body", SPELLINGS.values(), ids=SPELLINGS)
def test_any_graph_calibrates_on_arrays(tmp_path, body):
    constants = {"w": (64, 64), "v": (64, 64), "zero": 0, "yes": True}
    model = parsed(f"(float[n, 64] x) => (float[n, 64] y) {{ {body} }}", **constants)
    candidates = onnxq.rewrite(model), calibrated(model, tmp_path, {"x": correlated(600)})
    unseen = {"x": correlated(100, seed=1)}
    before, after = (
        onnxq.compare(model, c.model, inputs=unseen)["relative_error"] for c in candidates
    )
    assert after < 0.6 * before


def test_padding_is_not_calibrated_on(llama, tmp_path):
    ids = np.random.default_rng(0).integers(32, size=(16, 96))
    mask = np.broadcast_to(np.arange(96) < 64, ids.shape)
    for name, padding in (("a.onnx", 0), ("b.onnx", 77)):
        arrays = {"input_ids": np.where(mask, ids, padding), "attention_mask": mask}
        calibrated(llama, tmp_path, arrays, output=tmp_path / name)
    assert onnxq.compare(tmp_path / "a.onnx", tmp_path / "b.onnx")["max_error"] == 0


def test_outlier_channels_get_scales_that_the_graph_applies(tmp_path):
    x = np.random.default_rng(0).standard_normal((600, 64)) * np.tile([40, *[1] * 15], 4)
    model = square_product()
    candidates = onnxq.rewrite(model).model, calibrated(model, tmp_path, {"x": x}).model
    assert [node.op_type for node in candidates[1].graph.node] == ["QuantMatMul"]
    before, after = (onnxq.compare(model, c, inputs={"x": x})["relative_error"] for c in candidates)
    assert after < 0.5 * before


def test_the_layers_that_write_the_residual_stream_are_found(llama):
    model = load(llama)
    stages = find_stages(model, (use for weight in find_weights(model) for use in weight.uses))
    block = [(3, False), (1, True), (2, False), (1, True)]
    assert [(len(s.uses), s.residual is not None) for s in stages] == [*block, *block, (1, False)]


def test_a_weight_in_a_subgraph_falls_back_with_a_warning(tmp_path):
    model = parsed(
        """(float[n, 64] x) => (float[n, 64] y) { h = MatMul(x, v)
            y = If(yes) <then_branch = a () => (float[n, 64] o) { o = MatMul(h, w) },
                         else_branch = b () => (float[n, 64] p) { p = Abs(h) }> }""",
        w=(64, 64),
        v=(64, 64),
        yes=True,
    )
    with pytest.warns(onnxq.OnnxqWarning, match="'w' cannot be calibrated .inside a subgraph"):
        candidate = calibrated(model, tmp_path, {"x": correlated(600)}).model
    assert onnxq.compare(model, candidate)["cosine"] > 0.98


def test_too_little_data_says_how_much_is_wanted_and_still_works(tmp_path):
    with pytest.warns(onnxq.OnnxqWarning, match="2 tokens .* At least 256"):
        candidate = calibrated(square_product(), tmp_path, {"x": correlated(2)}).model
    assert onnxq.compare(square_product(), candidate)["relative_error"] < 0.12


def test_unusable_sources_are_refused(llama, tmp_path):
    (tmp_path / "blank.txt").write_text("\n \n")
    for model, source, message in (
        (llama, tmp_path / "blank.txt", "holds no text"),
        (llama, tmp_path / "absent.txt", "no such calibration file"),
        (square_product(), "self", "text cannot supply"),
        (bigram(np.ones((256, 9))), "self", "only a causal language model"),
        (bigram(np.eye(9)), __file__, "needs --tokenizer"),
    ):
        with pytest.raises(onnxq.InputError, match=message):
            load_samples(load(model), source)
    with pytest.raises(onnxq.InputError, match="'x' reaches NaN or infinity"):
        calibrated(square_product(), tmp_path, {"x": np.full((9, 64), np.inf)})


def test_activation_ranges_cover_every_sample():
    text = "(float[n, 2] x) => (float[n, 2] y) { r = Relu(x) y = Neg(r) }"
    model = load(parsed(text))
    x, r, y = model.graph.inputs[0], *(node.outputs[0] for node in model.graph.nodes)
    samples = [{"x": np.array([[1.0, -7.0]])}, {"x": np.array([[5.0, 2.0]])}]
    assert activation_ranges(model, [y, x, r], samples) == {x: (-7, 5), r: (0, 5), y: (-5, 0)}


def test_stepping_without_a_cache_gives_the_graphs_own_logits(llama):
    ids = np.random.default_rng(0).integers(256, size=(3, 9))
    incremental, history = IncrementalModel(load(llama), "logits"), {}
    steps = [incremental.step(ids[:, : at + 1], at, history) for at in range(9)]
    (expected,) = onnxq.session(llama).run(None, {"input_ids": ids})
    np.testing.assert_allclose(np.stack(steps, axis=1), expected, atol=1e-4)
    assert len(history) == 4  # keys and values only


# Each of these predicts the sum of the tokens so far, plus one, modulo 32.
SUMMING = """ sums = CumSum(all, one) next = Add(sums, one) wrapped = Mod(next, size)
    hot = Gather(eye, wrapped) logits = MatMul(hot, sure) }"""
SAMPLERS = {
    "plain": "(int64[b, t] input_ids) => (float[b, t, 32] logits) { all = Identity(input_ids)",
    "fixed": "(int64[4, 16] input_ids) => (float[4, 16, 32] logits) { all = Identity(input_ids)",
    "cached": """(int64[b, t] input_ids, int64[b, p] "past.0") =>
        (float[b, u, 32] logits, int64[b, u] "present.0") {
        all = Concat<axis=1>("past.0", input_ids) "present.0" = Identity(all)""",
}


@pytest.mark.parametrize("start", SAMPLERS.values(), ids=SAMPLERS)
def test_sampled_text_follows_the_model_and_the_seed(start, monkeypatch):
    monkeypatch.setattr(sampling, "_SAMPLED_TOKENS", 100)
    monkeypatch.setattr(own_text, "_CACHED_LENGTH", 16)
    monkeypatch.setattr(own_text, "_INCREMENTAL_LENGTH", 16)
    eye = np.eye(32, dtype=np.float32)
    model = load(parsed(start + SUMMING, one=1, size=32, eye=eye, sure=50 * eye))

    def sampled(seed):
        samples = load_samples(model, "self", seed=seed)
        return np.concatenate([sample["input_ids"].ravel() for sample in samples]).reshape(-1, 16)

    ids = sampled(0)
    assert (ids[:, 1:] == (ids.cumsum(axis=1)[:, :-1] + 1) % 32).all()
    assert len(set(ids[:, 0])) > 4
    assert (sampled(0) == ids).all()
    assert (sampled(1) != ids).any()


@pytest.mark.parametrize("seed", range(3))
def test_self_calibration_cuts_the_divergence(seed, monkeypatch):
    """The table's channels go together. A random Llama's hardly do, so it has little to gain."""
    monkeypatch.setattr(sampling, "_SAMPLED_TOKENS", 1500)
    table = correlated(256)
    model = parsed(
        """(int64[b, t] input_ids) => (float[b, t, 256] logits) {
            h = Gather(table, input_ids) a = MatMul(h, up) logits = MatMul(a, head) }""",
        table=(table / table.std()).astype(np.float32),
        up=(64, 64),
        head=(64, 256),
    )
    candidates = onnxq.rewrite(model), onnxq.rewrite(model, calibration="self", seed=seed)
    plain, calibrated = (onnxq.compare(model, c.model, windows=1)["kl"] for c in candidates)
    assert calibrated < 0.5 * plain


def test_a_budget_goes_to_the_weight_that_the_output_depends_on(tmp_path):
    model = parsed(
        """(float[n, 64] x) => (float[n, 256] y) {
            a = MatMul(x, faint) r = Neg(x) b = MatMul(r, loud)
            c = Mul(a, small) y = Sub(b, c) }""",
        faint=(64, 256),
        loud=(64, 256),
        small=np.float32(0.001),
    )
    arrays = {"x": correlated(600).reshape(10, 60, 64)}
    summary = calibrated(model, tmp_path, arrays, output=tmp_path / "m.onnx", max_size=32_500)
    bits = {entry["name"]: entry["format"][0] for entry in summary["weights"]}
    assert bits == {"faint": "4", "loud": "8"}
    assert summary["output_bytes"] <= 31_000


@pytest.mark.parametrize(("budget", "expected"), [(20, "ss"), (26, "sm"), (30, "ls"), (99, "ll")])
def test_the_knapsack_takes_the_best_upgrades_that_fit(budget, expected):
    losses = {"a": {"s": 9, "m": 8.9, "l": 0}, "b": {"s": 2, "m": 1, "l": 0.5}}
    chosen = choose_formats(losses, budget, lambda _, format: {"s": 10, "m": 15, "l": 20}[format])
    assert chosen["a"] + chosen["b"] == expected

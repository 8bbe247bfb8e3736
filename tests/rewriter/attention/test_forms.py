"""Fused attention against the float model, over generated spellings."""

from dataclasses import replace

import numpy as np
import onnx
import pytest

from tests import graphs
from tests.rewriter.attention import forms
from tests.rewriter.attention.forms import Form
from tests.rewriter.attention.talk import conversations, rewrite, talk, tolerance

RUNTIMES = [(True, graphs.LEVELS[-1]), *((False, level) for level in graphs.LEVELS)]
# The form that `onnxq export` writes.
EXPORTED = Form(core="merged", pairs=8, angles="node")


def expected_features(form):
    is_bias = form.alibi and form.hiding == "add"  # one tensor that does more than hide
    features = {
        "causal": form.causal and not is_bias,
        f"window {form.window}": form.window and not is_bias,
        "padding": form.padding and not is_bias and form.core != "gqa",
        "bias": form.alibi,
        "soft cap": form.softcap,
        "q/k norm": form.norms,
        "RoPE": form.pairs,
        f"{np.dtype(form.dtype)} cache": form.cache,
    }
    return [name for name, is_there in features.items() if is_there]


@pytest.mark.parametrize("seed", range(30))
def test_a_generated_form(seed):
    form = forms.draw(seed)
    original, summary = rewrite(form)
    (entry,) = summary["attention"]
    assert (entry["op"], entry["features"]) == ("ai.onnxq Attention", expected_features(form)), form
    fused = summary.model
    assert (fused.graph.input, fused.graph.output) == (original.graph.input, original.graph.output)
    assert not {"Softmax", "MatMul", "Transpose", "RotaryEmbedding"} & set(graphs.ops(fused))
    onnx.checker.check_model(fused)

    reference = graphs.session(original, level=graphs.LEVELS[0])
    sessions = [graphs.session(fused, library=ours, level=level) for ours, level in RUNTIMES]
    for mask, steps in conversations(form):
        expected, presents = talk(form, reference, mask, steps)
        for session in sessions:
            actual, ours = talk(form, session, mask, steps)
            graphs.assert_close([actual], [expected], tolerance(form))
            # After a prompt's padding, GroupQueryAttention leaves values that nothing reads.
            if mask.all() or form.core != "gqa":
                graphs.assert_close(ours, presents, tolerance(form))


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_an_exported_block_keeps_no_arithmetic_on_shapes_or_masks(dtype):
    ops = graphs.ops(rewrite(replace(EXPORTED, dtype=dtype))[1].model)
    angles = {"Cast", "Unsqueeze", "Mul", "Cos", "Sin"}
    assert [op for op in ops if op not in angles] == ["QuantMatMul", "Attention", "Int4MatMul"]


def assert_same_step(form, original, fused, total, first_position=0):
    mask = np.ones((2, total), np.float32 if form.quirk == "float_mask" else np.int64)
    mask[1, :3] = 0
    feeds = forms.feeds(form, mask.astype(np.int64), 3, first_position=first_position)
    graphs.assert_runs_alike(original, fused, feeds | {"attention_mask": mask}, 1e-5)


@pytest.mark.parametrize(
    "form",
    [
        EXPORTED,
        Form(pairs=8, angles="node_table", norms="qk", sinks="last", window=3),
        Form(cache=False, causal=False, kv_heads=4, opset=11),
    ],
    ids=["exported", "tables", "encoder"],
)
def test_the_body_takes_no_rows_and_no_tokens(form):
    fused = rewrite(form)[1].model
    kernel = graphs.session(fused, library=True)
    bodies = [graphs.session(fused, level=level) for level in graphs.LEVELS]
    for batch, past, tokens in ((0, 2, 3), (2, 4, 0), (2, 0, 0), (0, 0, 0)):
        mask = np.ones((batch, past * form.cache + tokens), np.int64)
        feeds = forms.feeds(form, mask, tokens)
        for body in bodies:
            for got, wanted in zip(body.run(None, feeds), kernel.run(None, feeds), strict=True):
                np.testing.assert_array_equal(got, wanted, strict=True)


def test_positions_have_no_limit():
    original, summary = rewrite(EXPORTED)
    assert_same_step(EXPORTED, original, summary.model, 9, first_position=3_000_000)


def test_a_table_still_takes_the_position_minus_one():
    form = Form(pairs=8, angles="table")
    original, summary = rewrite(form)
    assert "RoPE" in summary["attention"][0]["features"]
    assert_same_step(form, original, summary.model, 9, first_position=-4)


@pytest.mark.parametrize(
    ("form", "features", "total"),
    [
        (Form(window=4096), "causal, window 4096, padding", 4200),
        (Form(quirk="triangle"), "causal, window 60, padding", 90),
        (Form(quirk="float_mask"), "bias", 9),
        (Form(quirk="temperature", pairs=8), "causal, padding", 60),
        (Form(quirk="clip", pairs=8), "causal, padding, RoPE", 9),
    ],
    ids=str,
)
def test_what_shows_only_at_some_length_or_value_is_kept(form, features, total):
    original, summary = rewrite(form)
    assert ", ".join(summary["attention"][0]["features"]) == f"{features}, float32 cache"
    assert_same_step(form, original, summary.model, total)


@pytest.mark.parametrize(
    ("form", "reason"),
    [
        (Form(quirk="weights_output"), "'weights' inside it is rounded, or is an output"),
        (Form(quirk="squared_weights"), "nothing like its Mul node"),
        (Form(quirk="first_slots_dropped"), "scores may change their shape"),
        (Form(core="gqa", quirk="smooth"), "smooth_softmax = 1"),
        (Form(heads=1, kv_heads=1, size=272), "wider than 256"),
    ],
    ids=str,
)
def test_an_unknown_form_is_left_and_listed(form, reason):
    original, summary = rewrite(form)
    (entry,) = summary["attention"]
    assert entry["op"] is None and reason in entry["reason"]
    assert "Attention" not in graphs.ops(summary.model)
    graphs.assert_runs_alike(original, summary.model, forms.feeds(form, np.ones((1, 9), int), 3))


def test_no_rounded_tensor_is_swallowed():
    """One float tensor of the block at a time, rounded so coarsely that losing it would show."""
    form = Form(pairs=4, norms="qk", softcap=2.0, window=4, opset=17)
    original = onnx.shape_inference.infer_shapes(forms.build(form))
    floats = [i.name for i in original.graph.value_info if i.type.tensor_type.elem_type == 1]
    assert len(floats) > 70
    feeds = forms.feeds(form, np.ones((2, 9), np.int64), 4)
    for name in floats[::7]:
        options = {"sites": f"weights,tensor:{name}", "act_bits": 3, **graphs.LOSSLESS}
        fused, kept = (graphs.rewrite(original, fuse=f, **options).model for f in (True, False))
        assert graphs.ops(fused).count("QuantizeDequantize") == 1, name
        graphs.assert_close(
            graphs.run(fused, feeds, library=True), graphs.run(kept, feeds, library=True), 1e-4
        )

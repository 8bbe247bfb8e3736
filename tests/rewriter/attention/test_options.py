"""--cache, --attention, and what each target makes of attention."""

import json
from dataclasses import replace

import numpy as np
import onnx
import pytest

import onnxq
from onnxq.cli import main
from tests import graphs
from tests.rewriter.attention import forms
from tests.rewriter.attention.forms import Form
from tests.rewriter.attention.talk import conversations, rewrite, talk, tolerance

LLAMA = Form(pairs=8)


def as_floats(cache):
    """Read a cache as docs/ops.md lays it out."""
    if cache.dtype != np.int8:
        return cache.astype(np.float32)
    rows = cache.astype(np.float32)
    return rows[..., :-4] * (128 + rows[..., -4:-3]) * 2 ** rows[..., -3:-2]


@pytest.mark.parametrize("cache", ["float16", "int8"])
@pytest.mark.parametrize("seed", range(6))
def test_a_narrow_cache_through_cached_steps(seed, cache):
    form = replace(forms.draw(seed), cache=True, causal=True, dtype=np.float32)
    original, summary = rewrite(form, cache=cache)
    fused = summary.model
    onnx.checker.check_model(fused)
    for port in (*fused.graph.input[-2:], *fused.graph.output[-2:]):
        declared = port.type.tensor_type
        assert onnx.helper.tensor_dtype_to_np_dtype(declared.elem_type) == cache
        assert declared.shape.dim[3].dim_value == form.size + 4 * (cache == "int8")

    reference, kernel = graphs.session(original), graphs.session(fused, library=True)
    bodies = [graphs.session(fused, level=level) for level in graphs.LEVELS[::3]]
    rounding = {"float16": 1e-3, "int8": 3e-2}[cache]
    for mask, steps in conversations(form):
        expected, presents = talk(form, reference, mask, steps)
        actual, stored = talk(form, kernel, mask, steps)
        assert not np.allclose(actual, expected, rtol=0, atol=1e-5)
        graphs.assert_close([actual], [expected], rounding)
        if mask.all():
            graphs.assert_close([*map(as_floats, stored)], presents, rounding)
        for body in bodies:
            spelled, rows = talk(form, body, mask, steps)
            graphs.assert_close([spelled], [expected], rounding)
            # A last-bit difference moves a few values by a whole step.
            graphs.assert_close([*map(as_floats, rows)], [*map(as_floats, stored)], rounding / 5)


def test_the_body_and_the_kernel_store_the_same_bytes_at_every_scale():
    fused = rewrite(Form(heads=1, kv_heads=1, padding=False), cache="int8")[1].model
    (node,) = [node for node in fused.graph.node if node.op_type == "Attention"]
    powers = 127 * 2.0 ** np.arange(-140, 120)
    near = [1, 1 - 1e-7, 1 + 2e-7, 255 / 256, 255.01 / 256, 0.9994, 0.7]
    largest = np.append(np.outer(powers, near), [0, np.inf, np.nan])
    rows = (largest[None, :, None] * np.linspace(-1, 0.9, 16)).astype(np.float32)
    past = np.zeros((1, 1, 0, 20), np.int8)
    feeds = dict(zip(node.input, [np.zeros_like(rows), rows, rows, past, past], strict=True))
    fused.graph.CopyFrom(graphs.graph([node], feeds, outputs=node.output[1:2], dtype=np.int8))
    (by_body,), (by_kernel,) = (graphs.run(fused, feeds, library=ours) for ours in (False, True))
    np.testing.assert_array_equal(by_body, by_kernel)


@pytest.mark.parametrize("cache", ["same", "float16", "int8"])
@pytest.mark.parametrize("library", [False, True])
def test_one_buffer_serves_as_past_and_present_where_it_did_before(library, cache):
    """As in onnxruntime-genai."""
    form = Form(core="gqa", pairs=8, packed=True, window=6)
    original, summary = rewrite(form, cache=cache)
    mask, steps = conversations(form)[1]
    expected, _ = talk(form, graphs.session(original), mask, steps)
    session = graphs.session(summary.model, library=library)
    actual, _ = talk(form, session, mask, steps, slots=16)
    graphs.assert_close([actual], [expected], {"same": 1e-5, "float16": 1e-3, "int8": 3e-2}[cache])


def test_the_width_of_an_int8_cache_still_reads_as_the_head_size():
    original = forms.build(LLAMA)
    original.graph.node.append(graphs.node("Shape", [forms.PASTS[0]], ["sizes"], start=1))
    original.graph.output.append(graphs.declare("sizes", np.zeros(3, np.int64)))
    fused = graphs.rewrite(original, cache="int8").model
    feeds = forms.feeds(LLAMA, np.ones((1, 2), np.int64), 2, [np.zeros((1, 2, 0, 20), np.int8)] * 2)
    assert graphs.run(fused, feeds)[-1].tolist() == [2, 0, 16]


def test_a_cache_that_something_else_reads_keeps_its_type():
    original = forms.build(LLAMA)
    original.graph.node.append(graphs.node("ReduceMax", [forms.PRESENTS[0]], ["most"], keepdims=0))
    original.graph.output.append(graphs.declare("most", np.zeros((), np.float32)))
    with pytest.raises(onnxq.InputError, match="nothing else may read it"):
        graphs.rewrite(original, cache="float16")
    feeds = forms.feeds(LLAMA, np.ones((1, 5), np.int64), 2)
    graphs.assert_runs_alike(original, graphs.rewrite(original, **graphs.LOSSLESS).model, feeds)


@pytest.mark.parametrize(
    ("form", "options", "message"),
    [
        (LLAMA, {"cache": "int8", "target": "ort"}, "--target ort rules out"),
        (LLAMA, {"cache": "float16", "attention": "gqa"}, "--attention gqa rules out"),
        (LLAMA, {"cache": "float16", "attention": "keep"}, "--attention keep rules out"),
        (LLAMA, {"attention": "gqa", "target": "qdq"}, "standard ops only"),
        (LLAMA, {"cache": "int8", "sites": "tensor:past.key"}, "nothing else may read it"),
        (LLAMA, {"cache": "int4"}, "int8"),
        (Form(cache=False), {"cache": "int8"}, "no attention with a cache"),
        (Form(quirk="squared_weights"), {"cache": "int8"}, "nothing like its Mul"),
    ],
)
def test_an_option_that_cannot_be_met_is_refused(form, options, message):
    with pytest.raises(onnxq.InputError, match=message):
        rewrite(form, **options)


@pytest.mark.parametrize("options", [{"attention": "keep"}, {"fuse": False}, {"target": "qdq"}])
def test_attention_can_be_kept(options):
    summary = rewrite(LLAMA, **options)[1]
    assert summary["attention"] == [] and "Softmax" in graphs.ops(summary.model)


@pytest.mark.parametrize("target", ["onnxq", "ort"])
@pytest.mark.parametrize("seed", range(5))
def test_group_query_attention_on_request(seed, target):
    form = replace(forms.draw(seed + 6 * (target == "ort")), causal=True, alibi=False)
    original, summary = rewrite(form, attention="gqa", target=target)
    assert graphs.ops(summary.model).count("GroupQueryAttention") == 1
    sessions = graphs.session(original), graphs.session(summary.model)
    for mask, steps in conversations(form, counts_ones=True):
        # After padding it packs its cache, where the original's window counts the unused slots.
        steps = steps[:1] if form.window or not form.padding else steps
        expected, actual = (talk(form, session, mask, steps)[0] for session in sessions)
        graphs.assert_close([actual], [expected], tolerance(form))


@pytest.mark.parametrize(
    ("window", "rows", "tokens"),
    [
        (0, [[1, 1, 1, 1], [0, 1, 1, 1]], 4),
        (0, [[1, 1, 0, 1]], 4),
        (0, [[0, 0, 1, 1]], 1),
        (0, [[1, 1, 1, 0]], 2),
        (2, [[1, 1, 0, 1]], 1),
    ],
)
def test_padding_that_it_would_misread_is_refused_at_run_time(window, rows, tokens):
    form = Form(window=window)
    session = graphs.session(rewrite(form, attention="gqa")[1].model)
    with pytest.raises(Exception, match="pads a prompt on the right"):
        session.run(None, forms.feeds(form, np.array(rows), tokens))


def test_its_limits_are_warned_of():
    with pytest.warns(onnxq.OnnxqWarning, match="pad a batch on the right"):
        onnxq.rewrite(forms.build(LLAMA), attention="gqa")
    with pytest.warns(onnxq.OnnxqWarning, match="no attention but"):
        onnxq.rewrite(forms.build(Form(core="gqa")), attention="gqa")
    with pytest.warns(onnxq.OnnxqWarning, match="no effect on 1 of.*causal"):
        onnxq.rewrite(forms.build(Form(cache=False, causal=False)), attention="gqa")


@pytest.mark.parametrize(
    ("form", "batch", "reason"),
    [
        (Form(padding=False, cache=False, window=3, pairs=8), "batch", None),
        (Form(padding=False, softcap=2.0), 1, None),
        (Form(padding=False), "batch", "several tokens after a past"),
        (Form(), 1, "left padding"),
        (Form(padding=False, cache=False, size=12), "batch", "multiple of 8"),
    ],
)
def test_the_ort_target_takes_it_only_where_nothing_is_lost(form, batch, reason):
    original = forms.build(form)
    for port in original.graph.input if batch == 1 else ():
        port.type.tensor_type.shape.dim[0].dim_value = 1
    summary = graphs.rewrite(original, target="ort", **graphs.LOSSLESS)
    (entry,) = summary["attention"]
    assert reason in entry["reason"] if reason else entry["op"] == "GroupQueryAttention"
    mask, steps = conversations(form)[0]
    expected, actual = (
        talk(form, graphs.session(m), mask, steps)[0] for m in (original, summary.model)
    )
    graphs.assert_close([actual], [expected], 1e-5)


def test_a_quantized_model_can_still_have_its_attention_fused():
    quantized = rewrite(Form(core="gqa", pairs=8), target="ort")[1].model
    assert graphs.rewrite(quantized)["attention"] == []
    (entry,) = graphs.rewrite(quantized, cache="int8")["attention"]
    assert entry["features"] == ["causal", "RoPE", "int8 cache"]


def test_a_fused_model_keeps_its_sites():
    original, summary = rewrite(LLAMA)
    before, after = (
        {site["site"]: site["hidden"] for site in onnxq.sites(model)["sites"]}
        for model in (original, summary.model)
    )
    assert before["ln_attn_out"] is None and after["ln_attn_out"] == "QuantMatMul"
    assert after["attn_k_out"] is after["attn_proj_in"] is after["attn_proj"] is None


def test_the_options_in_a_recipe_and_on_the_command_line(tmp_path, capsys):
    onnx.save(forms.build(LLAMA), tmp_path / "model.onnx")
    (tmp_path / "recipe.toml").write_text('cache = "int8"\nattention = "auto"\n')
    arguments = ["rewrite", str(tmp_path / "model.onnx"), "--recipe", str(tmp_path / "recipe.toml")]
    with pytest.raises(SystemExit, match="0"):
        main([*arguments, "--json"])
    assert json.loads(capsys.readouterr().out)["attention"][0]["features"][-1] == "int8 cache"
    with pytest.raises(SystemExit, match="0"):
        main([*arguments, "--cache", "float16"])
    assert "ai.onnxq Attention (causal, padding, RoPE, float16 cache)" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("form", "compute", "expected"),
    [
        (Form(cache=False, causal=False), "int8", [b"int16"]),
        (Form(cache=False, causal=False), "float", []),
        (Form(), "int8", []),
    ],
)
def test_only_an_encoder_with_integer_matmuls_rounds_its_attention(form, compute, expected):
    fused = rewrite(form, compute=compute)[1].model
    (node,) = [node for node in fused.graph.node if node.op_type == "Attention"]
    assert [each.s for each in node.attribute if each.name == "compute"] == expected

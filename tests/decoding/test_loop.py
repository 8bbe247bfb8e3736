"""The loop's steps against one run of the unedited graph."""

import copy

import numpy as np
import onnx
import onnxruntime
import pytest

import onnxq
from onnxq import InputError
from onnxq.decoding import NOT_FINITE, loop_on, open_loop, steps
from onnxq.decoding.last_token import score_chosen_tokens
from onnxq.graph import load
from onnxq.model.bundle import open_bundle
from tests.decoding.decoders import (
    FORMS,
    ROPE_ROWS,
    assert_close,
    assert_follows,
    decoder,
    save,
    text,
    whole_run,
)


@pytest.fixture(autouse=True)
def short_chunks(monkeypatch):
    monkeypatch.setitem(steps.CHUNK, "cpu", 7)


def opened(model, **options):
    return open_loop(open_bundle(model), threads=1, **{"cache": "model"} | options)


@pytest.mark.parametrize("prompt", [1, 15, 20])
@pytest.mark.parametrize("form", FORMS)
def test_steps_equal_one_run(form, prompt):
    model = decoder(form)
    loop = opened(model)
    assert bool(loop.steps.cache) == (form != "peeking")
    assert loop.inputs.has_fixed_steps == (form in ("ours", "tables", "genai"))
    assert_follows(loop, model, prompt)


@pytest.mark.parametrize("form", ["ours", "genai", "measured"])
def test_a_callers_session_is_used_as_it_is(form, tmp_path):
    model = decoder(form)
    known = loop_on(onnxq.session(save(model, tmp_path), threads=1))
    assert bool(known.steps.cache) == (form != "measured")
    assert_follows(known, model, 15)
    assert_follows(loop_on(onnxq.session(model, threads=1)), model, 15)


@pytest.mark.parametrize("form", FORMS)
def test_a_new_text_reuses_what_it_shares_with_the_last(form):
    model, random = decoder(form), np.random.default_rng(0)
    loop, ids = opened(model), []
    for turn in range(25):
        shared = int(random.integers(len(ids) + 1)) if turn % 3 else len(ids)
        added = text(random.integers(0 if shared else 1, 30), seed=turn)
        before, ids = ids, ids[:shared] + added
        reused = loop.begin(ids)
        assert_close(loop.logits(), whole_run(model, ids)[-1])
        if form != "peeking" or (shared == len(before) and added):
            assert reused >= min(shared, len(ids) - 1)


@pytest.mark.parametrize(
    ("cache", "dtype", "least", "most"),
    [
        ("model", "float32", 0, 1e-4),
        ("auto", "float16", 1e-4, 1e-2),
        ("float16", "float16", 1e-4, 1e-2),
        ("int8", "int8", 1e-2, 0.15),
    ],
)
def test_a_narrow_cache_costs_what_its_rounding_does(cache, dtype, least, most):
    model, ids = decoder("ours"), text(70)
    loop = opened(model, cache=cache)
    single = loop.score(ids)
    assert loop.cache_type == dtype
    assert least <= np.abs(single - whole_run(model, ids)).max() < most
    assert_close(loop.score(ids, step=5), single, most / 2)


def test_only_our_attention_takes_another_cache():
    assert opened(decoder("genai"), cache="auto").cache_type == "float32"
    for form in ("genai", "peeking"):
        with pytest.raises(InputError, match="needs onnxq's Attention"):
            opened(decoder(form), cache="int8")


def test_the_tables_of_angles_bound_the_text():
    loop = opened(decoder("genai"))
    loop.begin(text(ROPE_ROWS - 1))
    loop.append([5])
    with pytest.raises(InputError, match=f"takes {ROPE_ROWS} tokens"):
        loop.append([5])


def test_logits_that_are_not_finite_give_no_token():
    loop = opened(decoder("ours", ending="y = MatMul(normed, head) logits = Div(y, zero)"))
    loop.begin([3])
    assert loop.greedy() == NOT_FINITE


@pytest.mark.parametrize(
    ("ending", "picked"),
    [
        ("logits = MatMul(normed, head)", {"mixed1", "x1"}),
        ("y = MatMul(normed, head) z = Tanh(y) logits = Add(z, zero)", {"mixed1", "x1"}),
        ("sums = CumSum(normed, one) logits = MatMul(sums, head)", {"sums"}),
        ("y = MatMul(normed, head) logits = CumSum(y, one)", {"logits.every_token"}),
        (
            "mean = CumSum(x2, one) y = Add(normed, mean) logits = MatMul(y, head)",
            {"y"},
        ),
    ],
)
def test_only_nodes_that_keep_tokens_apart_are_narrowed(ending, picked):
    model, ids = decoder("ours", ending=ending), text(6)
    score_chosen_tokens(edited := load(model), "logits")
    gathers = [node for node in edited.nodes() if node.is_op("Gather")]
    assert {node.inputs[0].name for node in gathers} - {"table"} == picked
    loop = opened(model)
    loop.append(ids, scored=2)
    assert_close([loop.logits(at=0), loop.logits(at=1)], whole_run(model, ids)[-2:])


@pytest.mark.parametrize("layout", ["inline", "linked", "odd name"])
def test_weights_are_found_wherever_the_file_has_them(layout, tmp_path):
    model, folder = decoder("ours"), tmp_path / ("é 你" if layout == "odd name" else "model")
    folder.mkdir()
    if layout == "inline":
        onnx.save(model, folder / "model.onnx")
    else:
        save(model, folder)
    if layout == "linked":  # as in a hub's cache
        (tmp_path / "blobs").mkdir()
        for number, file in enumerate(list(folder.iterdir())):
            file.symlink_to(file.rename(tmp_path / "blobs" / str(number)))
    assert_follows(opened(folder), model, 9)


def test_a_step_binds_nothing(monkeypatch):
    loop = opened(decoder("ours"))
    loop.begin(text(4), room=9)
    loop.append([3])
    for method in ("bind_input", "bind_output", "bind_ortvalue_input", "bind_cpu_input"):
        monkeypatch.delattr(onnxruntime.IOBinding, method)
    for token in text(8):
        loop.append([token])
    assert len(loop.tokens) == 13


@pytest.mark.parametrize("shape", [[], [1]])
def test_a_count_of_logits_to_keep_is_fed(shape):
    ending = """negated = Neg(num_logits_to_keep) start = Reshape(negated, ones)
        end = Constant<value_ints = [999]>() kept = Slice(normed, start, end, ones)
        logits = MatMul(kept, head)"""
    model = decoder("ours", ending=ending)
    count = onnx.helper.make_tensor_value_info("num_logits_to_keep", onnx.TensorProto.INT64, shape)
    model.graph.input.append(count)
    assert_follows(opened(model), model, 15)


def test_a_cache_that_would_slide_keeps_every_token():
    model = decoder("genai")
    nodes = [node for node in model.graph.node if node.op_type == "GroupQueryAttention"]
    for node in nodes:
        node.attribute.append(onnx.helper.make_attribute("local_window_size", 9))
    plain = copy.deepcopy(model)
    for node in nodes:
        node.attribute.append(onnx.helper.make_attribute("sliding_window_cache", 1))
    assert_follows(opened(model), plain, 15)


def test_nodes_may_come_in_any_order():
    model = decoder("ours")
    shuffled = copy.deepcopy(model)
    shuffled.graph.node.reverse()
    assert_follows(opened(shuffled), model, 15)


def test_a_graph_that_is_one_branching_node():
    """As optimum merges two decoders: each branch has its own outputs of the graph's names."""
    model = decoder("tables")
    merged, branch = copy.deepcopy(model), copy.deepcopy(model.graph)
    del branch.input[:], branch.initializer[:], merged.graph.node[:]
    outputs = [value.name for value in branch.output]
    node = onnx.helper.make_node(
        "If", ["use_cache_branch"], outputs, then_branch=branch, else_branch=branch
    )
    merged.graph.node.append(node)
    switch = onnx.helper.make_tensor_value_info("use_cache_branch", onnx.TensorProto.BOOL, [1])
    merged.graph.input.append(switch)
    assert_follows(opened(merged), model, 15)

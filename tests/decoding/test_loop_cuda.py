"""The loop's CUDA path: against a stand-in for the provider, and on a card if there is one."""

import numpy as np
import onnxruntime
import pytest

import onnxq
from onnxq.decoding import NOT_FINITE, open_loop, steps
from onnxq.model.bundle import open_bundle
from onnxq.running import runtime
from tests.decoding.decoders import FORMS, VOCABULARY, assert_follows, decoder, text
from tests.decoding.pretend_cuda import Card
from tests.exporting.helpers import exported

# From the CUDA provider's part of ONNX Runtime's docs/OperatorKernels.md, which has each of these
# at every opset since 13. Constants become initializers.
CUDA_KERNELS = {"Constant", "Gather"}


@pytest.fixture
def card(monkeypatch):
    monkeypatch.setitem(steps.CHUNK, "cuda", 7)
    return Card(monkeypatch)


def opened(model, **options):
    return open_loop(open_bundle(model), "cuda", threads=1, **{"cache": "model"} | options)


@pytest.mark.parametrize("prompt", [1, 15, 20])
@pytest.mark.parametrize("form", FORMS)
def test_replayed_steps_equal_one_run(card, form, prompt):
    model = decoder(form)
    loop = opened(model)
    assert_follows(loop, model, prompt)
    assert_follows(loop, model, 30)  # a prompt between replays
    # One capture for each size of cache: 64 slots, then 128.
    assert len(card.sessions[0].captures) == (2 if loop.inputs.has_fixed_steps else 0)


def test_a_greedy_step_is_one_small_copy_each_way_and_one_replay(card):
    loop = opened(decoder("ours"))
    loop.begin(text(5), room=10)
    loop.append([loop.greedy()])
    card.copies.clear()
    for _ in range(4):
        loop.append([loop.greedy()])
    assert card.copies == [("down", 256), ("up", 768)] * 4
    assert card.sessions[0].replays == 4
    loop.logits()
    assert card.copies[-1] == ("down", 4 * VOCABULARY)


def test_the_device_reports_logits_that_are_not_finite(card):
    loop = opened(decoder("ours", ending="y = MatMul(normed, head) logits = Div(y, zero)"))
    loop.begin([3])
    assert loop.greedy() == NOT_FINITE


def test_a_graph_that_cannot_be_captured_copies_its_cache(card):
    card.refuses_capture = True
    with pytest.warns(onnxq.OnnxqWarning, match="runs on the CPU"):
        loop = opened(model := decoder("genai"))
    assert not loop.steps.cache
    assert_follows(loop, model, 15)


@pytest.mark.parametrize(
    ("tail", "captures"),
    [
        ("logits = CumSum(y, one)", 0),
        ("z = Concat<axis = 2>(y, y) logits, spare = Split<axis = 2, num_outputs = 2>(z)", 0),
        ("rows = Shape<end = 1>(past_0_key) n = Cast<to = 1>(rows) logits = Mul(y, n)", 1),
        ("size = Shape(y) same = Abs(size) logits = Reshape(y, same)", 1),
    ],
)
def test_only_ops_known_to_bear_a_replay_are_captured(card, tail, captures):
    loop = opened(decoder("ours", ending=f"y = MatMul(normed, head) {tail}"))
    loop.begin(text(5), room=2)
    loop.append([3])
    assert loop.steps.cache and len(card.sessions[0].captures) == captures


@pytest.fixture(scope="module", params=["float32", "float16"])
def rewritten(request, tmp_path_factory):
    output = tmp_path_factory.mktemp("rewritten") / "model.onnx"
    onnxq.rewrite(exported("llama", request.param).result["output"], output)
    return output


def test_a_rewritten_export_has_only_nodes_with_cuda_kernels(rewritten, monkeypatch):
    sampled = {"max_new_tokens": 12, "temperature": 1, "seed": 0, "cache": "model"}
    requests = [{"max_new_tokens": 12, "cache": "model"}, sampled]
    expected = [onnxq.generate(rewritten, "A", **options)["token_ids"] for options in requests]
    card = Card(monkeypatch)
    for options, tokens in zip(requests, expected, strict=True):
        assert onnxq.generate(rewritten, "A", provider="cuda", **options)["token_ids"] == tokens
    session = card.sessions[0]
    assert {
        node.op_type for node in session.graph.node if node.domain != "ai.onnxq"
    } <= CUDA_KERNELS
    assert len(session.captures) == 1


needs_card = pytest.mark.skipif(
    runtime.CUDA not in onnxruntime.get_available_providers() or bool(runtime.cuda_obstacles()),
    reason="needs onnxruntime-gpu and a GPU",
)


@needs_card
@pytest.mark.parametrize("form", ["ours", "tables", "measured"])
def test_steps_on_a_card_equal_one_run(form, monkeypatch):
    monkeypatch.setitem(steps.CHUNK, "cuda", 7)
    model = decoder(form)
    loop = opened(model)
    assert loop.inputs.has_fixed_steps == (form != "measured")
    for prompt in (1, 20):
        assert_follows(loop, model, prompt, tolerance=0.02)


@needs_card
@pytest.mark.parametrize("cache", ["auto", "int8"])
def test_a_rewritten_export_on_a_card_follows_the_cpu(rewritten, cache):
    loop, ids = opened(rewritten, cache=cache), text(80)
    assert loop.inputs.has_fixed_steps
    expected = open_loop(open_bundle(rewritten), cache=cache).score(ids)
    difference = np.linalg.norm(loop.score(ids) - expected) / np.linalg.norm(expected)
    assert difference < 0.1  # the CPU rounds activations to 8 bits
    assert loop.greedy() == loop.logits().argmax()

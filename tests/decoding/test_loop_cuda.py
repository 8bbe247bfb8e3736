"""The loop's CUDA path: against a stand-in for the provider, and on a card if there is one."""

from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import onnx
import onnxruntime
import pytest

import onnxq
from onnxq.decoding import NOT_FINITE, Continuation, decode, open_loop, steps
from onnxq.model.bundle import open_bundle
from onnxq.running import runtime
from tests.decoding.decoders import (
    FORMS,
    VOCABULARY,
    assert_answers,
    assert_follows,
    decoder,
    save_encoder_decoder,
    text,
)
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


def test_a_cache_that_grows_gives_its_old_memory_back(card):
    loop = opened(decoder("ours"))
    loop.begin(text(5))
    for length in (100, 200, 400, 800):
        loop.begin(text(length))
        loop.append([3])
    needed = 801 * loop.steps.token_bytes
    assert needed < sum(card.held.values()) < 2 * needed
    del loop
    assert not card.held


@pytest.mark.parametrize("work", ["open", "prompt", "grow", "close"])
def test_another_thread_waits_for_a_capture(card, work):
    model = decoder("ours")
    capturing, others = opened(model), [opened(model)]
    for loop in (capturing, others[0]):
        loop.begin(text(5))
    del loop
    job = {
        "open": lambda: opened(model),
        "prompt": lambda: others[0].append(text(3)),
        "grow": lambda: others[0].reserve(500),
        "close": others.clear,
    }[work]
    with ThreadPoolExecutor(1) as pool:
        futures, ended_early = [], []

        def meanwhile():
            futures.append(pool.submit(job))
            ended_early.extend(wait(futures, timeout=0.1).done)

        card.during_capture = meanwhile
        capturing.append([3])
        futures[0].result()
    assert not ended_early


def test_slices_are_not_fused_into_a_split_that_cannot_be_replayed(card, tmp_path, monkeypatch):
    ending = """y = MatMul(normed, head) start = Constant<value_ints = [0]>()
        cut = Constant<value_ints = [100]>() end = Constant<value_ints = [320]>()
        few = Slice(y, start, cut, two) many = Slice(y, cut, end, two)
        kept = Relu(few) changed = Neg(many) logits = Concat<axis = 2>(kept, changed)"""
    model = decoder("ours", ending=ending)
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("y", 1, ["b", "s", 320]))
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    monkeypatch.setattr(onnxruntime, "SessionOptions", lambda: options)
    opened(model)
    kinds = [node.op_type for node in onnx.load(tmp_path / "optimized.onnx").graph.node]
    assert kinds.count("Slice") == 2 and "Split" not in kinds


def test_a_batch_on_the_device_follows_the_cpu(monkeypatch):
    prompts = [text(9) + text(length, seed=length) for length in (3, 70, 1, 20, 8)]

    def written(provider):
        loop = open_loop(open_bundle(decoder("ours")), provider, threads=1, cache="model")
        texts = [Continuation(ids, 4 + at) for at, ids in enumerate(prompts)]
        list(decode(loop, texts, rows=3))
        return [each.tokens for each in texts]

    expected = written("cpu")
    Card(monkeypatch)
    assert written("cuda") == expected and all(expected)


def test_an_encoder_decoder_keeps_its_caches_on_the_device(card, tmp_path):
    loop = opened(save_encoder_decoder(tmp_path))
    assert_answers(loop, tmp_path)
    assert loop.steps.cache and card.held


@pytest.fixture(scope="module", params=["float32", "float16"])
def rewritten(request, tmp_path_factory):
    output = tmp_path_factory.mktemp("rewritten") / "model.onnx"
    onnxq.rewrite(exported("llama", request.param).result["output"], output)
    return output


def test_a_rewritten_export_has_only_nodes_with_cuda_kernels(rewritten, monkeypatch):
    sampled = {"max_new_tokens": 12, "temperature": 1, "seed": 0, "cache": "model"}
    requests = [{"max_new_tokens": 12, "cache": "model", "lookup": False}, sampled]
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


@needs_card
def test_an_encoder_decoder_on_a_card_equals_one_run(tmp_path):
    assert_answers(opened(save_encoder_decoder(tmp_path)), tmp_path, tolerance=0.02)

"""The conventions of other exporters, on small graphs written by hand."""

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
import tokenizers
from onnx import parser

from onnxq import InputError
from onnxq.decoding import Loop, loop_on
from onnxq.decoding.steps import Graph, GraphSteps
from onnxq.model.interface import Interface
from onnxq.model.tokenizer import find_tokenizer, load_tokenizer

HEADER = '<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>'

# As onnxruntime-genai builds it: no position_ids, and a head size that the inputs leave free.
GENAI = """
g (int64[b, s] input_ids, int64[b, t] attention_mask, float[b, 1, p, d] past_key_values_0_key,
   float[b, 1, p, d] past_key_values_0_value)
  => (float[b, s, 16] logits, float[b, 1, t, d] present_0_key, float[b, 1, t, d] present_0_value)
  <float[b, s, 32] qkv> {
  qkv = Gather(table, input_ids)
  axis = Constant<value_ints = [1]>()
  one = Constant<value_int = 1>()
  count = ReduceSum<keepdims = 0>(attention_mask, axis)
  last = Sub(count, one)
  lengths = Cast<to = 6>(last)
  longest = ReduceMax<keepdims = 0>(count)
  total = Cast<to = 6>(longest)
  logits, present_0_key, present_0_value = com.microsoft.GroupQueryAttention
    <num_heads = 2, kv_num_heads = 1>
    (qkv, "", "", past_key_values_0_key, past_key_values_0_value, lengths, total)
}
"""

# The logits of a token are the sum of the table's rows so far.
FIXED = """
g (int32[1, 6] text) => (float[1, 6, 32] scores) {
  rows = Gather(table, text)
  axis = Constant<value_int = 1>()
  scores = CumSum(rows, axis)
}
"""
BFLOAT16 = """
g (int64[b, s] input_ids, bfloat16[b, p, 32] past_0)
  => (float[b, s, 32] logits, bfloat16[b, t, 32] present_0) {
  rows = Gather(table, input_ids)
  new = Cast<to = 16>(rows)
  present_0 = Concat<axis = 1>(past_0, new)
  wide = Cast<to = 1>(present_0)
  axis = Constant<value_ints = [1]>()
  total = ReduceSum(wide, axis)
  logits = Add(rows, total)
}
"""
TABLE = np.random.default_rng(0).normal(size=(10, 32)).astype(np.float32)


def session_of(text):
    model = parser.parse_model(HEADER + text)
    model.graph.initializer.append(onnx.numpy_helper.from_array(TABLE, "table"))
    return onnxruntime.InferenceSession(model.SerializeToString())


def described(inputs, outputs="float[b, s, 9] logits"):
    return Interface(parser.parse_graph(f"g ({inputs}) => ({outputs}) {{}}"))


@pytest.mark.parametrize("bound", [False, True])
def test_steps_on_a_genai_graph_equal_one_run(bound):
    session, ids = session_of(GENAI), [9, 8, 7, 6, 5]
    loop = Loop(GraphSteps(Graph(session, Interface(session, head_size=8))))
    loop.steps._needs_binding = bound  # the path that a GPU takes
    (expected,) = session.run(["logits"], loop.inputs.feeds([ids]))
    for step in (1, 3):
        np.testing.assert_allclose(loop.score(ids, step), expected[0], atol=1e-5, equal_nan=False)


def test_a_bfloat16_cache_is_carried_along():
    logits = loop_on(session_of(BFLOAT16)).score([1, 2, 3], step=2)
    rows = TABLE[1:4].astype(ml_dtypes.bfloat16).astype(np.float32)
    np.testing.assert_allclose(logits[-1], rows.sum(0) + TABLE[3], atol=1e-5, equal_nan=False)


def test_a_graph_of_fixed_length_without_a_cache_decodes():
    loop = loop_on(session_of(FIXED))
    logits = loop.score([1, 2, 3, 4], step=3)
    np.testing.assert_allclose(logits, TABLE[1:5].cumsum(0), atol=1e-5, equal_nan=False)
    with pytest.raises(InputError, match="takes 6 tokens"):
        loop.append([1, 1, 1])


def test_feeds_follow_the_types_and_padding():
    interface = described(
        "int32[b, s] input_ids, float[b, t] attention_mask, int64[b, s] position_ids, "
        "int64[b, s] token_type_ids, bool[1] use_cache_branch, bfloat16[2, b, 3, p, 4] past_0, "
        "float[b, 7] image",
        "bfloat16[2, b, 3, t, 4] present_0, float[b, s, 9] scores",
    )
    expected = {
        "input_ids": np.int32([[5, 6, 7], [0, 8, 9]]),
        "attention_mask": np.float32([[1, 1, 1], [0, 1, 1]]),
        "position_ids": np.int64([[0, 1, 2], [0, 0, 1]]),
        "token_type_ids": np.zeros((2, 3), np.int64),
        "use_cache_branch": np.array([False]),
        "past_0": np.zeros((2, 2, 3, 0, 4), ml_dtypes.bfloat16),
    }
    feeds = interface.tokens.feeds([[5, 6, 7], [0, 8, 9]], [[1, 1, 1], [0, 1, 1]])
    assert feeds.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_array_equal(feeds[name], value, strict=True)
    assert [port.name for port in interface.tokens.others] == ["image"]
    assert interface.logits_name() == "scores"


def test_what_cannot_be_fed():
    assert described("float[b, 3, 8, 8] pixel_values").tokens is None
    inputs = described("int64[b, s] ids, float[b, h, p, d] past_0", "float[b, h, t, d] present_0")
    with pytest.raises(InputError, match="empty cache"):
        inputs.tokens.feeds([[1]])


def test_a_tokenizer_is_found_and_never_truncates(tmp_path):
    (tmp_path / "onnx").mkdir()
    (tmp_path / "onnx" / "model.onnx").touch()
    assert find_tokenizer(tmp_path) is None
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0}, []))
    tokenizer.enable_truncation(2)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    for source in (tmp_path, tmp_path / "tokenizer.json", tmp_path / "onnx" / "model.onnx"):
        assert load_tokenizer(source).encode("aaaa").ids == [0] * 4
    (tmp_path / "tokenizer.json").write_text(tokenizer.to_str(), "utf-8-sig")
    assert load_tokenizer(tmp_path).encode("a").ids == [0]
    (tmp_path / "tokenizer.json").write_text("{}")
    with pytest.raises(InputError, match="not a tokenizer"):
        load_tokenizer(tmp_path)

"""Wrong nodes and wrong C arguments get an error that names the cause, and never a crash."""

import random
from ctypes import byref

import numpy as np
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state as ort_errors

import onnxq
from onnxq.diagnosis.attention.cases import attention, cross_attention
from onnxq.diagnosis.case import Case
from onnxq.diagnosis.harness import Buffers, Host
from onnxq.diagnosis.nodes import node_model
from onnxq.running.binding import Context, KernelError, Library

WEIGHT = {"K": 40, "N": 6, "block_size": 32}
MATMUL = Case("Int4MatMul", "float32", (3,), WEIGHT | {"compute": "int8"}, ("zeros", "bias"))
BYTE_MATMUL = Case("Int8MatMul", "float16", (3,), MATMUL.attributes, ("zeros", "residual"))
GATHER = Case("QuantGather", "float32", (4,), WEIGHT | {"bits": 4}, ("zeros",))
DEQUANTIZE = Case("Dequantize", "bfloat16", (), WEIGHT | {"bits": 8})
ROUND = Case("QuantizeDequantize", "float32", (3, 10), {"scope": "group", "group_size": 4})
NORMED = Case("QuantMatMul", "float16", (3,), MATMUL.attributes | {"bits": 4}, ("gain", "shift"))
ATTENTION = attention((2, 3), 5, (4, 2, 8), "mask64", "bias", "positions", "key_norm", causal=1)
STEP = attention((2, 1), 5, (4, 2, 8), "packed", "tables", "last", "in_place", cache="int8")
ENCODER = attention((2, 3), None, (2, 2, 8), "angles", dtype="float16")
CROSS = cross_attention((2, 3), 5, (4, 2, 8), "mask64", "bias")
GREEDY = Case("Greedy", "float32", (2, 9), {})
REFUSALS = (onnxq.InputError, ort_errors.InvalidArgument, ort_errors.Fail)


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


def run_changed(case, changes):
    """Run the case with some inputs, attributes or outputs replaced. None removes one."""
    inputs, attributes = case.inputs(), dict(case.attributes)
    for name, value in changes.items():
        (inputs if name in inputs else attributes)[name] = value
    outputs = attributes.pop("outputs", [f"y{i}" for i in range(len(case.output_shapes()))])
    model, feeds = node_model(case.op, case.dtype, inputs, attributes, outputs)
    return onnxq.session(model, threads=1).run(None, feeds)


NODES = [
    (MATMUL, {"K": None}, "K is a required attribute"),
    (MATMUL, {"K": 0}, "K must be from 1"),
    (MATMUL, {"K": 2**63 - 1}, "K must be from 1"),
    (MATMUL, {"K": 40.0}, "K must be an integer"),
    (MATMUL, {"K": 41}, "last axis of A"),
    (MATMUL, {"N": -6}, "N must be from 1"),
    (MATMUL, {"N": 7}, r"codes has the shape \[6, 2, 16\], not \[7, 2, 16\]"),
    (MATMUL, {"block_size": 0}, "block_size must be 16"),
    (MATMUL, {"block_size": 256}, "block_size must be 16"),
    (MATMUL, {"block_size": 2**32 + 32}, "block_size is out of range"),
    (MATMUL, {"block_size": 16}, "codes has the shape"),
    (MATMUL, {"compute": "int4"}, "compute must be one of int8, float"),
    (MATMUL, {"compute": 1}, "compute must be a string"),
    (MATMUL, {"gate": "relu"}, "gate must be one of"),
    (MATMUL, {"gate": "silu", "N": 5}, "even N"),
    (MATMUL, {"gate": "silu", "residual": zeros(3, 3)}, "exclude each other"),
    (MATMUL, {"gate": "silu", "split": [1, 2], "outputs": ["a", "b"]}, "exclude each other"),
    (MATMUL, {"split": [6]}, "two or three"),
    (MATMUL, {"split": [1, 1, 2, 2]}, "two or three"),
    (MATMUL, {"split": [6, 0], "outputs": ["a", "b"]}, "positive"),
    (MATMUL, {"split": [7, -1], "outputs": ["a", "b"]}, "sum to N"),
    (MATMUL, {"split": [2, 2], "outputs": ["a", "b"]}, "sum to N"),
    (MATMUL, {"split": [2**63 - 1, 2**63 - 1, 8], "outputs": ["a", "b", "c"]}, "sum to N"),
    (MATMUL, {"split": 3}, "split must be a list of integers"),
    (MATMUL, {"split": [2, 4]}, "one for each width"),
    (MATMUL, {"split": [2, 2, 2], "outputs": ["a", "", "c"]}, "has no name"),
    (MATMUL, {"outputs": ["a", "b"]}, "must have one output"),
    (MATMUL, {"A": zeros()}, "last axis of A"),
    (MATMUL, {"A": zeros(40, 3)}, "last axis of A"),
    (MATMUL, {"A": zeros(3, 40, dtype=np.float64)}, "(?i)type"),
    (MATMUL, {"codes": None}, "empty string"),
    (MATMUL, {"codes": zeros(6, 32, dtype=np.uint8)}, "codes has the shape"),
    (MATMUL, {"codes": zeros(6, 2, 16, dtype=np.int8)}, "(?i)type"),
    (MATMUL, {"scales": zeros(6, 1)}, "scales has the shape"),
    (MATMUL, {"scales": zeros(6, 2, dtype=np.uint8)}, "scales must be float16 or float32"),
    (MATMUL, {"zeros": zeros(6, 0, dtype=np.uint8)}, "zeros has the shape"),
    (MATMUL, {"bias": zeros(5)}, "bias has the shape"),
    (MATMUL, {"bias": zeros(6, dtype=np.float16)}, "(?i)type"),
    (MATMUL, {"residual": zeros(2, 6)}, r"residual has the shape \[2, 6\], not \[3, 6\]"),
    (MATMUL, {"residual": zeros(3, 1)}, "residual has the shape"),
    (MATMUL, {"residual": zeros()}, "residual has the shape"),
    (BYTE_MATMUL, {"codes": zeros(6, 2, 16, dtype=np.uint8)}, "codes has the shape"),
    (BYTE_MATMUL, {"zeros": zeros(6, 1, dtype=np.uint8)}, "zeros has the shape"),
    (GATHER, {"bits": None}, "bits is a required attribute"),
    (GATHER, {"bits": 7}, "bits must be 2, 3, 4, 5, 6 or 8"),
    (GATHER, {"bits": 3}, r"codes has the shape \[6, 2, 16\], not \[6, 2, 12\]"),
    (GATHER, {"bits": 8}, "codes has the shape"),
    (GATHER, {"indices": np.array([6])}, "index 6 is out of range for 6 rows"),
    (GATHER, {"indices": np.array([0, -7], np.int32)}, "index -7 is out of range"),
    (GATHER, {"indices": np.array([-(2**63)])}, "out of range"),
    (GATHER, {"indices": zeros(2)}, "indices must be int32 or int64"),
    (DEQUANTIZE, {"N": 2**31 - 1, "K": 2**20}, "codes has the shape"),
    (DEQUANTIZE, {"scales": zeros(12)}, "scales has the shape"),
    (ROUND, {"bits": 1}, "bits must be from 2 to 16"),
    (ROUND, {"bits": 17}, "bits must be from 2 to 16"),
    (ROUND, {"bits": 4.0}, "bits must be an integer"),
    (ROUND, {"group_size": None}, "group_size is a required attribute"),
    (ROUND, {"group_size": 0}, "group_size must be at least 1"),
    (ROUND, {"scope": "row"}, "scope must be one of token, group, tensor"),
    (ROUND, {"format": "e3m4"}, "format must be one of"),
    (ROUND, {"format": "e4m3", "stochastic": 1}, "for the int format"),
    (ROUND, {"asymmetric": 2}, "must be 0 or 1"),
    (ROUND, {"site": -1}, "site must be from 0"),
    (NORMED, {"bits": None}, "bits is a required attribute"),
    (NORMED, {"bits": 1}, "bits must be 2, 3, 4, 5, 6 or 8"),
    (NORMED, {"activation": "tanh"}, "activation must be one of"),
    (NORMED, {"activation": "relu", "gate": "silu"}, "activation excludes"),
    (NORMED, {"activation": "relu", "residual": zeros(1, 6)}, "activation excludes"),
    (NORMED, {"normed": 2}, "normed must be 0 or 1"),
    (NORMED, {"normed": 1}, "one more output"),
    (NORMED, {"normed": 1, "outputs": ["a", "b"], "residual": zeros(3, 6)}, "normed excludes"),
    (NORMED, {"norm": "batch"}, "norm must be one of"),
    (NORMED, {"epsilon": -1.0}, "epsilon must be finite"),
    (NORMED, {"epsilon": 1}, "epsilon must be a float"),
    (NORMED, {"gain": zeros(41)}, r"gain has the shape \[41\], not \[40\]"),
    (NORMED, {"shift": zeros(40, dtype=np.float16)}, "shift must be float32"),
    (ATTENTION, {"heads": None}, "heads is a required attribute"),
    (ATTENTION, {"heads": 3}, "multiple of kv_heads"),
    (ATTENTION, {"kv_heads": 0}, "multiple of kv_heads"),
    (ATTENTION, {"head_size": 257}, "head_size must be from 1 to 256"),
    (ATTENTION, {"head_size": 4}, r"query has the shape \[2, 3, 32\], not \[2, 3, 16\]"),
    (ATTENTION, {"causal": 0, "window": 2}, "a window needs causal"),
    (ATTENTION, {"window": -1}, "window is negative"),
    (ATTENTION, {"scale": float("nan")}, "scale must be finite"),
    (ATTENTION, {"softcap": -1.0}, "softcap must be"),
    (ATTENTION, {"cache": "int4"}, "cache must be one of"),
    (ATTENTION, {"cache": "float16"}, "does not agree with the past's type"),
    (ATTENTION, {"outputs": ["a", "b"]}, "one output, or three"),
    (ATTENTION, {"outputs": ["a"]}, "go together"),
    (ATTENTION, {"query": zeros(6, 32)}, "three axes"),
    (ATTENTION, {"value": None}, "key and value go together"),
    (ATTENTION, {"key": zeros(2, 4, 16)}, "key has the shape"),
    (ATTENTION, {"past_value": zeros(2, 2, 4, 8)}, "past_value has the shape"),
    (ATTENTION, {"past_key": zeros(2, 5, 16)}, "four axes"),
    (ATTENTION, {"mask": zeros(2, 8)}, "mask must be int64, int32 or bool"),
    (ATTENTION, {"mask": zeros(8, dtype=np.int64)}, "mask must have two axes"),
    (ATTENTION, {"mask": zeros(2, 9, dtype=np.int64), "bias": None}, "total length is 9, but"),
    (ATTENTION, {"bias": zeros(2, 2, 3, 8)}, "bias has the shape"),
    (ATTENTION, {"sin": None}, "cos and sin go together"),
    (ATTENTION, {"sin": zeros(7, 4)}, "sin has the shape"),
    (ATTENTION, {"cos": zeros(8, 5), "sin": zeros(8, 5)}, "from 1 to head_size / 2"),
    (ATTENTION, {"positions": zeros(2, 3, dtype=np.int32)}, "positions must be int64"),
    (ATTENTION, {"positions": np.full((1, 3), 8)}, "position 8 is out of range for the 8 rows"),
    (ATTENTION, {"key_gain": zeros(16)}, "key_gain has the shape"),
    (STEP, {"last": np.array([0, 6], np.int32)}, "last is 6, but the total length is 6"),
    (STEP, {"last": np.array([-1, 0], np.int32)}, "last is -1"),
    (STEP, {"last": np.array([1, 1])}, "last must be int32"),
    (STEP, {"total": np.array(2**31 - 1, np.int32)}, "the total length is 2147483647"),
    (STEP, {"total": np.array(6)}, "total must be one int32"),
    (STEP, {"cos": zeros(2, 4), "sin": zeros(2, 4)}, "out of range for the 2 rows"),
    (STEP, {"past_key": zeros(2, 2, 6, 8, dtype=np.int8)}, "past_key has the shape"),
    (ENCODER, {"cache": "int8"}, "needs a cache"),
    (ENCODER, {"last": zeros(2, dtype=np.int32)}, "last needs a cache"),
    (ENCODER, {"positions": zeros(2, 3, dtype=np.int64)}, "as tables"),
    (ENCODER, {"cos": zeros(2, 2, 4), "sin": zeros(2, 2, 4)}, "cos has the shape"),
    (ATTENTION, {"sinks": zeros(2)}, r"sinks has the shape \[2\], not \[4\]"),
    (ATTENTION, {"sinks": zeros(4, dtype=np.float16)}, "sinks must be float32"),
    (ENCODER, {"compute": "int8"}, "compute must be one of float, int16"),
    (CROSS, {"key": zeros(2, 5, 16)}, "key must have four axes"),
    (CROSS, {"key": zeros(1, 2, 5, 8)}, "key has the shape"),
    (CROSS, {"value": zeros(2, 2, 4, 8)}, "value has the shape"),
    (CROSS, {"query": zeros(2, 3, 64)}, "query has the shape"),
    (CROSS, {"mask": zeros(2, 3, dtype=np.int64)}, "mask has the shape"),
    (CROSS, {"bias": zeros(2, 4, 3, 3)}, "bias has the shape"),
    (GREEDY, {"logits": zeros()}, "must have an axis"),
    (GREEDY, {"logits": zeros(2, 0)}, "a row of logits must have from 1"),
]


@pytest.mark.parametrize(("case", "changes", "cause"), NODES)
def test_a_wrong_node_names_its_fault(case, changes, cause):
    with pytest.raises(REFUSALS, match=cause):
        run_changed(case, changes)


@pytest.mark.parametrize(
    "case",
    [MATMUL, BYTE_MATMUL, GATHER, DEQUANTIZE, ROUND, NORMED, ATTENTION, STEP, CROSS],
    ids=lambda c: c.op,
)
def test_randomly_damaged_nodes_run_or_are_refused(case):
    assert [y.shape for y in run_changed(case, {})] == case.output_shapes()
    draw, refused = random.Random(0), 0
    numbers = (-(2**63), -1, 0, 1, 5, 8, 16, 33, 40, 64, 2**31, 2**63 - 1)
    inputs = {name: values for name, values in case.inputs().items() if values is not None}
    for _ in range(60):
        name, values = draw.choice(list(inputs.items()))
        shape = [max(0, size + draw.choice((-1, 0, 0, 1))) for size in values.shape]
        damage = [
            (name, np.resize(values, shape[draw.choice((0, 0, 1)) :])),
            (draw.choice(list(case.attributes)), draw.choice(numbers)),
        ]
        try:
            run_changed(case, dict(draw.sample(damage, draw.choice((1, 2)))))
        except REFUSALS:
            refused += 1
    assert refused > 10


ARGUMENTS = [
    (MATMUL, "a", None, "A is null"),
    (MATMUL, "m", -1, "negative"),
    (MATMUL, "m", 2**62, "too large"),
    (MATMUL, "type", 11, "element type"),
    (MATMUL, "compute", -1, "compute is unknown"),
    (MATMUL, "gate", 9, "gate is unknown"),
    (MATMUL, "widths", (3, 0, 3), "sum to N"),
    (MATMUL, "widths", (3, 3, 0), "an output is null"),
    (MATMUL, "weight.codes", None, "codes is null"),
    (MATMUL, "weight.scale_type", 16, "scales must be"),
    (BYTE_MATMUL, "widths", (3, 3, 0), "exclude each other"),
    (GATHER, "index_bytes", 2, "int32 or int64"),
    (GATHER, "indices", None, "count must be N"),
    (DEQUANTIZE, "output", None, "output is null"),
    (ROUND, "group_size", 11, "group_size must be"),
    (ROUND, "format", 3, "format is unknown"),
    (ROUND, "grid", 2, "grid is unknown"),
    (ROUND, "input", None, "input is null"),
    (NORMED, "size", 8, "must each be that struct's sizeof"),
    (NORMED, "weight.size", 0, "must each be that struct's sizeof"),
    (NORMED, "weight.size", 72, "must each be that struct's sizeof"),  # the op is then too short
    (NORMED, "norm", 3, "norm is unknown"),
    (NORMED, "constant_weight", 2, "must be 0 or 1"),
    (ATTENTION, "size", 0, "must each be that struct's sizeof"),
    (ATTENTION, "cache", 3, "cache is unknown"),
    (ATTENTION, "key_stride", 15, "a stride is less"),
    (ATTENTION, "present_slots", 9, "the larger of past_slots and total"),
    (ATTENTION, "present_value", None, "a present is null"),
    (ATTENTION, "mask_bytes", 2, "mask must be"),
    (ATTENTION, "bias_strides", (0, -1, 0), "negative"),
    (ATTENTION, "rotary_size", 7, "rotary_size must be even"),
    (ATTENTION, "sin", None, "sin is null"),
    (ENCODER, "rope_rows", 5, "fewer rows than there are tokens"),
    (CROSS, "total", 6, "must be past_slots"),
    (CROSS, "past_value", None, "past_value is null"),
    (CROSS, "causal", 1, "has no causality"),
    (CROSS, "cross", 2, "must be 0 or 1"),
    (GREEDY, "output", None, "output is null"),
]


@pytest.mark.parametrize(("case", "field", "value", "cause"), ARGUMENTS)
def test_a_wrong_c_argument_names_its_fault(case, field, value, cause):
    with Buffers(case, Host()) as buffers:
        owner, _, name = field.rpartition(".")
        setattr(buffers.op.weight if owner else buffers.op, name, value)
        with pytest.raises(KernelError, match=cause):
            Library(onnxq.library_path()).run(buffers.op, Context())


def test_a_past_without_room_cannot_be_its_own_present():
    with Buffers(ATTENTION, Host()) as buffers:
        buffers.op.present_key = buffers.op.past_key
        with pytest.raises(KernelError, match="no room for the new tokens"):
            Library(onnxq.library_path()).run(buffers.op, Context())


def test_a_wrong_context_is_refused():
    library = Library(onnxq.library_path())
    with Buffers(MATMUL, Host()) as buffers:
        with pytest.raises(KernelError, match="device is unknown"):
            library.run(buffers.op, Context(device=2))
        with pytest.raises(KernelError, match="threads is negative"):
            library.run(buffers.op, Context(threads=-1))
        with pytest.raises(KernelError, match="null"):
            library.call("onnxq_quant_matmul", byref(buffers.op), None)

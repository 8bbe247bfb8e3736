"""Wrong nodes and wrong C arguments get an error that names the cause, and never a crash."""

import random
from ctypes import byref

import numpy as np
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state as ort_errors

import onnxq
from onnxq.diagnosis.cases import Case
from onnxq.diagnosis.harness import Buffers, Host
from onnxq.diagnosis.nodes import node_model
from onnxq.running.binding import Context, KernelError, Library

WEIGHT = {"K": 40, "N": 6, "block_size": 32}
MATMUL = Case("Int4MatMul", "float32", (3,), WEIGHT | {"compute": "int8"}, ("zeros", "bias"))
BYTE_MATMUL = Case("Int8MatMul", "float16", (3,), MATMUL.attributes, ("zeros", "residual"))
GATHER = Case("QuantGather", "float32", (4,), WEIGHT | {"bits": 4}, ("zeros",))
DEQUANTIZE = Case("Dequantize", "bfloat16", (), WEIGHT | {"bits": 8})
ROUND = Case("QuantizeDequantize", "float32", (3, 10), {"scope": "group", "group_size": 4})
REFUSALS = (onnxq.InputError, ort_errors.InvalidArgument, ort_errors.Fail)


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


def run_changed(case, changes):
    """Run the case with some inputs, attributes or outputs replaced. None removes one."""
    inputs, attributes = case.inputs(), dict(case.attributes)
    for name, value in changes.items():
        (inputs if name in inputs else attributes)[name] = value
    outputs = attributes.pop("outputs", ["y0"])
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
    (MATMUL, {"residual": zeros(1, 6)}, r"residual has the shape \[1, 6\], not \[3, 6\]"),
    (BYTE_MATMUL, {"codes": zeros(6, 2, 16, dtype=np.uint8)}, "codes has the shape"),
    (BYTE_MATMUL, {"zeros": zeros(6, 1, dtype=np.uint8)}, "zeros has the shape"),
    (GATHER, {"bits": None}, "bits is a required attribute"),
    (GATHER, {"bits": 2}, "bits must be 4 or 8"),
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
]


@pytest.mark.parametrize(("case", "changes", "cause"), NODES)
def test_a_wrong_node_names_its_fault(case, changes, cause):
    with pytest.raises(REFUSALS, match=cause):
        run_changed(case, changes)


@pytest.mark.parametrize(
    "case", [MATMUL, BYTE_MATMUL, GATHER, DEQUANTIZE, ROUND], ids=lambda c: c.op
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
]


@pytest.mark.parametrize(("case", "field", "value", "cause"), ARGUMENTS)
def test_a_wrong_c_argument_names_its_fault(case, field, value, cause):
    with Buffers(case, Host()) as buffers:
        owner, _, name = field.rpartition(".")
        setattr(buffers.op.weight if owner else buffers.op, name, value)
        with pytest.raises(KernelError, match=cause):
            Library(onnxq.library_path()).run(buffers.op, Context())


def test_a_wrong_context_is_refused():
    library = Library(onnxq.library_path())
    with Buffers(MATMUL, Host()) as buffers:
        with pytest.raises(KernelError, match="device is unknown"):
            library.run(buffers.op, Context(device=2))
        with pytest.raises(KernelError, match="threads is negative"):
            library.run(buffers.op, Context(threads=-1))
        with pytest.raises(KernelError, match="null"):
            library.call("onnxq_matmul", byref(buffers.op), None)

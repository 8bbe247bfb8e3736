"""Callers that were compiled with another release's onnxq.h."""

import ctypes
import struct

import pytest

import onnxq
from onnxq.diagnosis.cases import all_cases
from onnxq.diagnosis.checking import verify
from onnxq.diagnosis.harness import Buffers, Host
from onnxq.running.binding import _FUNCTIONS, Attention, Context, KernelError, Library, Weight

CASES = {case.op: case for case in reversed(all_cases())}
WEIGHT_END = 8 + ctypes.sizeof(Weight)


def grown(fields, more):
    return struct.pack("N", len(fields) + len(more)) + fields[8:] + more


def call(op, fields, context):
    rubbish = b"\xa5" * 256  # which a library that reads past `size` would meet
    Library(onnxq.library_path()).call(_FUNCTIONS[type(op)], fields + rubbish, context + rubbish)


def run_grown(case, of_op=b"", of_weight=b"", of_context=b""):
    with Buffers(case, Host()) as buffers:
        fields = bytes(buffers.op)
        if hasattr(buffers.op, "weight"):
            weight = grown(fields[8:WEIGHT_END], of_weight)
            fields = fields[:8] + weight + fields[WEIGHT_END:]
        call(buffers.op, grown(fields, of_op), grown(bytes(Context()), of_context))
        verify(case, buffers.outputs(), in_place="in_place" in case.traits)


@pytest.mark.parametrize("op", CASES)
def test_a_later_header_works_while_its_new_fields_are_zero(op):
    run_grown(CASES[op], of_op=bytes(24), of_weight=bytes(16), of_context=bytes(8))


def test_an_attention_that_ends_before_its_sinks_works():
    with Buffers(CASES["Attention"], Host()) as buffers:
        call(buffers.op, grown(bytes(buffers.op)[: Attention.sinks.offset], b""), bytes(Context()))
        verify(CASES["Attention"], buffers.outputs(), in_place=True)


@pytest.mark.parametrize("place", ["of_op", "of_weight", "of_context"])
def test_a_field_that_the_library_lacks_is_refused(place):
    with pytest.raises(KernelError, match="needs a newer onnxq library"):
        run_grown(CASES["QuantMatMul"], **{place: bytes(7) + b"\1"})


@pytest.mark.parametrize("op", CASES)
@pytest.mark.parametrize(("device", "threads"), [(0, 0), (0, 2), (1, 0)])
def test_a_context_of_release_0_2_is_refused(op, device, threads):
    context = struct.pack("iiPPN", device, threads, 0, 0, 0)
    with Buffers(CASES[op], Host()) as buffers, pytest.raises(KernelError, match="built again"):
        call(buffers.op, bytes(buffers.op), context)


@pytest.mark.parametrize("op", ["QuantMatMul", "ExpertMatMul", "Dequantize", "QuantizeDequantize"])
def test_an_op_of_release_0_2_is_refused(op):
    """A weight had no size then, and neither had the last two of these."""
    with Buffers(CASES[op], Host()) as buffers:
        fields = bytes(buffers.op)[8:]
        if hasattr(buffers.op, "weight"):
            fields = fields[8:]
        if op.endswith("MatMul"):
            fields = struct.pack("N", 8 + len(fields)) + fields
        with pytest.raises(KernelError, match="built again"):
            call(buffers.op, fields, bytes(Context()))

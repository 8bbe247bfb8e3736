"""The reference against known values, and the checks against faults planted for them."""

import ctypes
from dataclasses import replace

import numpy as np
import pytest
import torch

from onnxq import CheckFailed, reference
from onnxq.diagnosis import oracle
from onnxq.diagnosis.attention.cases import attention
from onnxq.diagnosis.case import Case
from onnxq.diagnosis.cases import all_cases
from onnxq.diagnosis.checking import torch_outputs, verify
from onnxq.diagnosis.harness import Buffers, Host

PRODUCT = {"K": 200, "N": 48, "block_size": 32, "compute": "float"}


def rounded(values, **options):
    return reference.quantize_dequantize(torch.tensor(values), **options).tolist()


def test_the_numpy_oracle_agrees_with_the_torch_reference():
    for case in all_cases():
        if "bad_index" not in case.traits:
            verify(case, oracle.outputs(case, case.inputs()), judge=torch_outputs)


@pytest.mark.parametrize(
    ("counter", "key", "words"),
    [  # the known answers that Random123 publishes for Philox4x32-10
        ([0] * 4, [0] * 2, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        ([2**32 - 1] * 4, [2**32 - 1] * 2, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
        (
            [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
            [0xA4093822, 0x299F31D0],
            [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
        ),
    ],
)
def test_philox_known_answers(counter, key, words):
    assert [
        int(word) for word in reference.rounding.philox(list(torch.tensor(counter)), key)
    ] == words


def test_the_even_code_is_the_low_nibble():
    codes = torch.full((1, 2, 8), 0xA3, dtype=torch.uint8)
    scales, zeros = torch.tensor([[0.5, -2.0]]), torch.tensor([[0x41]], dtype=torch.uint8)
    assert reference.dequantize(codes, scales, zeros, k=18)[0, 14:].tolist() == [1, 4.5, 2, -12]
    assert reference.dequantize(codes, scales, k=2).tolist() == [[-2.5, 1]]


def test_grids_on_worked_values():
    assert rounded([7.0, 0.5, 1.5, -2.5], bits=4) == [7, 0, 2, -2]
    assert rounded([3.0, 1.4, 2.6], bits=2, asymmetric=True) == [3, 1, 3]
    assert rounded([448.0, 17.0, 19.0, 2.0**-10], format="e4m3") == [448, 16, 20, 0]
    assert rounded([1.0, -1.0, 0.3], bits=2, grid="deepspeed") == pytest.approx(
        [0.5, -1, 0.5], 1e-4
    )


@pytest.mark.parametrize("grid", ["standard", "deepspeed"])
@pytest.mark.parametrize("stochastic", [False, True])
def test_an_asymmetric_grid_has_its_levels_and_covers_its_range(grid, stochastic):
    """DeepSpeed's kernel has a level too many, and its stochastic path is always symmetric."""
    x = np.linspace(20000, 90000, 4001, dtype=np.float32) - (20000 if grid == "standard" else 0)
    levels = set(rounded(x, bits=3, grid=grid, asymmetric=True, stochastic=stochastic))
    assert len(levels) == 8
    assert min(levels) == x[0]


def test_stochastic_rounding_steps_up_as_often_as_the_remainder():
    y = np.array(rounded([7.0] + [2.25] * 40000, bits=4, stochastic=True, seed=3)[1:])
    assert set(y) == {2, 3}
    assert y.mean() == pytest.approx(2.25, abs=0.01)


def drop_last_column(inputs):
    inputs["A"][..., -1] = 0


def swap_nibbles_of_one_byte(inputs):
    byte = inputs["codes"][:, 2, 0]
    byte[:] = byte >> 4 | byte << 4


def forget_bias(inputs):
    inputs["bias"] = None


def poison(inputs):
    inputs["scales"][7, 0] = np.nan


@pytest.mark.parametrize("fault", [drop_last_column, swap_nibbles_of_one_byte, forget_bias, poison])
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("gate", [{}, {"gate": "silu"}])
def test_a_small_fault_in_a_product_is_caught(fault, dtype, device, gate):
    case = Case("Int4MatMul", dtype, (8,), PRODUCT | gate, ("zeros", "bias"))
    inputs = case.inputs()
    fault(inputs)
    with pytest.raises(CheckFailed, match="values are wrong"):
        verify(case, oracle.outputs(case, inputs), device=device)


def test_the_two_computes_and_the_two_gelus_are_told_apart():
    case = Case("Int8MatMul", "float32", (8,), PRODUCT | {"gate": "gelu"})
    for change in ({"compute": "int8"}, {"gate": "gelu_tanh"}):
        other = replace(case, attributes=case.attributes | change)
        with pytest.raises(CheckFailed):
            verify(case, oracle.outputs(other, case.inputs()))


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("change", [{"norm": "rms"}, {"epsilon": 0.02}, {"norm": ""}])
def test_a_wrong_prologue_is_caught(change, device):
    attributes = PRODUCT | {"bits": 4, "norm": "layer", "epsilon": 1e-5}
    case = Case("QuantMatMul", "float16", (8,), attributes, ("gain", "shift"))
    other = replace(case, attributes=attributes | change)
    with pytest.raises(CheckFailed, match="values are wrong"):
        verify(case, oracle.outputs(other, case.inputs()), device=device)


def test_the_reference_attends_as_torch_does():
    query, key, value = torch.randn(3, 2, 4, 6, 8, generator=torch.Generator().manual_seed(0))
    key, value = key[:, :2], value[:, :2]
    expected = torch.nn.functional.scaled_dot_product_attention(
        query, key, value, is_causal=True, enable_gqa=True
    )
    new = [x[:, :, 4:].transpose(1, 2).flatten(2) for x in (query, key, value, expected)]
    past = key[:, :, :4], value[:, :, :4]
    got = reference.attention(*new[:3], *past, heads=4, kv_heads=2, head_size=8, causal=True)
    torch.testing.assert_close(got, [new[3], key, value])


@pytest.mark.parametrize(
    ("value", "row"),
    [
        ([127.0, -63.5], [127, -64, 0, -7, 0, 0]),  # the scale is 128 * 2^-7
        ([127.25, 1.0], [126, 1, 1, -7, 0, 0]),  # rounded up, to 129 * 2^-7
        ([253.75, 3.0], [127, 2, 0, -6, 0, 0]),  # and on to the next power of two
        ([0.0, 0.0], [0, 0, 0, -126, 0, 0]),
        ([1.0, np.inf], [0, 0, 0, 127, 0, 0]),
    ],
)
def test_an_8_bit_row_on_worked_values(value, row):
    x, past = torch.tensor([[value]]), torch.zeros((1, 1, 0, 6), dtype=torch.int8)
    outputs = reference.attention(
        x, x, x, past, past, heads=1, kv_heads=1, head_size=2, cache="int8"
    )
    assert outputs[2].flatten().tolist() == row


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("cache", ["", "float16", "int8"])
@pytest.mark.parametrize("change", [{"window": 198}, {"softcap": 9.0}, {"scale": 0.135}])
def test_a_small_fault_in_attention_is_caught(change, cache, device, dtype):
    options = {"dtype": dtype, "cache": cache, "causal": 1}
    case = attention((2, 16), 184, (4, 2, 64), "tables", **options)
    other = replace(case, attributes=case.attributes | change)
    with pytest.raises(CheckFailed, match=r"\d values are wrong"):
        verify(case, oracle.outputs(other, case.inputs()), device=device)


@pytest.mark.parametrize("cache", ["", "float16", "int8"])
@pytest.mark.parametrize("slot", [0, 4, 9], ids=["old", "new", "unused"])
@pytest.mark.parametrize("half", [1, 2])
def test_one_wrong_value_in_a_cache_is_caught(half, slot, cache):
    case = attention((1, 1), 4, (2, 1, 16), "tables", "spare", cache=cache)
    outputs = oracle.outputs(case, case.inputs())
    outputs[half][0, 0, slot, 3] += 1 if cache == "int8" else 0.004
    with pytest.raises(CheckFailed, match=r"1 of \d+ present"):
        verify(case, outputs, device="cuda")


def test_rounding_is_judged_to_the_last_bit():
    case = Case("QuantizeDequantize", "float32", (3, 9), {"scope": "token"})
    [y] = oracle.outputs(case, case.inputs())
    y[1, 1] = np.nextafter(y[1, 1], np.inf)
    with pytest.raises(CheckFailed, match="1 of 27"):
        verify(case, [y])


@pytest.mark.parametrize(
    ("field", "offset", "complaint"),
    [("output", -1, "outside output 0"), ("output", 108, "outside"), ("input", 3, "into X")],
)
def test_a_stray_write_is_caught(field, offset, complaint):
    case = Case("QuantizeDequantize", "float32", (3, 9), {"scope": "token"})
    with Buffers(case, Host()) as buffers:
        ctypes.memset(getattr(buffers.op, field) + offset, 0, 1)
        with pytest.raises(CheckFailed, match=complaint):
            buffers.outputs()

"""The CUDA kernels and their launch logic, run on the host."""

import ctypes
import re

import numpy as np
import pytest

from onnxq.diagnosis import cuda_worker
from onnxq.diagnosis.attention.cases import attention, cross_attention
from onnxq.diagnosis.cases import all_cases
from onnxq.diagnosis.checking import torch_outputs, verify
from onnxq.diagnosis.cuda_cases import (
    OTHER_BITS,
    decode,
    experts,
    matmul,
    planned_cases,
    routed_cases,
    split_cases,
)
from onnxq.diagnosis.cuda_plans import check_every_plan, check_plans, layer_plans
from onnxq.diagnosis.harness import Buffers, Host, check_case, run_case
from onnxq.running import driver
from onnxq.running.binding import Context
from onnxq.running.cuda_trial import Trial
from tests.cuda import builds, tools
from tests.cuda.turbomind import TURBOMIND_SHAPES, check_turbomind
from tests.diagnosis import test_same_bits as same_bits

SORTED = ("sort_choices", "stage_rows", "write_choices")


@pytest.fixture(scope="module")
def kernels(emulated_path):
    """Each kernel's name, by its address."""
    sources = "".join(path.read_text() for path in builds.KERNELS.glob("*.cu"))
    declared = set(re.findall(r"__global__ void __launch_bounds__\(.*\)\s+(\w+)\(", sources))
    declared.remove("architecture_probe")
    lines = builds.run(tools.program("nm"), "-C", "--defined-only", emulated_path).splitlines()
    symbols = {name: int(offset, 16) for offset, _, name in (line.split(" ", 2) for line in lines)}
    anchor = ctypes.CDLL(emulated_path).onnxq_emulated_pop_kernel
    base = ctypes.cast(anchor, ctypes.c_void_p).value - symbols["onnxq_emulated_pop_kernel"]
    found = {}
    for symbol, offset in symbols.items():
        name = re.sub(r"onnxq::cuda::|\(anonymous namespace\)::|^void ", "", symbol)
        if re.split("[<(]", name)[0] in declared and re.fullmatch(r"[^(]*\([^(]*\)", name):
            found[base + offset] = name.split("(")[0]
    assert {name.split("<")[0] for name in found.values()} == declared
    return found


@pytest.fixture
def launched(emulated_path, kernels):
    """Gives the kernels that were launched since it was last called."""
    pop = ctypes.CDLL(emulated_path).onnxq_emulated_pop_kernel
    pop.restype = ctypes.c_void_p

    def names():
        return {kernels[address] for address in iter(pop, None)}

    names()
    return names


def check_with_only_a_misaligned(library, case):
    """The shared cases misalign the codes too, which keeps them off the tensor cores."""
    memory = Host("cuda")
    with Buffers(case, memory) as buffers:
        op = buffers.op
        shifted = np.frombuffer(b"\0\0" + ctypes.string_at(op.a, 2 * op.m * op.weight.k), np.uint8)
        op.a = memory.upload(shifted) + 2
        size = library.workspace_bytes(op)
        library.run(op, Context(1, 0, None, buffers.writable("the workspace", size), size))
        verify(case, buffers.outputs(), device="cuda")


def depends_on_the_card(case):
    """The other ops run the same kernels on all of them."""
    return case.op.endswith(("MatMul", "Attention"))


def test_every_kernel_is_right(emulated, emulate, monkeypatch, kernels, launched):
    for case in [*all_cases(), *split_cases(), *routed_cases()]:
        check_case(emulated, case, Host("cuda"), judge=torch_outputs)
    check_turbomind(emulated, Host("cuda"), *TURBOMIND_SHAPES[0])
    check_with_only_a_misaligned(emulated, matmul(3, 96, 40, "bias", dtype="bfloat16"))
    emulate(card="small-h100", order="reverse")
    for case in planned_cases():
        check_every_plan(emulated, case, Host("cuda"), judge=torch_outputs)
    emulate(card="h100")
    monkeypatch.setenv("ONNXQ_CUDA_KERNELS", "basic")  # the emulator then refuses what they lack
    for case in [*all_cases()[::5], *split_cases()]:
        check_case(emulated, case, Host("cuda"))
    emulate(card="t4")
    for case in [*filter(depends_on_the_card, all_cases()), *split_cases(), *routed_cases()]:
        check_case(emulated, case, Host("cuda"))
    assert set(kernels.values()) - launched() == set()


@pytest.mark.parametrize(
    ("card", "order", "first"),
    [("a100", "shuffled", 0), ("small-a10", "reverse", 1), ("h100", "shuffled", 2)],
)
def test_other_cards_in_other_thread_orders(emulated, emulate, card, order, first):
    emulate(card=card, order=order)
    for case in [*all_cases(), *split_cases(), *routed_cases()][first::3]:
        check_case(emulated, case, Host("cuda"))


@pytest.mark.parametrize(
    ("card", "absent"),
    [("h100", {"merge_parts"}), ("a100", {"multiply_token", "wgmma_gemm"})],
)
def test_the_check_at_first_use_launches_all_that_the_card_can_run(
    emulated_path, emulate, monkeypatch, kernels, launched, card, absent
):
    emulate(card=card)
    monkeypatch.setenv("ONNXQ_LIBRARY", str(emulated_path))
    monkeypatch.setattr(driver, "DRIVER", str(builds.fake_driver()))
    for check in cuda_worker.checks(Trial(thorough=False, sessions=False, seconds=0)):
        check.run()
    # No session gives tensor cores a misaligned A.
    missed = set(kernels.values()) - launched() - {"stage_rows<Float16, false>"}
    missed = {name.split("<")[0] for name in missed}
    assert missed == {"make_items", *absent}  # TurboMind's, which no model runs


def test_the_plans_of_large_layers_are_right_on_their_small_cases(emulated):
    for plan, case in layer_plans(emulated)[::7]:
        check_plans(emulated, case, Host("cuda"), [plan])


def test_the_order_of_threads_and_blocks_changes_no_bit(emulated, emulate):
    routed = experts((150, 2), 5, 64, 16, epilogue="weights")
    for case in [*split_cases(), matmul(70, 1056, 200), matmul(9, 4096, 64), routed]:
        results = set()
        for order in ("forward", "reverse", "shuffled"):
            emulate(order=order)
            results.add(b"".join(map(np.ndarray.tobytes, run_case(emulated, case, Host("cuda")))))
        assert len(results) == 1, case.name


@pytest.mark.parametrize("card", ["h100", "a100"])
def test_guessed_tokens_get_the_bits_of_steps(emulated_path, emulate, monkeypatch, card):
    emulate(card=card)
    monkeypatch.setenv("ONNXQ_LIBRARY", str(emulated_path))
    same_bits.assert_tokens_get_the_bits_of_steps({"heads": 4, "kv_heads": 2}, 509, 4)


def test_shared_memory_has_no_bank_conflicts(emulated, emulate):
    emulate(card="small-h100", banks=1)
    for bits in (4, 8):
        for block_size in (16, 32):
            for m, n in [(8, 32), (16, 32), (130, 64)]:
                case = matmul(m, 256, n, "zeros", bits=bits, block_size=block_size)
                check_every_plan(emulated, case, Host("cuda"))
    for bits in OTHER_BITS:
        check_case(emulated, matmul(1, 1152, 16, bits=bits), Host("cuda"))
    for bits, m in [(2, 8), (3, 130), (5, 16)]:  # at 6 bits, a row's step is wider than its banks
        check_every_plan(emulated, matmul(m, 256, 32, "zeros", bits=bits), Host("cuda"))
    for m in (4, 64):
        check_case(emulated, matmul(m, 264, 64), Host("cuda"))
    for dtype in ("float16", "float32"):
        check_case(emulated, attention((1, 70), None, (2, 1, 64), dtype=dtype), Host("cuda"))


@pytest.mark.parametrize(
    ("card", "case", "expected"),
    [
        ("h100", matmul(1, 576, 192, "gain", norm="rms"), {"multiply_token"}),
        ("h100", matmul(4, 576, 192, dtype="bfloat16"), {"mma_gemv"}),
        ("h100", matmul(4, 576, 192, dtype="float32"), {"stage_rows", "mma_gemv"}),
        ("h100", matmul(64, 8192, 64), {"wgmma_gemm"}),
        ("a100", matmul(1, 8192, 512), {"mma_gemv", "add_splits"}),
        ("h100", matmul(1, 576, 192, bits=3), {"multiply_token"}),
        ("h100", experts((1, 2), 8, 64, 8, epilogue="silu"), {"mma_gemv", "write_choices"}),
        ("t4", experts((1, 2), 8, 64, 8, epilogue="weights"), {"plain_gemv", "add_choices"}),
        ("h100", experts((8, 2), 8, 64, 8), {*SORTED, "mma_gemv"}),
        ("h100", experts((128, 2), 8, 64, 8), {*SORTED, "mma_gemm"}),
        ("h100", decode(2048, (8, 2, 64), dtype="float16"), {"attend_once"}),
        ("a100", decode(2048, (8, 2, 64), dtype="float16"), {"attend_once", "merge_parts"}),
        ("h100", attention((1, 9), None, (2, 2, 32)), {"attend_in_tiles"}),
        ("h100", cross_attention((1, 1), 1500, (6, 6, 64)), {"attend_once"}),
        ("h100", cross_attention((1, 4), 1500, (6, 6, 64)), {"attend_in_tiles"}),
    ],
    ids=lambda value: getattr(value, "name", None),
)
def test_an_op_launches_no_more_than_it_needs(emulated, emulate, launched, card, case, expected):
    # The last block alone is enough, unless a kernel finds its work in what the others wrote.
    emulate(card=card, **({} if case.op == "ExpertMatMul" else {"tail": 1}))
    run_case(emulated, case, Host("cuda"))
    assert {name.split("<")[0] for name in launched()} == expected

"""The CUDA kernels and their launch logic, run on the host."""

import ctypes
import re

import numpy as np
import pytest

from onnxq.diagnosis.cases import all_cases
from onnxq.diagnosis.checking import torch_outputs
from onnxq.diagnosis.harness import Host, check_case, run_case
from tests.cuda import builds, tools
from tests.cuda.shapes import card_cases, product, split_cases
from tests.cuda.turbomind import TURBOMIND_SHAPES, check_turbomind


@pytest.fixture(scope="module")
def kernels(emulated_path):
    """Each kernel's name, by its address."""
    sources = "".join(path.read_text() for path in builds.KERNELS.glob("*.cu"))
    declared = set(re.findall(r"__global__ void __launch_bounds__\(.*?\)\s+(\w+)\(", sources))
    declared.remove("architecture_probe")
    lines = builds.run(tools.program("nm"), "-C", "--defined-only", emulated_path).splitlines()
    symbols = {name: int(offset, 16) for offset, _, name in (line.split(" ", 2) for line in lines)}
    anchor = ctypes.CDLL(emulated_path).onnxq_emulated_pop_kernel
    base = ctypes.cast(anchor, ctypes.c_void_p).value - symbols["onnxq_emulated_pop_kernel"]
    found = {}
    for symbol, offset in symbols.items():
        name = re.sub(r"onnxq::cuda::|\(anonymous namespace\)::|^void ", "", symbol)
        if name.split("<")[0] in declared and re.fullmatch(r"[^(]*\([^(]*\)", name):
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


def test_every_kernel_is_right(emulated, emulate, kernels, launched):
    for card, order, cases in [
        ("h100", "forward", [*all_cases(), *split_cases()]),
        ("small-h100", "forward", card_cases(1)),
        ("small-a100", "reverse", [c for c in card_cases(1) if c.shape == (250,)]),
    ]:
        emulate(card=card, order=order)
        for case in cases:
            check_case(emulated, case, Host("cuda"), judge=torch_outputs)
    check_turbomind(emulated, Host("cuda"), *TURBOMIND_SHAPES[0])
    assert set(kernels.values()) - launched() == set()


@pytest.mark.parametrize(
    ("card", "order"), [("t4", "reverse"), ("a100", "shuffled"), ("small-a10", "reverse")]
)
def test_other_cards_in_other_thread_orders(emulated, emulate, card, order):
    emulate(card=card, order=order)
    for case in [*all_cases(), *split_cases()]:
        check_case(emulated, case, Host("cuda"))


def test_the_order_of_threads_and_blocks_changes_no_bit(emulated, emulate):
    for case in [*split_cases(), product(70, 544, 200), product(9, 4096, 64)]:
        results = []
        for order in ("forward", "reverse", "shuffled"):
            emulate(order=order)
            results.append(np.concatenate(run_case(emulated, case, Host("cuda")), -1).tobytes())
        assert len(set(results)) == 1, case.name


@pytest.mark.parametrize("card", ["small-h100", "small-a100"])
def test_shared_memory_has_no_bank_conflicts(emulated, emulate, card):
    emulate(card=card, banks=1)
    for bits in (4, 8):
        for block_size in (16, 32):
            for m, n in [(16, 32), (128, 256), (257, 32)]:
                case = product(m, 256, n, "zeros", bits=bits, block_size=block_size)
                check_case(emulated, case, Host("cuda"))
    for m in (4, 64):
        check_case(emulated, product(m, 256, 64, dtype="float32"), Host("cuda"))


@pytest.mark.parametrize(
    ("card", "case", "expected"),
    [
        ("h100", product(1, 576, 192), {"mma_gemv"}),
        ("h100", product(128, 576, 192, dtype="bfloat16", block_size=128), {"mma_gemv"}),
        ("h100", product(512, 576, 192, bits=8), {"mma_gemm"}),
        ("h100", product(16, 4096, 12288), {"mma_gemv"}),
        ("h100", product(1, 12288, 4096), {"mma_gemv"}),
        ("h100", product(1, 8192, 1024), {"mma_gemv", "add_splits"}),
        ("h100", product(64, 4096, 12288), {"mma_gemm", "add_splits"}),
        ("h100", product(2048, 128, 12288), {"wgmma_gemm"}),
        ("a100", product(2048, 128, 12288), {"mma_gemm"}),
        ("h100", product(1, 576, 192, dtype="float32"), {"plain_gemv"}),
        ("h100", product(1, 576, 192, "misaligned"), {"plain_gemm", "add_splits"}),
        ("t4", product(1, 576, 192), {"plain_gemv"}),
    ],
    ids=lambda value: getattr(value, "name", None),
)
def test_real_shapes_take_the_intended_path(emulated, emulate, launched, card, case, expected):
    emulate(card=card, tail=1)
    run_case(emulated, case, Host("cuda"))
    assert {name.split("<")[0] for name in launched()} == expected

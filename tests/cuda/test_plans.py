"""Which kernel takes which product, and in which shape."""

import itertools
import shutil
from pathlib import Path

import pytest

from onnxq.diagnosis.cuda_cases import matmul
from onnxq.diagnosis.cuda_plans import layer_plans, plans_for_shape, without_row_count
from onnxq.diagnosis.harness import Host, run_case
from onnxq.running.binding import KernelError, Library

SWEEPS = Path(__file__).with_name("hopper_sweeps.txt").read_text().splitlines()


@pytest.mark.parametrize("row", [row for row in SWEEPS if not row.startswith("#")])
def test_the_cost_model_picks_one_of_the_five_best(emulated, row):
    sizes, best = row.split("|")
    k, n, block_size, m = map(int, sizes.split())
    # The kernel's own choice comes first among its plans, even where another kernel is preferred.
    plan = next(
        plan
        for plan in plans_for_shape(emulated, m, k, n, block_size=block_size)
        if plan.kernel == "hopper-gemm"
    )
    assert "/".join(map(str, plan[1:])) in [timed.split("=")[0] for timed in best.split()]


@pytest.mark.parametrize(
    ("card", "sizes", "options", "kernel"),
    [
        ("h100", (1, 576, 192), {}, "row-gemv"),
        ("h100", (1, 2048, 3072), {"dtype": "float32"}, "row-gemv"),
        ("h100", (1, 2048, 3072), {"scales": "float32"}, "tensor-gemv"),
        ("h100", (1, 28672, 8192), {}, "folded-gemv"),
        ("h100", (1, 4096, 28672), {}, "folded-gemv"),
        ("h100", (8, 4096, 12288), {}, "folded-gemv"),
        ("h100", (8, 4096, 12288), {"dtype": "bfloat16"}, "tensor-gemv"),
        ("h100", (8, 576, 1536), {}, "tensor-gemv"),
        ("h100", (16, 2048, 2048), {}, "tensor-gemv"),
        ("h100", (16, 4096, 12288), {}, "hopper-gemm"),
        ("h100", (64, 4096, 4096), {"dtype": "bfloat16", "block_size": 128}, "hopper-gemm"),
        ("h100", (2048, 576, 1536), {"dtype": "float32"}, "hopper-gemm"),
        ("h100", (2048, 4096, 4096), {"block_size": 16}, "tensor-gemm"),
        ("h100", (1, 1000, 192), {}, "general-gemv"),
        ("h100", (1, 576, 192), {"bits": 3}, "row-gemv"),
        ("h100", (8, 576, 192), {"bits": 5}, "tensor-gemv"),
        ("h100", (8, 576, 191), {"bits": 5}, "general-gemv"),
        ("h100", (2048, 4096, 4096), {"bits": 6}, "tensor-gemm"),
        ("a100", (1, 4096, 4096), {"bits": 2}, "tensor-gemv"),
        ("a100", (1, 4096, 4096), {"dtype": "float32"}, "folded-gemv"),
        ("a100", (2048, 4096, 4096), {"dtype": "float32"}, "tensor-gemm"),
        ("t4", (1, 576, 192), {}, "general-gemv"),
        ("t4", (64, 576, 192), {}, "general-gemm"),
    ],
)
def test_real_shapes_take_the_intended_kernel(emulated, emulate, card, sizes, options, kernel):
    emulate(card=card)
    assert plans_for_shape(emulated, *sizes, **options)[0].kernel == kernel


def kernels_in_use(library):
    return [plans_for_shape(library, m, 4096, 4096)[0].kernel for m in (1, 2048)]


BASIC, GENERAL = ["folded-gemv", "tensor-gemm"], ["general-gemv", "general-gemm"]


@pytest.mark.parametrize(
    ("card", "asked", "kernels"),
    [
        ("h100", "", ["row-gemv", "hopper-gemm"]),
        ("h100", "basic", BASIC),
        ("h100", "general", GENERAL),
        ("b200", "", BASIC),
        ("rtx5090", "", BASIC),
        ("rtx5090", "all", ["row-gemv", "tensor-gemm"]),
        ("a100", "all", BASIC),
    ],
)
def test_a_host_that_loads_the_library_alone(emulated, emulate, monkeypatch, card, asked, kernels):
    emulate(card=card)
    monkeypatch.setenv("ONNXQ_CUDA_KERNELS", asked)
    assert kernels_in_use(emulated) == kernels


def test_a_checked_set_holds_for_its_own_card(emulated_path, emulate, monkeypatch, tmp_path):
    library = Library(shutil.copy(emulated_path, tmp_path))  # trust lasts as long as a library
    h100, rtx5090 = 0, 9  # the emulator's devices
    library.trust_cuda_kernels(rtx5090, "all")
    library.trust_cuda_kernels(h100, "general")
    for card, kernel in [("rtx5090", "row-gemv"), ("b200", BASIC[0]), ("h100", GENERAL[0])]:
        emulate(card=card)
        assert kernels_in_use(library)[0] == kernel
    monkeypatch.setenv("ONNXQ_CUDA_KERNELS", "all")
    assert kernels_in_use(library) == GENERAL


# K and N of the layers of Llama 3.2 1B and Llama 3.1 8B; then of others, which doctor never names.
LAYERS = [(2048, 3072), (2048, 2048), (2048, 16384), (8192, 2048)]
LAYERS += [(4096, 6144), (4096, 4096), (4096, 28672), (14336, 4096)]
OTHER_LAYERS = [(896, 9728), (3584, 4608), (5120, 27648), (11008, 4096), (2560, 151936)]


@pytest.mark.parametrize("card", ["h100", "a100", "a10"])
def test_doctor_has_the_plans_of_real_layers(emulated, emulate, card):
    emulate(card=card)
    checked = {without_row_count(plan) for plan, case in layer_plans(emulated) if case.bits == 4}
    tiles = {plan[:3] for plan in checked}
    for (k, n), m in itertools.product(LAYERS + OTHER_LAYERS, (1, 24, 64, 128, 256, 512, 2048)):
        plan = without_row_count(plans_for_shape(emulated, m, k, n)[0])
        assert plan in checked if (k, n) in LAYERS else plan[:3] in tiles, (m, k, n, plan)


@pytest.mark.parametrize(
    ("name", "value"), [("ONNXQ_CUDA_KERNELS", "simple"), ("ONNXQ_CUDA_PLAN", "99")]
)
def test_a_wrong_setting_is_named(emulated, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(KernelError, match=name):
        run_case(emulated, matmul(1, 64, 8), Host("cuda"))

"""Which kernel takes which product, and in which shape."""

from pathlib import Path

import pytest

from onnxq.diagnosis.cuda_plans import list_plans
from onnxq.diagnosis.elements import ONNX_TYPES
from onnxq.diagnosis.harness import Host, run_case
from onnxq.running.binding import KernelError, QuantMatMul, Weight
from tests.cuda.shapes import product

SWEEPS = Path(__file__).with_name("hopper_sweeps.txt").read_text().splitlines()
ALIGNED = 4096  # planning reads no memory


def plans(library, m, k, n, block_size=32, scales="float16", dtype="float16", bits=4):
    weight = Weight(ALIGNED, ALIGNED, ALIGNED, n, k, bits, block_size, ONNX_TYPES[scales])
    op = QuantMatMul(weight, ALIGNED, None, None, (ALIGNED,), (n,), m, ONNX_TYPES[dtype])
    return [plan.split() for plan in list_plans(library, op)]


@pytest.mark.parametrize("row", [row for row in SWEEPS if not row.startswith("#")])
def test_the_cost_model_picks_one_of_the_five_best(emulated, row):
    sizes, best = row.split("|")
    k, n, block_size, m = map(int, sizes.split())
    # The kernel's own choice comes first among its plans, even where another kernel is preferred.
    plan = next(plan for plan in plans(emulated, m, k, n, block_size) if plan[0] == "hopper-gemm")
    assert "/".join(plan[1:]) in [timed.split("=")[0] for timed in best.split()]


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
    assert plans(emulated, *sizes, **options)[0][0] == kernel


def test_the_basic_kernels_are_those_of_older_cards(emulated, monkeypatch):
    monkeypatch.setenv("ONNXQ_CUDA_KERNELS", "basic")
    assert plans(emulated, 1, 4096, 4096)[0][0] == "folded-gemv"
    assert plans(emulated, 2048, 4096, 4096)[0][0] == "tensor-gemm"


@pytest.mark.parametrize(
    ("name", "value"), [("ONNXQ_CUDA_KERNELS", "simple"), ("ONNXQ_CUDA_PLAN", "99")]
)
def test_a_wrong_setting_is_named(emulated, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(KernelError, match=name):
        run_case(emulated, product(1, 64, 8), Host("cuda"))

"""The kernels are clean under AddressSanitizer, and the checks catch faults that are planted."""

import re
import subprocess
import sys

import pytest

from onnxq.diagnosis.attention.cases import attention
from onnxq.diagnosis.cases import all_cases
from onnxq.diagnosis.cuda_cases import decode, experts, matmul, rounding
from onnxq.diagnosis.cuda_plans import check_every_plan
from onnxq.diagnosis.harness import Host, check_case
from onnxq.errors import CheckFailed
from tests.cuda import builds

SYNCHRONIZATION = re.compile(
    r"__sync(threads|warp)\(|ptx::(wait_for_|commit_|begin_|fence_|sync_|arrive)\w*\b.*[;,]"
)
# A warp-wide instruction nearby makes the warp meet anyway, here and on today's cards. The
# barrier is there because PTX promises no ordering of memory across those instructions.
FOLLOWS_A_WARP_WIDE_INSTRUCTION = "the lanes meet anyway"


def first_of(op):
    return next(case for case in all_cases() if case.op == op and case.shape > (1, 1))


# A probe is a card, a case, and for a product how the plans to try begin.
GEMMS = [
    ("small-h100", matmul(128, 800, 256, "constant", bits=bits), "tensor-gemm") for bits in (4, 8)
]
FOLDED = [("h100", matmul(8, 5120, 32, "constant", "zeros"), "folded-gemv")]
HOPPER = [
    ("small-h100", matmul(64, 1568, 400, "constant", "zeros"), "hopper-gemm 64 192 1 12 2"),
    ("h100", matmul(64, 2048, 64, "constant", "zeros"), "hopper-gemm"),
]
ROWS = [("small-h100", matmul(1, 4096, 256, "constant", "residual", norm="layer"), "row-gemv")]
EXPERTS = [
    ("h100", experts((1, 2), 8, 64, 8), None),
    ("h100", experts((70, 2), 3, 32, 8, epilogue="weights"), None),
]
ATTENTION = [
    ("h100", decode(2500, (4, 1, 128), dtype="float16"), None),
    ("small-h100", decode(700, (4, 1, 64), dtype="float16", cache="int8"), None),
    ("h100", attention((1, 40), 150, (2, 1, 64), "tables", dtype="float16", causal=1), None),
]
# What runs the code of each file.
PROBES = {
    "attention_cache.cu": ATTENTION[2:],
    "attention_decode.cu": ATTENTION[:2],
    "attention_prefill.cu": ATTENTION[2:],
    "attention_tiles.cuh": ATTENTION,
    "attention_warp.cuh": ATTENTION,
    "experts.cu": EXPERTS,
    "folded_gemv.cu": FOLDED,
    "folded_slices.cuh": FOLDED,
    "gather.cu": [("h100", first_of("QuantGather"), None)],
    "gemm_pipeline.cuh": GEMMS,
    "general_matmul.cu": [("h100", matmul(m, 1000, 8), None) for m in (1, 64)],
    "greedy.cu": [("h100", first_of("Greedy"), None)],
    "hopper_consumers.cuh": HOPPER,
    "hopper_gemm.cu": HOPPER,
    "hopper_producers.cuh": HOPPER,
    "matmul.cu": [("h100", matmul(2, 8192, 32), None)],
    "product.cuh": [("h100", matmul(2, 256, 32), None), *EXPERTS[:1]],
    "ring.cuh": HOPPER,
    "rounding.cu": [("small-h100", rounding((130, 516), scope="token"), None)],
    "row_gemv.cu": ROWS,
    "row_steps.cuh": ROWS,
    "staging.cu": [("h100", matmul(2, 256, 32, "constant", norm="rms"), None)],
    "tensor_gemv.cu": [("small-h100", matmul(8, 6432, 64, "constant"), None)],
    "threads.cuh": ROWS,
}


def synchronizing_lines():
    """The text of each, by FILE:LINE."""
    return {
        f"{path.name}:{number}": line
        for path in sorted(builds.KERNELS.glob("*.cu*"))
        for number, line in enumerate(path.read_text().splitlines(), 1)
        if SYNCHRONIZATION.search(line.split("//")[0])
        and FOLLOWS_A_WARP_WIDE_INSTRUCTION not in line
    }


def line_of(file, text):
    lines = synchronizing_lines().items()
    [line] = [place for place, code in lines if place.startswith(file) and text in code]
    return line


def run_probes(library, emulate, file):
    for order in ("forward", "reverse"):
        for card, case, plans in PROBES[file]:
            emulate(card=card, order=order)
            if plans:
                check_every_plan(library, case, Host("cuda"), starting=plans)
            else:
                check_case(library, case, Host("cuda"))


@pytest.mark.parametrize("file", PROBES)
def test_the_probes_pass_with_nothing_omitted(emulated, emulate, file):
    run_probes(emulated, emulate, file)


@pytest.mark.parametrize("line", synchronizing_lines())
def test_omitting_any_barrier_wait_arrival_or_fence_is_caught(emulated, emulate, line):
    emulate(omit=line)
    with pytest.raises(CheckFailed):
        run_probes(emulated, emulate, line.split(":")[0])


@pytest.mark.parametrize(
    ("file", "text", "symptom"),
    [
        ("ring.cuh", "arrive_if", "deadlock"),
        ("ring.cuh", "fence_bulk_copies", "read with no proxy fence"),
        ("hopper_producers.cuh", "wait_for_previous_kernel", "read before the previous kernel"),
        ("hopper_gemm.cu", "wait_for_previous_kernel", "written before the previous kernel"),
        ("product.cuh", "!product.op.constant_weight", "read before the previous kernel"),
    ],
)
def test_a_fault_is_named(emulated, emulate, file, text, symptom):
    emulate(omit=line_of(file, text))
    with pytest.raises(CheckFailed, match=symptom):
        run_probes(emulated, emulate, file)


@pytest.fixture(scope="module")
def sanitized_path(host_compiler):
    return builds.sanitized_library()


def run_sanitized(library, *options):
    settings = {"ONNXQ_EMULATED_CARD": "small-h100", "ONNXQ_EMULATED_ORDER": "shuffled"}
    done = subprocess.run(
        [sys.executable, "-m", "tests.cuda.run_cases", library, *options],
        cwd=builds.ROOT,
        env=builds.sanitizer_environment() | settings,
        capture_output=True,
        text=True,
    )
    return done.returncode, done.stdout + done.stderr


def test_every_case_is_clean_under_address_sanitizer(sanitized_path):
    status, output = run_sanitized(sanitized_path, "--first-plan")
    assert status == 0, output[-4000:]


@pytest.mark.parametrize(
    ("file", "right", "wrong", "cases", "symptom"),
    [
        ("gather.cu", "row < weight.n", "row <= weight.n", "bad_index", "heap-buffer-overflow"),
        ("gather.cu", "weight.k - column", "kRun", "Dequantize-", "wrote outside output"),
        ("gather.cu", "is_aligned(op.output, 16)", "true", "QuantGather", "misaligned address"),
        ("rounding.cu", "kWarps * sizeof", "4 * sizeof", "2x20011", "shared memory overrun"),
        ("row_steps.cuh", "(filled, bytes)", "(filled, bytes + 16)", "-1-K=6688", "deadlock"),
    ],
)
def test_a_planted_memory_fault_is_caught(
    sanitized_path, tmp_path, file, right, wrong, cases, symptom
):
    source = (builds.KERNELS / file).read_text()
    assert source.count(right) == 1
    unit = "row_gemv.cu" if file == "row_steps.cuh" else file  # which finds the header beside it
    (tmp_path / unit).write_text((builds.KERNELS / unit).read_text())
    (tmp_path / file).write_text(source.replace(right, wrong))
    objects = [path for path in sanitized_path.parent.rglob("*.o") if path.stem != unit]
    folders = (builds.EMULATOR, builds.KERNELS, builds.KERNELS.parent / "include")
    builds.run(
        *("c++", "-std=c++17", "-shared", "-fPIC", "-DONNXQ_EMULATED", "-ffp-contract=off"),
        *("-fsanitize=address", "--param=asan-stack=0", *(f"-I{folder}" for folder in folders)),
        *("-xc++", tmp_path / unit, "-xnone", *objects, "-lubsan", "-o", tmp_path / "faulty.so"),
    )
    status, output = run_sanitized(tmp_path / "faulty.so", f"--only={cases}")
    assert status != 0
    assert symptom in output

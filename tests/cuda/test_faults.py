"""The kernels are clean under AddressSanitizer, and the checks catch faults that are planted."""

import re
import subprocess
import sys

import pytest

from onnxq.diagnosis.harness import Host, check_case
from onnxq.errors import CheckFailed
from tests.cuda import builds
from tests.cuda.shapes import product, rounding

SYNCHRONIZATION = re.compile(
    r"__sync(threads|warp)\(|ptx::(wait_for_\w+|commit_\w+|begin_wgmmas|publish_to_wgmma)\b.*;"
)
# An mma or ldmatrix between the accesses makes the warp meet anyway, here and on today's cards. The
# barrier is there because PTX promises no ordering of memory across those instructions.
FOLLOWS_A_WARP_WIDE_INSTRUCTION = "// the slice is free"

GEMMS = [("small-h100", product(257, 800, 32)), ("small-h100", product(128, 800, 256))]
# What runs the code of each file.
PROBES = {
    "gemm_pipeline.cuh": GEMMS,
    "general_matmul.cu": [("h100", product(m, 1000, 8)) for m in (1, 64)],
    "matmul.cu": [("h100", product(1, 8192, 32))],
    "rounding.cu": [("small-h100", rounding((130, 516), scope="token"))],
    "tensor_gemv.cu": [("small-h100", product(8, 6400, 64))],
    "wgmma_gemm.cu": GEMMS[1:],
}


def synchronizing_lines():
    for path in sorted(builds.KERNELS.glob("*.cu*")):
        for number, line in enumerate(path.read_text().splitlines(), 1):
            code = line.split("//")[0]
            if SYNCHRONIZATION.search(code) and FOLLOWS_A_WARP_WIDE_INSTRUCTION not in line:
                yield f"{path.name}:{number}"


def run_probes(library, emulate, file):
    for order in ("forward", "reverse"):
        for card, case in PROBES[file]:
            emulate(card=card, order=order)
            check_case(library, case, Host("cuda"))


@pytest.mark.parametrize("file", PROBES)
def test_the_probes_pass_with_nothing_omitted(emulated, emulate, file):
    run_probes(emulated, emulate, file)


@pytest.mark.parametrize("line", list(synchronizing_lines()))
def test_omitting_any_barrier_wait_or_fence_is_caught(emulated, emulate, line):
    emulate(omit=line)
    with pytest.raises(CheckFailed):
        run_probes(emulated, emulate, line.split(":")[0])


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
    status, output = run_sanitized(sanitized_path)
    assert status == 0, output[-4000:]


@pytest.mark.parametrize(
    ("file", "right", "wrong", "cases", "symptom"),
    [
        ("gather.cu", "row < weight.n", "row <= weight.n", "bad_index", "heap-buffer-overflow"),
        ("gather.cu", "weight.k - column", "kRun", "Dequantize-", "wrote outside output"),
        ("gather.cu", "weight.aligned_runs", "true", "QuantGather", "misaligned address"),
        ("rounding.cu", "kWarps * sizeof", "4 * sizeof", "2x20011", "shared memory overrun"),
    ],
)
def test_a_planted_memory_fault_is_caught(
    sanitized_path, tmp_path, file, right, wrong, cases, symptom
):
    source = (builds.KERNELS / file).read_text()
    assert source.count(right) == 1
    (tmp_path / "faulty.cc").write_text(source.replace(right, wrong))
    objects = [path for path in sanitized_path.parent.rglob("*.o") if path.stem != file]
    folders = (builds.EMULATOR, builds.KERNELS, builds.KERNELS.parent / "include")
    builds.run(
        *("c++", "-std=c++17", "-shared", "-fPIC", "-DONNXQ_EMULATED", "-ffp-contract=off"),
        *("-fsanitize=address", "--param=asan-stack=0", *(f"-I{folder}" for folder in folders)),
        *(tmp_path / "faulty.cc", *objects, "-lubsan", "-o", tmp_path / "faulty.so"),
    )
    status, output = run_sanitized(tmp_path / "faulty.so", f"--only={cases}")
    assert status != 0
    assert symptom in output

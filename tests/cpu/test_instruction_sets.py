"""Each instruction set against the torch reference, in memory that faults if read past its end."""

import shutil
import subprocess
from functools import cache

import numpy as np
import pytest

from onnxq.diagnosis.cases import all_cases
from onnxq.diagnosis.checking import torch_outputs
from onnxq.diagnosis.harness import check_case, run_case
from tests.cpu import builds, shapes
from tests.cpu.remote import Remote
from tests.needs import need


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    """Gives the command of a build, which it makes when first asked."""
    return cache(lambda build: build(tmp_path_factory.mktemp("driver")))


@pytest.fixture(params=["portable", "avx2", "avxvnni", "avx512bw", "avx512vnni", "neon", "i8mm"])
def kernels(request, driver):
    name = request.param
    if name.startswith("avx") and "avx2" not in builds.processor_flags():
        pytest.skip("needs a processor with AVX2")
    if name.startswith("avx512"):
        need(builds.has_avx512() or builds.has_simde(), "AVX-512 or Debian's libsimde-dev")
    if name == "i8mm" and not builds.ON_X86 and "i8mm" not in builds.processor_flags():
        pytest.skip("needs a processor with i8mm")
    cross = name in ("neon", "i8mm") and builds.ON_X86
    with Remote(driver(builds.build_for_arm if cross else builds.build_native), name) as remote:
        assert remote.greeting == name
        yield remote


def check_all(kernels, cases):
    for case in cases:
        try:
            check_case(kernels, case, kernels, threads=2, judge=torch_outputs)
        except RuntimeError as crash:
            pytest.fail(f"{case.name}: {crash}")


def check_rows_agree(kernels, case):
    inputs = case.inputs()
    together = run_case(kernels, case, kernels)
    for rows in (slice(0, 1), slice(1, 3), slice(3, 6), slice(2, 6), slice(2, 7)):
        by_row = [name for name in ("A", "residual") if inputs.get(name) is not None]
        chosen = inputs | {name: inputs[name][rows] for name in by_row}
        fewer = shapes.Given(**vars(case) | {"shape": (rows.stop - rows.start,)}, chosen=chosen)
        for part, whole in zip(run_case(kernels, fewer, kernels), together, strict=True):
            assert np.isfinite(whole).all(), case.name
            assert part.tobytes() == whole[rows].tobytes(), f"{case.name}: {rows}"


def test_the_shared_cases(kernels):
    # Indices and positions are checked before a kernel is called.
    cases = [case for case in all_cases() if "bad_index" not in case.traits]
    if kernels.greeting == "i8mm":  # it hands all but the products on to NEON
        cases = [case for i, case in enumerate(cases) if "MatMul" in case.op or i % 10 == 0]
    check_all(kernels, cases)


@pytest.mark.parametrize(
    "cases",
    [
        shapes.row_ends,
        shapes.widened_rows,
        shapes.largest_sums,
        shapes.lone_overflows,
        shapes.paired_runs,
        shapes.several_chunks,
        shapes.several_tasks,
        shapes.query_counts,
        shapes.extreme_sums,
    ],
)
def test_the_seams(kernels, cases):
    check_all(kernels, cases())


def test_threads_task_order_and_nested_calls_change_no_bit(kernels):
    for case in shapes.several_tasks():
        alone, crowded = (run_case(kernels, case, kernels, threads=count) for count in (1, 5))
        assert [y.tobytes() for y in alone] == [y.tobytes() for y in crowded], case.name


def test_a_row_gets_the_same_bits_whatever_rows_come_with_it(kernels):
    for case in shapes.rows_in_company():
        check_rows_agree(kernels, case)


@pytest.mark.parametrize("m", [1, 7])
def test_activations_round_ties_to_even(kernels, m):
    k = 512
    a = np.resize(np.arange(-126.5, 127, dtype=np.float32), (m, k))
    a[:, ::32] = 127  # so that the step is 1
    identity = 8 + np.eye(k, dtype=np.uint8)
    chosen = {
        "A": a,
        "codes": (identity[:, 0::2] | identity[:, 1::2] << 4).reshape(k, -1, 16),
        "scales": np.ones((k, k // 32), np.float16),
    }
    case = shapes.Given(**vars(shapes.product(m, k, k)), chosen=chosen)
    np.testing.assert_array_equal(run_case(kernels, case, kernels)[0], np.rint(a))


def dequantized(kernels, scales, dtype):
    """Each scale times one, as the kernel converts it to `dtype`."""
    attributes = {"K": 1, "N": scales.size, "block_size": 16, "bits": 4}
    chosen = {"codes": np.full((scales.size, 1, 8), 0x99, np.uint8), "scales": scales[:, None]}
    case = shapes.Given("Dequantize", dtype, (), attributes, chosen=chosen)
    return run_case(kernels, case, kernels)[0].ravel()


def test_every_float16_is_read_exactly(kernels):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    np.testing.assert_array_equal(
        dequantized(kernels, halves, "float32"), halves.astype(np.float32)
    )


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_narrow_outputs_round_to_nearest_even(kernels, dtype):
    import torch

    # Both types' ties fall on multiples of 2^12, so take a spread of those and their neighbours.
    ties = np.arange(0, 2**32, 37 << 12, dtype=np.int64)
    edges = np.float32([65504, 65520, 2**-14, 2**-24, 2**-25, np.inf, np.nan]).view(np.uint32)
    values = (
        (np.concatenate([ties, edges])[:, None] + [-1, 0, 1])
        .astype(np.uint32)
        .view(np.float32)
        .ravel()
    )
    expected = torch.from_numpy(values).to(getattr(torch, dtype)).float().numpy()
    np.testing.assert_array_equal(dequantized(kernels, values, dtype), expected)


def test_an_unknown_set_is_refused_with_the_choices(driver):
    with Remote(driver(builds.build_native), "sse9") as remote:
        assert remote.greeting.startswith("ONNXQ_ISA is 'sse9'")
        assert remote.greeting.endswith("portable")


@pytest.mark.parametrize(
    ("core", "best"), [("max", "i8mm"), ("cortex-a76", "neon"), ("cortex-a72", "portable")]
)
def test_an_arm_core_gets_the_best_set_that_it_can_run(driver, core, best):
    qemu, program = driver(builds.build_for_arm)
    with Remote([qemu, "-cpu", core, program], "") as remote:
        assert remote.greeting == best
        check_all(remote, all_cases()[::40])


@pytest.mark.skipif(not builds.ON_X86, reason="needs the x86 build")
def test_an_x86_core_without_avx_meets_no_wide_instruction(driver):
    need(shutil.which("qemu-x86_64"), "Debian's qemu-user")
    with Remote(["qemu-x86_64", "-cpu", "Nehalem", *driver(builds.build_native)], "") as remote:
        assert remote.greeting == "portable"
        check_all(remote, all_cases()[::40])


def test_a_kernel_set_shares_no_code_and_keeps_no_state(tmp_path):
    """Unoptimized, so that an inline function of the standard library would show as a weak symbol.

    The linker could then give a narrow set the copy that was compiled for a wide one.
    """
    need(shutil.which("c++") and shutil.which("nm"), "a C++ compiler and binutils")
    source = builds.DRIVER.parents[2] / "custom_ops"
    layer = (
        ["-mavx2", "-mfma", "-mf16c", "cpu/isa/avx2.cc"]
        if builds.ON_X86
        else ["cpu/isa/portable.cc"]
    )
    compiled = tmp_path / "set.o"
    subprocess.run(
        ["c++", "-std=c++17", "-Iinclude", "-c", *layer, "-o", compiled], cwd=source, check=True
    )
    listing = subprocess.check_output(["nm", "--defined-only", "--demangle", compiled], text=True)
    symbols = [line.split(maxsplit=2)[1:] for line in listing.splitlines()]
    assert [name for kind, name in symbols if kind in "TWiBb"] == []
    assert any(name.endswith("Kernels") for _, name in symbols)

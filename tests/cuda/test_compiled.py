"""The machine code in the library that is installed."""

import os
import re
from collections import Counter

import pytest

import onnxq
from onnxq.running.binding import Library
from tests.cuda import builds, tools

SHIPPED = ["75-real", "80-real", "90a-real", "90-virtual", "100-real", "120-real"]
# The machine code among those, each with the shared memory that the system reserves in a block.
RESERVED = {"sm_75": 0, "sm_80": 0, "sm_90a": 1024, "sm_100": 1024, "sm_120": 1024}


@pytest.fixture(scope="module")
def dump():
    path = onnxq.library_path()
    if Library(path).cuda_architectures() != SHIPPED:
        tools.lacking(
            "needs a library that was built with nvcc 12.8+ for the default architectures"
        )
    cuobjdump = tools.program("cuobjdump", "nvidia-cuda-cuobjdump")
    disassembler = tools.program("nvdisasm", "nvidia-cuda-nvdisasm")
    environment = os.environ | {"NVDISASM_PATH": str(disassembler.parent)}
    return lambda *options: builds.run(cuobjdump, *options, path, env=environment)


@pytest.fixture(scope="module")
def resources(dump):
    """(architecture, mangled name, {"REG": 32, "STACK": 0, ...}) of each kernel."""
    kernels = []
    for architecture, text in re.findall(
        r"arch = (\w+)(.*?)(?=Fatbin|\Z)", dump("-res-usage"), re.S
    ):
        for name, usage in re.findall(r"Function (\S+):\s+(.*)", text):
            figures = {key: int(value) for key, value in re.findall(r"(\w+):(\d+)", usage)}
            kernels.append((architecture, name, figures))
    return kernels


def test_every_architecture_has_every_kernel_and_newer_cards_have_ptx(dump, resources):
    counts = Counter(architecture for architecture, _, _ in resources)
    assert set(counts) == set(RESERVED)
    assert len(set(counts.values())) == 1
    assert len(re.findall(r"sm_90\.ptx", dump("-lptx"))) == len(list(builds.KERNELS.glob("*.cu")))


def test_no_kernel_spills_or_has_a_stack_frame(resources):
    assert resources
    for architecture, name, used in resources:
        # On sm_120, a few of the kernels that take their width at run time keep two words there.
        is_excused = architecture == "sm_120" and re.search(r"mma_gem[mv].*Float16ELi0E", name)
        assert used["STACK"] + used["LOCAL"] <= (8 if is_excused else 0), (architecture, name)


def test_no_kernel_calls_into_the_driver(dump):
    """For such a call the driver reserves a stack for every thread that the card can hold."""
    functions = [line.split() for line in dump("-symbols").splitlines() if "FUNC " in line]
    assert functions
    assert {words[-1] for words in functions if words[-2] == "U"} == set()  # undefined


def test_no_load_is_marked_as_read_only(dump):
    """The assembler may move such a load ahead of the wait for the previous kernel."""
    loads = set(re.findall(r"\bldu?\.global\S*", dump("-ptx")))
    assert loads
    assert [load for load in loads if ".nc" in load or load.startswith("ldu")] == []


def test_no_kernel_has_static_shared_memory(resources):
    """It would move the dynamic part, whose swizzles count on its alignment."""
    assert [(arch, name) for arch, name, used in resources if used["SHARED"] > RESERVED[arch]] == []


def test_kernels_that_trade_registers_start_with_all_that_they_may(resources):
    """With fewer, setmaxnreg would wait for ever for registers that no warp can give up."""
    found = {
        (int(tokens[1]), used["REG"])
        for architecture, name, used in resources
        if architecture == "sm_90a" and (tokens := re.search(r"wgmma_gemmILi(64|128|256)E", name))
    }
    assert found == {(64, 128), (128, 128), (256, 168)}


FLOAT16, BFLOAT16 = "7Float16ELi4ELi32E", "8BFloat16ELi4ELi32E"  # 4 bits, in mangled names
STREAMING = ["LDGSTS.E.BYPASS.128", "LDS.128", "LOP3", "PRMT"]


@pytest.mark.parametrize(
    ("architecture", "kernel", "instructions"),
    [
        ("sm_80", f"mma_gemv.*{FLOAT16}", [*STREAMING, "HMMA.16816.F32", "LDSM", "LDG.E.128"]),
        ("sm_90a", f"mma_gemv.*{BFLOAT16}", [*STREAMING, "HMMA.16816.F32.BF16", "LDG.E.128"]),
        ("sm_80", f"8mma_gemm.*{FLOAT16}Lb1", [*STREAMING, "HMMA.16816.F32", "LDSM"]),
        ("sm_90a", "wgmma_gemmILi256ELi4E", ["HGMMA.64x256x16.F32", "UTMALDG", "USETMAXREG"]),
        ("sm_90a", "wgmma_gemmILi128ELi8E", ["HGMMA.64x128x16.F32", "UTMALDG", "LDS.128"]),
        ("sm_90a", "wgmma_gemmILi32ELi4E", ["HGMMA.64x32x16.F32", "UTMALDG", "LDS.128"]),
        ("sm_80", "multiply_folded", ["HMMA.16816.F32", "LDSM", "LDGSTS.E.BYPASS.128"]),
        ("sm_90a", "multiply_tokenILi4E", ["IDP.4A", "UBLKCP", "LDS.128"]),
        ("sm_100", "multiply_tokenILi4E", ["IDP.4A", "UBLKCP", "LDS.128"]),
        ("sm_120", "multiply_tokenILi4E", ["IDP.4A", "UBLKCP", "LDS.128"]),
        ("sm_100", f"8mma_gemm.*{FLOAT16}Lb1", ["HMMA.16816.F32", "LDGSTS.E.BYPASS.128", "LDSM"]),
        ("sm_120", f"8mma_gemm.*{FLOAT16}Lb1", ["HMMA.16816.F32", "LDGSTS.E.BYPASS.128", "LDSM"]),
        ("sm_90a", "multiply_tokenILi6E", ["IDP.4A", "UBLKCP", "LDS.64"]),
        ("sm_80", "mma_gemv.*7Float16ELi0ELi32E", [*STREAMING, "HMMA.16816.F32", "SHF.R.U64"]),
        ("sm_80", "attend_in_tiles.*7Float16ELi64E", ["HMMA.16816.F32", "LDSM.16.MT88.4"]),
        ("sm_80", "attend_in_tiles.*IfLi64E", ["HMMA.1688.F32.TF32", "LDGSTS.E.BYPASS.128"]),
        ("sm_75", "attend_once.*7Float16ELi64E", ["HMMA.1688.F32", "LDSM"]),
        ("sm_90a", "add_choices", ["LDG.E.128"]),
        ("sm_90a", "sort_choices", ["VOTE", "POPC"]),
        ("sm_75", "plain_gemvIf", ["LDG.E.128"]),
        ("sm_80", "gather_rows.*7Float16", ["STG.E.128"]),
        ("sm_90a", "round_groupsIfLi4", ["LDG.E.128", "STG.E.128"]),
    ],
)
def test_the_intended_instructions_are_used(dump, resources, architecture, kernel, instructions):
    name = next(n for arch, n, _ in resources if arch == architecture and re.search(kernel, n))
    code = dump("-sass", "-arch", architecture, "-fun", name)
    assert [instruction for instruction in instructions if instruction not in code] == []
    assert not re.search(r"LDG\S*\.CONSTANT", code)  # the Hopper GEMM is in no PTX that we ship
    if "wgmma" in kernel:  # when ptxas cannot let them overlap, it waits for each by itself
        assert code.count("HGMMA") >= 2 * code.count("WARPGROUP.ARRIVE")
    else:  # there, a load from another block of the cluster is one
        assert not re.search(r"\bLD\.E", code), "a load that does not know its address space"

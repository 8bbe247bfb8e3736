"""A kernel and the emulator could share one misreading of PTX, so CuTe is the judge."""

from pathlib import Path

from tests.cuda import builds, tools


def test_the_fragment_maps_are_those_of_cute(tmp_path):
    include = tools.packaged_file("nvidia-cutlass", "mma_traits_sm80.hpp").parents[2]
    source, program = Path(__file__).with_name("fragments_check.cc"), tmp_path / "check"
    # This is host code; nvcc only knows where the headers are that CuTe includes.
    builds.run(tools.program("nvcc"), "-std=c++17", "-w", f"-I{include}", source, "-o", program)
    disagreements = [line.split() for line in builds.run(program).splitlines()]
    assert len(disagreements) == 15
    assert [name for name, count in disagreements if count != "0"] == []

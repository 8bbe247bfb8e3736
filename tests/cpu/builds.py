"""Build the driver so that each instruction set runs here: on the hardware, or else emulated."""

import platform
import shutil
import subprocess
from pathlib import Path

from tests.needs import need

DRIVER = Path(__file__).parent / "driver"
CROSS_COMPILER = "aarch64-linux-gnu-g++"
ON_X86 = platform.machine() in ("x86_64", "AMD64")
AVX512_FLAGS = {"avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512_vnni"}


def processor_flags():
    cpuinfo = Path("/proc/cpuinfo")
    return set(cpuinfo.read_text().split()) if cpuinfo.exists() else set()


def has_avx512():
    return processor_flags() >= AVX512_FLAGS


def has_simde():
    source = b"#include <simde/x86/avx512/dpbusd.h>"
    return (
        subprocess.run(["c++", "-E", "-xc++", "-"], input=source, capture_output=True).returncode
        == 0
    )


def build_native(folder):
    need(shutil.which("c++"), "a C++ compiler")
    emulate = ON_X86 and not has_avx512() and has_simde()
    lacks_avx_vnni = "avx_vnni" not in processor_flags()
    return [_build(folder, f"-DEMULATE_AVX512={emulate}", f"-DEMULATE_AVX_VNNI={lacks_avx_vnni}")]


def build_for_arm(folder):
    need(shutil.which(CROSS_COMPILER), "Debian's g++-aarch64-linux-gnu")
    need(shutil.which("qemu-aarch64"), "Debian's qemu-user")
    program = _build(
        folder,
        "-DCMAKE_SYSTEM_NAME=Linux",
        "-DCMAKE_SYSTEM_PROCESSOR=aarch64",
        f"-DCMAKE_CXX_COMPILER={CROSS_COMPILER}",
        "-DCMAKE_EXE_LINKER_FLAGS=-static",
    )
    return ["qemu-aarch64", program]


def _build(folder, *options):
    need(shutil.which("cmake"), "CMake")
    for arguments in (
        ["-S", DRIVER, "-B", folder, *options],
        ["--build", folder, "--parallel", "2"],
    ):
        done = subprocess.run(["cmake", *arguments], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
    return str(folder / "driver")

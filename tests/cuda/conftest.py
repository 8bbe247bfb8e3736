import platform
import subprocess

import pytest

from onnxq.running.binding import Library
from tests.cuda import builds, tools


@pytest.fixture(scope="session")
def host_compiler():
    tools.program("cmake")
    macros = builds.run(tools.program("c++"), "-dM", "-E", "-xc++", "-", stdin=subprocess.DEVNULL)
    if platform.system() != "Linux" or "__clang__" in macros or "__FLT16_MAX__" not in macros:
        tools.lacking("the emulator needs Linux, and GCC with _Float16 (12 or newer on x86)")


@pytest.fixture(scope="session")
def emulated_path(host_compiler):
    return builds.emulated_library()


@pytest.fixture(scope="session")
def emulated(emulated_path):
    return Library(emulated_path)


@pytest.fixture
def emulate(monkeypatch):
    """Sets the emulator's options, which emulator/runtime.cc lists: emulate(card="t4")."""

    def configure(**options):
        for name, value in options.items():
            monkeypatch.setenv(f"ONNXQ_EMULATED_{name.upper()}", str(value))

    return configure

"""The one packing: against its definition, and against the header that the kernels read it with."""

import subprocess
from pathlib import Path

import numpy as np
import pytest

import onnxq
from onnxq.quant.packing import KERNEL_BITS, Packing

SOURCES = Path(__file__).parents[2] / "custom_ops"
# Prints, for each width that the kernels take, how the header reads a row of the given bytes.
READER = r"""
#include <cstdio>
#include "layout.h"
int main() {
  uint8_t row[24];
  if (fread(row, 1, sizeof row, stdin) != sizeof row) return 1;
  for (int bits = 0; bits <= 16; ++bits) {
    if (!onnxq::is_code_width(bits)) continue;
    printf("%d %d", bits, onnxq::middle_code(bits));
    for (int i = 0; i < 24; ++i) printf(" %d", int(onnxq::packed_bytes(i, bits)));
    for (int i = 0; i < 24; ++i) printf(" %d", onnxq::packed_element(row, i, bits));
    printf("\n");
  }
}
"""


@pytest.mark.parametrize("bits", range(1, 9))
def test_a_row_is_one_little_endian_number(bits):
    packing = Packing(bits)
    for count in range(20):
        codes = np.random.default_rng(count).integers(0, 2**bits, (2, 3, count), np.uint8)
        packed = packing.pack(codes)
        number = sum(int(code) << (bits * i) for i, code in enumerate(codes[1, 2]))
        assert packed[1, 2].tobytes() == number.to_bytes(-(-count * bits // 8), "little")
        np.testing.assert_array_equal(packing.unpack(packed, count), codes, strict=True)


def test_the_kernels_header_reads_what_python_does(tmp_path):
    source, program = tmp_path / "reader.cc", tmp_path / "reader"
    source.write_text(READER)
    folders = [f"-I{SOURCES / name}" for name in ("common", "include")]
    subprocess.run(["c++", "-std=c++17", *folders, source, "-o", program], check=True)
    row = np.random.default_rng(0).integers(0, 256, 24, np.uint8)
    printed = subprocess.run(program, input=row.tobytes(), capture_output=True, check=True).stdout
    assert [list(map(int, line.split())) for line in printed.splitlines()] == [
        [p.bits, p.middle, *map(p.byte_count, range(24)), *p.unpack(row, 24)]
        for p in map(Packing, KERNEL_BITS)
    ]


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize(("bits", "wide"), [(2, 4), (3, 4), (4, 4), (5, 8), (6, 8), (8, 8)])
def test_a_widened_weight_has_the_same_values(bits, wide, symmetric):
    values = np.random.default_rng(0).normal(size=(70, 5))
    weight = onnxq.quantize(values, bits=bits, symmetric=symmetric)
    assert weight.codes.shape == (5, -(-70 * bits // 8))
    widened = weight.widened()
    assert (widened.bits, widened.symmetric) == (wide, symmetric)
    np.testing.assert_array_equal(widened.pack().dequantize(), weight.dequantize())

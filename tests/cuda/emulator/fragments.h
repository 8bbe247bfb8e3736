// Which element of a matrix each lane holds, after the PTX manual. test_fragments.py checks these
// maps against CuTe's. `value` counts a lane's elements in register order.
#pragma once

#include <cstdint>

namespace simt {

struct Element {
  int row, column;
};

// mma.m16n8k16: A is 16 x 16, B is 16 x 8 and C is 16 x 8.
constexpr Element mma_a(int lane, int value) {
  return {lane / 4 + 8 * (value / 2 % 2), 2 * (lane % 4) + value % 2 + 8 * (value / 4)};
}

constexpr Element mma_b(int lane, int value) {
  return {2 * (lane % 4) + value % 2 + 8 * (value / 2), lane / 4};
}

constexpr Element mma_c(int lane, int value) {
  return {lane / 4 + 8 * (value / 2), 2 * (lane % 4) + value % 2};
}

// ldmatrix.x4, by 32-bit words: `row` is the lane that gave the address.
constexpr Element ldmatrix_word(int lane, int value) { return {8 * value + lane / 4, lane % 4}; }

// Where wgmma reads [row][column] of a 16-bit operand in shared memory, with the 128-byte swizzle.
constexpr uint32_t wgmma_b_address(uint64_t descriptor, int row, int column) {
  const uint32_t start = (descriptor & 0x3FFF) * 16,
                 group_stride = (descriptor >> 32 & 0x3FFF) * 16;
  const uint32_t plain = start + row / 8 * group_stride + row % 8 * 128 + column * 2;
  return plain ^ (plain >> 7 & 7) << 4;
}

}  // namespace simt

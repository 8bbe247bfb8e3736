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

// mma.m16n8k8 on tf32: A is 16 x 8 and B is 8 x 8.
constexpr Element tf32_mma_a(int lane, int value) {
  return {lane / 4 + 8 * (value % 2), lane % 4 + 4 * (value / 2)};
}

constexpr Element tf32_mma_b(int lane, int value) { return {lane % 4 + 4 * value, lane / 4}; }

// ldmatrix.x4, by 16-bit elements: `row` is the lane that gave the address.
constexpr Element ldmatrix_element(int lane, int value, bool transposed) {
  const int along = 2 * (lane % 4) + value % 2, across = lane / 4;
  return {8 * (value / 2) + (transposed ? along : across), transposed ? across : along};
}

// TMA and wgmma both move chunk c of a 128-byte row to c XOR (row % 8).
constexpr uint32_t swizzle_128(uint32_t address) { return address ^ (address >> 7 & 7) << 4; }

// Where wgmma reads [row][column] of a 16-bit operand in shared memory, with the 128-byte swizzle.
constexpr uint32_t wgmma_b_address(uint64_t descriptor, int row, int column) {
  const uint32_t start = (descriptor & 0x3FFF) * 16,
                 group_stride = (descriptor >> 32 & 0x3FFF) * 16;
  return swizzle_128(start + row / 8 * group_stride + row % 8 * 128 + column * 2);
}

}  // namespace simt

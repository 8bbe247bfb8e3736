// What each emulated instruction computes.
#include <array>
#include <cmath>
#include <vector>

#include "fragments.h"
#include "ptx.cuh"

using simt::kWarpSize;

namespace {

template <class Operands>
Operands& of_lane(void* const operands[], int lane) {
  return *static_cast<Operands*>(operands[lane]);
}

}  // namespace

float __shfl_xor_sync(uint32_t mask, float value, int lane_mask) {
  struct Operands {
    float sent, received;
    int lane_mask;
  } own = {value, 0.0f, lane_mask};
  if (mask != 0xFFFFFFFF || lane_mask >= kWarpSize) simt::fail("a shuffle of part of a warp");
  const auto exchange = [](void* const operands[]) {
    for (int lane = 0; lane < kWarpSize; ++lane) {
      Operands& to = of_lane<Operands>(operands, lane);
      to.received = of_lane<Operands>(operands, lane ^ to.lane_mask).sent;
    }
  };
  simt::warp_collective(exchange, &own);
  return own.received;
}

namespace onnxq::cuda::ptx {
namespace {

template <class To, class From>
To bit_cast(From from) {
  return __builtin_bit_cast(To, from);
}

// Without F16C the compiler calls a slow routine for each conversion.
const std::vector<float> kFloat16Values = [] {
  std::vector<float> values(1 << 16);
  for (size_t bits = 0; bits < values.size(); ++bits) {
    values[bits] = bit_cast<_Float16>(static_cast<uint16_t>(bits));
  }
  return values;
}();

template <class T>
float element(Pair pair, int index) {
  const uint16_t bits = pair >> (16 * index);
  return std::is_same_v<T, Float16> ? kFloat16Values[bits] : bit_cast<float>(uint32_t{bits} << 16);
}

// float32 has more than twice the precision of T, so rounding through it changes no result.
template <class T>
Pair make_pair(float low, float high) {
  const auto narrow = [](float value) -> Pair {
    if (std::is_same_v<T, Float16>) return narrow_to_float16(value);
    const uint32_t bits = bit_cast<uint32_t>(value);
    return std::isnan(value) ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  };
  return narrow(low) | narrow(high) << 16;
}

struct MmaOperands {
  const FragmentA& a;
  const FragmentB& b;
  FragmentC& c;
};

template <class T>
void run_mma(void* const operands[]) {
  float a[16][16], b[16][8], products[16][8] = {};
  for (int lane = 0; lane < kWarpSize; ++lane) {
    const MmaOperands& own = of_lane<MmaOperands>(operands, lane);
#pragma GCC unroll 8
    for (int value = 0; value < 8; ++value) {
      const simt::Element at = simt::mma_a(lane, value);
      a[at.row][at.column] = element<T>(own.a.pairs[value / 2], value % 2);
    }
#pragma GCC unroll 4
    for (int value = 0; value < 4; ++value) {
      const simt::Element at = simt::mma_b(lane, value);
      b[at.row][at.column] = element<T>(own.b.pairs[value / 2], value % 2);
    }
  }
  for (int k = 0; k < 16; ++k) {
    for (int row = 0; row < 16; ++row) {
      for (int column = 0; column < 8; ++column) products[row][column] += a[row][k] * b[k][column];
    }
  }
  for (int lane = 0; lane < kWarpSize; ++lane) {
#pragma GCC unroll 4
    for (int value = 0; value < 4; ++value) {
      const simt::Element at = simt::mma_c(lane, value);
      of_lane<MmaOperands>(operands, lane).c.values[value] += products[at.row][at.column];
    }
  }
}

}  // namespace

void check_access(const void* address, size_t bytes) {
  simt::access(address, bytes, __builtin_return_address(0));
}

uint32_t permute(uint32_t low, uint32_t high, uint32_t selector) {
  if (selector & 0x8888) simt::fail("prmt's sign replication is not emulated");
  const uint64_t bytes = uint64_t{high} << 32 | low;
  const auto pick = [&](int i) { return (bytes >> 8 * (selector >> 4 * i & 7) & 0xFF) << 8 * i; };
  return static_cast<uint32_t>(pick(0) | pick(1) | pick(2) | pick(3));
}

float widen_float16(uint16_t bits) { return kFloat16Values[bits]; }

uint16_t narrow_to_float16(float value) { return bit_cast<uint16_t>(static_cast<_Float16>(value)); }

template <class T>
Pair add(Pair a, Pair b) {
  return make_pair<T>(element<T>(a, 0) + element<T>(b, 0), element<T>(a, 1) + element<T>(b, 1));
}
template Pair add<Float16>(Pair, Pair);
template Pair add<BFloat16>(Pair, Pair);

Pair multiply_float16(Pair a, Pair b) {
  using T = Float16;
  return make_pair<T>(element<T>(a, 0) * element<T>(b, 0), element<T>(a, 1) * element<T>(b, 1));
}

void copy_async(void* destination, const void* source, bool present) {
  if (!simt::is_shared(destination) || simt::is_shared(source)) {
    simt::fail("cp.async copies from global to shared memory");
  }
  simt::access(destination, 16, __builtin_return_address(0));
  simt::access(source, 16, nullptr);
  simt::start_copy(destination, present ? source : nullptr);
}

uint4 load_matrices(const void* row) {
  if (!simt::is_shared(row)) simt::fail("ldmatrix reads shared memory");
  simt::access(row, 16, __builtin_return_address(0));
  struct Operands {
    std::array<uint32_t, 4> row, words;
  } own = {};
  // Read before the warp meets, since ldmatrix promises no ordering of memory.
  std::memcpy(&own.row, row, sizeof own.row);
  const auto distribute = [](void* const operands[]) {
    for (int lane = 0; lane < kWarpSize; ++lane) {
      for (int value = 0; value < 4; ++value) {
        const simt::Element at = simt::ldmatrix_word(lane, value);
        of_lane<Operands>(operands, lane).words[value] =
            of_lane<Operands>(operands, at.row).row[at.column];
      }
    }
  };
  simt::warp_collective(distribute, &own);
  return bit_cast<uint4>(own.words);
}

template <class T>
void mma(const FragmentA& a, const FragmentB& b, FragmentC& c) {
  MmaOperands own = {a, b, c};
  simt::warp_collective(run_mma<T>, &own);
}
template void mma<Float16>(const FragmentA&, const FragmentB&, FragmentC&);
template void mma<BFloat16>(const FragmentA&, const FragmentB&, FragmentC&);

}  // namespace onnxq::cuda::ptx

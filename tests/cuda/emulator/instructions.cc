// What each emulated instruction computes.
#include <array>
#include <cmath>
#include <vector>

#include "fragments.h"
#include "ptx_hopper.cuh"

using simt::kWarpSize;

namespace {

template <class Operands>
Operands& of_lane(void* const operands[], int lane) {
  return *static_cast<Operands*>(operands[lane]);
}

}  // namespace

uint32_t simt::shuffle(uint32_t mask, uint32_t value, int source_lane) {
  struct Operands {
    uint32_t sent, received;
    int source_lane;
  } own = {value, 0, source_lane};
  if (mask != 0xFFFFFFFF) simt::fail("a shuffle of part of a warp");
  const auto exchange = [](void* const operands[]) {
    for (int lane = 0; lane < kWarpSize; ++lane) {
      Operands& to = of_lane<Operands>(operands, lane);
      to.received = of_lane<Operands>(operands, to.source_lane).sent;
    }
  };
  simt::warp_collective(exchange, &own);
  return own.received;
}

uint32_t __ballot_sync(uint32_t mask, bool vote) {
  if (mask != 0xFFFFFFFF) simt::fail("a vote of part of a warp");
  uint32_t own = vote;
  const auto count = [](void* const operands[]) {
    uint32_t votes = 0;
    for (int lane = 0; lane < kWarpSize; ++lane) votes |= of_lane<uint32_t>(operands, lane) << lane;
    for (int lane = 0; lane < kWarpSize; ++lane) of_lane<uint32_t>(operands, lane) = votes;
  };
  simt::warp_collective(count, &own);
  return own;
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

// To 11 significant bits, with ties away from zero.
float tf32(uint32_t bits) {
  return std::isnan(bit_cast<float>(bits)) ? NAN : bit_cast<float>((bits + 0x1000) & ~0x1FFF);
}

// `b` is a FragmentB for mma, and a descriptor for wgmma.
struct MmaOperands {
  const FragmentA& a;
  const void* b;
  FragmentC* c;
  int rows_of_b;  // for wgmma
};

using MatrixA = float[16][16];
using MatrixB = float[16][8];

template <class T>
void collect_a(void* const operands[], MatrixA& a) {
  for (int lane = 0; lane < kWarpSize; ++lane) {
#pragma GCC unroll 8
    for (int value = 0; value < 8; ++value) {
      const simt::Element at = simt::mma_a(lane, value);
      const Pair pair = of_lane<MmaOperands>(operands, lane).a.pairs[value / 2];
      a[at.row][at.column] = element<T>(pair, value % 2);
    }
  }
}

// Adds a times b to each lane's fragment c[index].
void accumulate(const MatrixA& a, const MatrixB& b, void* const operands[], int index) {
  using Row = float __attribute__((vector_size(32), aligned(4), may_alias));
  Row products[16] = {};
  for (int row = 0; row < 16; ++row) {
    for (int k = 0; k < 16; ++k) products[row] += a[row][k] * *reinterpret_cast<const Row*>(b[k]);
  }
  for (int lane = 0; lane < kWarpSize; ++lane) {
#pragma GCC unroll 4
    for (int value = 0; value < 4; ++value) {
      const simt::Element at = simt::mma_c(lane, value);
      of_lane<MmaOperands>(operands, lane).c[index].values[value] += products[at.row][at.column];
    }
  }
}

template <class T>
void run_mma(void* const operands[]) {
  MatrixA a;
  MatrixB b;
  collect_a<T>(operands, a);
  for (int lane = 0; lane < kWarpSize; ++lane) {
    const auto& own = *static_cast<const FragmentB*>(of_lane<MmaOperands>(operands, lane).b);
#pragma GCC unroll 4
    for (int value = 0; value < 4; ++value) {
      const simt::Element at = simt::mma_b(lane, value);
      b[at.row][at.column] = element<T>(own.pairs[value / 2], value % 2);
    }
  }
  accumulate(a, b, operands, 0);
}

void run_tf32_mma(void* const operands[]) {
  MatrixA a = {};
  MatrixB b = {};
  for (int lane = 0; lane < kWarpSize; ++lane) {
    const MmaOperands& own = of_lane<MmaOperands>(operands, lane);
    for (int value = 0; value < 4; ++value) {
      const simt::Element at = simt::tf32_mma_a(lane, value);
      a[at.row][at.column] = tf32(own.a.pairs[value]);
    }
    for (int value = 0; value < 2; ++value) {
      const simt::Element at = simt::tf32_mma_b(lane, value);
      b[at.row][at.column] = tf32(static_cast<const FragmentB*>(own.b)->pairs[value]);
    }
  }
  accumulate(a, b, operands, 0);
}

uint16_t read_operand(uint64_t descriptor, int row, int column) {
  uint16_t bits;
  std::memcpy(&bits, shared_memory() + simt::wgmma_b_address(descriptor, row, column), sizeof bits);
  return bits;
}

// A checksum of the rows of a wgmma's second operand that this lane watches.
uint64_t watch(uint64_t descriptor, int rows) {
  uint64_t sum = 0;
  for (int row = threadIdx.x % kWarpSize; row < rows; row += kWarpSize) {
    for (int column = 0; column < 16; ++column)
      sum = 31 * sum + read_operand(descriptor, row, column);
  }
  return sum;
}

// A warp's 16 rows of a wgmma depend on no other warp's registers.
void run_wgmma(void* const operands[]) {
  const uint64_t descriptor = *static_cast<const uint64_t*>(of_lane<MmaOperands>(operands, 0).b);
  MatrixA a;
  collect_a<Float16>(operands, a);
  for (int index = 0; index < of_lane<MmaOperands>(operands, 0).rows_of_b / 8; ++index) {
    MatrixB b;
    for (int i = 0; i < 16 * 8; ++i) {
      b[i / 8][i % 8] = kFloat16Values[read_operand(descriptor, 8 * index + i % 8, i / 8)];
    }
    accumulate(a, b, operands, index);
  }
}

}  // namespace

void check_access(const void* address, size_t bytes, simt::Access kind) {
  simt::access(address, bytes, kind, __builtin_return_address(0));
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
Pair narrow_pair(float low, float high) {
  const auto narrow = [](float value) -> Pair {
    if (std::is_same_v<T, Float16>) return narrow_to_float16(value);
    const uint32_t bits = bit_cast<uint32_t>(value);
    return std::isnan(value) ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  };
  return narrow(low) | narrow(high) << 16;
}
template Pair narrow_pair<Float16>(float, float);
template Pair narrow_pair<BFloat16>(float, float);

int32_t dot_bytes(uint32_t codes, uint32_t values, int32_t sum) {
  uint32_t total = sum;
  for (int i = 0; i < 4; ++i) total += uint8_t(codes >> 8 * i) * int8_t(values >> 8 * i);
  return total;
}

// float32 has more than twice the precision of T, so rounding through it changes no result.
template <class T>
Pair add(Pair a, Pair b) {
  return narrow_pair<T>(element<T>(a, 0) + element<T>(b, 0), element<T>(a, 1) + element<T>(b, 1));
}
template Pair add<Float16>(Pair, Pair);
template Pair add<BFloat16>(Pair, Pair);

Pair multiply_float16(Pair a, Pair b) {
  using T = Float16;
  return narrow_pair<T>(element<T>(a, 0) * element<T>(b, 0), element<T>(a, 1) * element<T>(b, 1));
}

void start_copy(void* destination, const void* source, size_t bytes, bool blank) {
  if (!simt::is_shared(destination) || simt::is_shared(source)) {
    simt::fail("cp.async copies from global to shared memory");
  }
  // Lanes that sit out a copy of words would put the count of their visits out of step.
  simt::access(destination, bytes, simt::Access::kWrite,
               bytes == 16 ? __builtin_return_address(0) : nullptr);
  simt::access(source, bytes, simt::Access::kRead, nullptr);
  // The hardware may also write at once, so whoever still reads the old bytes must go wrong.
  std::memset(destination, simt::kGarbage, bytes);
  simt::thread_state().copies.start([=] {
    blank ? std::memset(destination, 0, bytes) : std::memcpy(destination, source, bytes);
  });
}

template <bool kTransposed>
uint4 distribute_matrices(const void* row, const void* site) {
  if (!simt::is_shared(row)) simt::fail("ldmatrix reads shared memory");
  simt::access(row, 16, simt::Access::kRead, site);
  struct Operands {
    std::array<uint16_t, 8> row, elements;
  } own = {};
  // Read before the warp meets, since ldmatrix promises no ordering of memory.
  std::memcpy(&own.row, row, sizeof own.row);
  const auto distribute = [](void* const operands[]) {
    for (int lane = 0; lane < kWarpSize; ++lane) {
      for (int value = 0; value < 8; ++value) {
        const simt::Element at = simt::ldmatrix_element(lane, value, kTransposed);
        of_lane<Operands>(operands, lane).elements[value] =
            of_lane<Operands>(operands, at.row).row[at.column];
      }
    }
  };
  simt::warp_collective(distribute, &own);
  return bit_cast<uint4>(own.elements);
}

uint4 load_matrices(const void* row) {
  return distribute_matrices<false>(row, __builtin_return_address(0));
}

uint4 load_transposed_matrices(const void* row) {
  return distribute_matrices<true>(row, __builtin_return_address(0));
}

template <class T>
void mma(const FragmentA& a, const FragmentB& b, FragmentC& c) {
  MmaOperands own = {a, &b, &c, 0};
  simt::warp_collective(std::is_same_v<T, float> ? run_tf32_mma : run_mma<T>, &own);
}
template void mma<Float16>(const FragmentA&, const FragmentB&, FragmentC&);
template void mma<BFloat16>(const FragmentA&, const FragmentB&, FragmentC&);
template void mma<float>(const FragmentA&, const FragmentB&, FragmentC&);

// The sums change only at the wait, and until then the other operands must stay as they were.
void start_wgmma(const FragmentA& a, uint64_t b, FragmentC* c, int rows) {
  if (simt::thread_state().unfenced_registers) simt::fail("wgmma without a wgmma.fence");
  if (b >> 62 != 1) simt::fail("only the 128-byte swizzle is emulated");
  if ((threadIdx.x | 127) >= blockDim.x) simt::fail("wgmma by part of a warp group");
  simt::check_range(shared_memory() + simt::wgmma_b_address(b, rows - 1, 15), 2,
                    simt::Access::kRead);
  simt::thread_state().wgmmas.start([&a, b, c, rows, a_before = a, b_before = watch(b, rows)] {
    if (std::memcmp(&a, &a_before, sizeof a) != 0 || watch(b, rows) != b_before) {
      simt::fail("an operand of a wgmma changed while it ran");
    }
    MmaOperands own = {a, &b, c, rows};
    simt::warp_collective(run_wgmma, &own);
  });
}

}  // namespace onnxq::cuda::ptx

// compute=int8's side of A: each block rounded to int8, with what takes W's zero point off.
#pragma once

#include "widening.h"

namespace onnxq::cpu {
namespace {

typedef uint16_t Shorts8 __attribute__((vector_size(16)));
typedef uint32_t Words4 __attribute__((vector_size(16)));
typedef int16_t SignedShorts8 __attribute__((vector_size(16)));

// `dot` takes unsigned codes. So below 8 bits, a panel holds code - zero + kCodeOffset, and sums
// start from -kCodeOffset * sum(a). Narrow sums may wrap around on the way, as long as their last
// value fits in int16.
constexpr int kCodeOffset = 64;

// The elements of K that are summed before narrow sums are widened. One half of a lane meets the
// first two of every four, and the other half the last two.
constexpr int run_of(int block_size) { return smaller(block_size, 32); }

// 16 * 15 * 127 fits in int16, so 4 bits are safe. Five and six nearly always are, and are checked:
// by Cauchy and Schwarz, a sum's square is at most the product of its two sides' sums of squares.
constexpr bool checks_sums(int bits) { return kNarrowSums && (bits == 5 || bits == 6); }

template <int kBlock>
struct RoundedBlock {
  int8_t codes[kBlock];
  float step;
  float negated_sum;
  // Where a panel's sums start: two int16 for each run if they are narrow, or else one int32.
  int32_t starts[kNarrowSums ? kBlock / run_of(kBlock) : 1];
  // If sums are checked, in a tile's first row: the largest sum of squares in any row's half-run.
  float energy;
};

// The absolute maximum is taken on the bits, where NaN is largest and so reaches the step.
template <int kBlock>
ONNXQ_INLINE float step_of_block(const float* values) {
  Ints largest{};
  ONNXQ_UNROLL
  for (int i = 0; i < kBlock; i += kLanes) {
    largest = larger(largest, load<Ints>(values + i) & 0x7FFFFFFF);
  }
  return reinterpret<float>(largest_lane(largest)) / 127.0f;
}

// Sixteen values, in the order that W's codes will have.
template <int kBits>
ONNXQ_INLINE Bytes16 round_sixteen(const float* values, Floats divisor) {
  // Adding 1.5 * 2^23 rounds to nearest even and leaves the integer in the low bits.
  const Floats shift = splat(12582912.0f);
  Ints codes[16 / kLanes];
  ONNXQ_UNROLL
  for (int i = 0; i < 16 / kLanes; ++i) {
    const Floats scaled = load<Floats>(values + i * kLanes) / divisor;
    codes[i] = reinterpret<Ints>(reinterpret<Words>(scaled + shift) - reinterpret<Words>(shift));
  }
  // These clamps act only if the step is subnormal or not finite.
  const Bytes16 b = larger(narrow_to_bytes(codes), Bytes16{} - 127);
  // A word of 4-bit codes unpacks to its even elements and then its odd ones.
  const Bytes16 in_nibble_order = {b[0], b[2],  b[4],  b[6],  b[1], b[3],  b[5],  b[7],
                                   b[8], b[10], b[12], b[14], b[9], b[11], b[13], b[15]};
  // See CodePairs.
  const Bytes16 in_pair_order = {b[1], b[0], b[9],  b[8],  b[3], b[2], b[11], b[10],
                                 b[5], b[4], b[13], b[12], b[7], b[6], b[15], b[14]};
  return kBits == 8 ? b : kBits == 4 ? in_nibble_order : in_pair_order;
}

template <int kBits, int kBlock>
ONNXQ_INLINE void round_block(const float* values, RoundedBlock<kBlock>& block) {
  const Floats divisor = splat(block.step == 0.0f ? 1.0f : block.step);
  _Pragma("GCC unroll 2") for (int i = 0; i < kBlock; i += 16) {
    store(block.codes + i, round_sixteen<kBits>(values + i, divisor));
  }
}

// The largest sum of squares that either half of a lane meets in one run.
template <int kBlock>
ONNXQ_INLINE float energy_of_block(const RoundedBlock<kBlock>& block) {
  constexpr int kRun = run_of(kBlock);
  Ints4 largest{};
  ONNXQ_NO_UNROLL
  for (int run = 0; run < kBlock; run += kRun) {
    Shorts8 squares{};  // four to a lane, which fit
    ONNXQ_UNROLL
    for (int i = 0; i < kRun; i += 16) {
      const auto codes = load<Shorts8>(block.codes + run + i);
      const SignedShorts8 low = SignedShorts8(codes << 8) >> 8, high = SignedShorts8(codes) >> 8;
      squares += Shorts8(low * low) + Shorts8(high * high);
    }
    const auto add = [](Ints4 a, Ints4 b) { return a + b; };
    const Ints4 first = fold_four(Ints4(Words4(squares) & 0xFFFF), add);
    largest = larger(largest, larger(first, fold_four(Ints4(Words4(squares) >> 16), add)));
  }
  return largest[0];
}

template <int kBlock>
ONNXQ_INLINE void sum_block(RoundedBlock<kBlock>& block) {
  constexpr int kRun = run_of(kBlock);
  Ints4 negated{};
  ONNXQ_NO_UNROLL
  for (int run = 0; run < kBlock / kRun; ++run) {
    SignedShorts8 pairs{};
    ONNXQ_UNROLL
    for (int i = 0; i < kRun; i += 16) {
      const auto codes = load<Shorts8>(block.codes + run * kRun + i);
      pairs -= (SignedShorts8(codes << 8) >> 8) + (SignedShorts8(codes) >> 8);
    }
    const auto add = [](Ints4 a, Ints4 b) { return Ints4(SignedShorts8(a) + SignedShorts8(b)); };
    const Ints4 halves = fold_four(Ints4(pairs), add);
    if (kNarrowSums) block.starts[run] = Ints4(Shorts8(halves) * kCodeOffset)[0];
    negated += (Ints4(Words4(halves) << 16) >> 16) + (halves >> 16);
  }
  block.negated_sum = __builtin_convertvector(negated, Floats4)[0];
  if (!kNarrowSums) block.starts[0] = negated[0] * kCodeOffset;
}

// The stages are loops of their own, so that many blocks' long chains of work are under way at
// once.
template <int kBits, int kBlock>
void pack_rounded(const float* values, int blocks, int, int row, int rows, void* tile) {
  auto* packed = static_cast<RoundedBlock<kBlock>*>(tile) + row;
  ONNXQ_NO_UNROLL
  for (int b = 0; b < blocks; ++b) {
    packed[b * rows].step = step_of_block<kBlock>(values + b * kBlock);
  }
  ONNXQ_NO_UNROLL
  for (int b = 0; b < blocks; ++b) round_block<kBits>(values + b * kBlock, packed[b * rows]);
  ONNXQ_NO_UNROLL
  for (int b = 0; b < blocks; ++b) {
    sum_block(packed[b * rows]);
    if constexpr (checks_sums(kBits)) {
      float& of_tile = packed[b * rows - row].energy;
      of_tile = larger(energy_of_block(packed[b * rows]), row == 0 ? 0 : of_tile);
    }
  }
}

}  // namespace
}  // namespace onnxq::cpu

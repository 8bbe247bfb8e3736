// compute=int8's side of A: each block rounded to int8, with what takes W's zero point off.
#pragma once

#include "widening.h"

namespace onnxq::cpu {
namespace {

typedef uint16_t Shorts8 __attribute__((vector_size(16)));
typedef int16_t SignedShorts8 __attribute__((vector_size(16)));

constexpr int kShortestRun = 16;

// How a panel of W is multiplied. `dot` takes unsigned codes, so a panel holds signed numbers plus
// kOffset, and sums start from -kOffset * sum(a). Narrow sums may wrap around on the way; only
// their last value, of 16 signed numbers times 127 in a run of 32, must fit in int16.
template <int kBits>
struct PanelForm {
  // Whether the numbers are code - zero, which spares a multiply-add a block. Otherwise they are
  // code - kOffset, which is half as large.
  static constexpr bool kFoldsZero = kBits == 4 || (kBits < 8 && !kNarrowSums);
  static constexpr int kOffset = kBits == 8 ? 0 : !kNarrowSums ? 64 : kBits == 6 ? 32 : 16;
  // Where sums are narrow, an 8-bit code is multiplied as two planes: its low and high nibbles.
  static constexpr int kPlanes = kBits == 8 && kNarrowSums ? 2 : 1;
  // The elements of K that are summed before narrow sums are widened.
  static constexpr int kLongestRun = kBits == 6 && kNarrowSums ? kShortestRun : 32;
};

template <int kBlock>
struct RoundedBlock {
  int8_t codes[kBlock];
  float step;
  float negated_sum;
  // Where a panel's sums start: two int16 for each run if they are narrow, or else one int32.
  int32_t starts[kNarrowSums ? kBlock / kShortestRun : 1];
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
    // The clamp acts only if the step is subnormal or not finite.
    const Floats scaled = load<Floats>(values + i * kLanes) / divisor;
    const Ints code =
        reinterpret<Ints>(reinterpret<Words>(scaled + shift) - reinterpret<Words>(shift));
    codes[i] = smaller(larger(code, Ints{} - 127), Ints{} + 127);
  }
  const Bytes16 b = narrow_to_bytes(codes);
  // A word of 4-bit codes unpacks to its even elements and then its odd ones.
  const Bytes16 in_nibble_order = {b[0], b[2],  b[4],  b[6],  b[1], b[3],  b[5],  b[7],
                                   b[8], b[10], b[12], b[14], b[9], b[11], b[13], b[15]};
  return kBits == 4 ? in_nibble_order : b;
}

template <int kBits, int kBlock>
ONNXQ_INLINE void round_block(const float* values, RoundedBlock<kBlock>& block) {
  using Form = PanelForm<kBits>;
  constexpr int kRun = smaller(kBlock, Form::kLongestRun);
  const Floats divisor = splat(block.step == 0.0f ? 1.0f : block.step);
  int32_t sum = 0;
  for (int run = 0; run < kBlock / kRun; ++run) {
    SignedShorts8 pairs{};
    ONNXQ_UNROLL
    for (int first = run * kRun; first < (run + 1) * kRun; first += 16) {
      const Bytes16 codes = round_sixteen<kBits>(values + first, divisor);
      store(block.codes + first, codes);
      pairs += (SignedShorts8(Shorts8(codes) << 8) >> 8) + (SignedShorts8(codes) >> 8);
    }
    // The first two codes of every four, and the last two, as the halves of a narrow sum meet them.
    const auto add = [](Ints4 a, Ints4 b) { return Ints4(SignedShorts8(a) + SignedShorts8(b)); };
    const Ints4 halves = {reduce_four(Ints4(pairs), add)};
    if (kNarrowSums) block.starts[run] = Ints4(SignedShorts8(halves) * -Form::kOffset)[0];
    sum += static_cast<int16_t>(halves[0]) + (halves[0] >> 16);
  }
  block.negated_sum = -sum;
  if (!kNarrowSums) block.starts[0] = sum * -Form::kOffset;
}

template <int kBits, int kBlock>
void pack_rounded(const float* values, int blocks, int, int row, int rows, void* tile) {
  auto* packed = static_cast<RoundedBlock<kBlock>*>(tile) + row;
  // Two loops, so that the divisions of one block need not wait for its reduction.
  for (int b = 0; b < blocks; ++b) {
    packed[b * rows].step = step_of_block<kBlock>(values + b * kBlock);
  }
  for (int b = 0; b < blocks; ++b) round_block<kBits>(values + b * kBlock, packed[b * rows]);
}

}  // namespace
}  // namespace onnxq::cpu

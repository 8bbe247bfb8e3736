// The noise of stochastic rounding, a vector of counters at a time. It gives the same numbers as
// noise_at in common/philox.h, whose widening products compilers vectorize badly.
#pragma once

#include "../../common/philox.h"
#include "vectors.h"

namespace onnxq::cpu {
namespace {

// Vectors of counters that take turns, to cover the multiplier's latency.
constexpr int kNoiseBatches = 2;
// Each word of a counter is the low half of a 64-bit lane, so a vector yields 2 * kLanes numbers.
constexpr int kNoiseStep = kNoiseBatches * 2 * kLanes;

ONNXQ_INLINE void make_noise_step(uint64_t seed, uint32_t site, Longs quads, float* noise) {
  Longs counters[kNoiseBatches][4];
  ONNXQ_UNROLL
  for (auto& c : counters) {
    c[0] = quads, c[1] = quads >> 32, c[2] = Longs{} + site, c[3] = Longs{};
    quads += kLanes / 2;
  }
  ONNXQ_UNROLL
  for (uint64_t round = 0; round < kPhiloxRounds; ++round) {
    ONNXQ_UNROLL
    for (auto& c : counters) {
      const Longs first = multiply_low_halves(c[0], kPhiloxFactor0);
      const Longs second = multiply_low_halves(c[2], kPhiloxFactor1);
      c[0] = (second >> 32) ^ c[1] ^ (seed + round * kPhiloxKeyStep0);
      c[2] = (first >> 32) ^ c[3] ^ ((seed >> 32) + round * kPhiloxKeyStep1);
      c[1] = second, c[3] = first;
    }
  }
  ONNXQ_UNROLL
  for (const auto& c : counters) {
    Words words[4] = {Words(c[0]), Words(c[1]), Words(c[2]), Words(c[3])};
    transpose_quarters(words);
    store(noise, to_floats(words[0] >> 8) * 0x1p-24f);
    store(noise + kLanes, to_floats(words[2] >> 8) * 0x1p-24f);
    noise += 2 * kLanes;
  }
}

// Returns the noise of `count` elements from flat index `first`. It lies inside `buffer`, which
// is filled in whole steps from up to three elements earlier.
const float* make_noise(uint64_t seed, uint32_t site, int64_t first, int64_t count, float* buffer) {
  Longs quads{};
  // Even lanes come out of the transposition in one vector and odd lanes in the next.
  for (int lane = 0; lane < kLanes / 2; ++lane)
    quads[lane] = first / 4 + lane % 2 * (kLanes / 4) + lane / 2;
  for (int64_t i = 0; i < first % 4 + count; i += kNoiseStep, quads += kNoiseStep / 4) {
    make_noise_step(seed, site, quads, buffer + i);
  }
  return buffer + first % 4;
}

}  // namespace
}  // namespace onnxq::cpu

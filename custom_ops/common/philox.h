// The noise of stochastic rounding: Philox4x32-10 (Salmon et al., 2011).
#pragma once

#include "scalar.h"

namespace onnxq {

constexpr int kPhiloxRounds = 10;
constexpr uint32_t kPhiloxFactor0 = 0xD2511F53, kPhiloxFactor1 = 0xCD9E8D57;
constexpr uint32_t kPhiloxKeyStep0 = 0x9E3779B9, kPhiloxKeyStep1 = 0xBB67AE85;

struct PhiloxWords {
  uint32_t word[4];
};

ONNXQ_SHARED PhiloxWords philox4x32(PhiloxWords counter, uint64_t key) {
  uint32_t key_low = static_cast<uint32_t>(key);
  uint32_t key_high = static_cast<uint32_t>(key >> 32);
  for (int round = 0; round < kPhiloxRounds; ++round) {
    const uint64_t first = uint64_t{kPhiloxFactor0} * counter.word[0];
    const uint64_t second = uint64_t{kPhiloxFactor1} * counter.word[2];
    counter = {{static_cast<uint32_t>(second >> 32) ^ counter.word[1] ^ key_low,
                static_cast<uint32_t>(second),
                static_cast<uint32_t>(first >> 32) ^ counter.word[3] ^ key_high,
                static_cast<uint32_t>(first)}};
    key_low += kPhiloxKeyStep0;
    key_high += kPhiloxKeyStep1;
  }
  return counter;
}

// The random words of the elements at flat indices 4 * quad to 4 * quad + 3.
ONNXQ_SHARED PhiloxWords noise_words(uint64_t seed, uint32_t site, uint64_t quad) {
  const PhiloxWords counter = {
      {static_cast<uint32_t>(quad), static_cast<uint32_t>(quad >> 32), site, 0}};
  return philox4x32(counter, seed);
}

// A word as a number in [0, 1).
ONNXQ_SHARED float uniform_from_word(uint32_t word) {
  return static_cast<float>(static_cast<int32_t>(word >> 8)) * (1.0f / (1 << 24));
}

// The noise of one element. Loops over many should share noise_words among each four.
ONNXQ_SHARED float noise_at(uint64_t seed, uint32_t site, uint64_t index) {
  const PhiloxWords words = noise_words(seed, site, index >> 2);
  // Selected rather than indexed, which keeps the words in registers on a GPU.
  const uint32_t low = index & 1 ? words.word[1] : words.word[0];
  const uint32_t high = index & 1 ? words.word[3] : words.word[2];
  return uniform_from_word(index & 2 ? high : low);
}

}  // namespace onnxq

// How int8_rows.h reads zeros: kLanes at a time as they lie, past the unused bits that end a row.
#pragma once

#include "widening.h"

namespace onnxq::cpu {
namespace {

// With fewer blocks in a row, those bits could spread kLanes zeros over more than one load.
constexpr int kFewestRowBlocks = 4;

// What a weight without zeros reads in their place.
template <int kBits>
constexpr uint8_t kMiddleZero[kQuarterBytes] = {1 << (kBits - 1)};

// Where kLanes consecutive zeros lie, from the byte of the first.
struct ZeroPlaces {
  Words selector, shifts;  // each lane's two bytes, and where in them it starts
  int64_t advance;         // to the byte of the next kLanes
};

// For those from `first_block` of a row of `blocks` on.
template <int kBits>
ONNXQ_INLINE ZeroPlaces place_zeros(int blocks, int first_block, bool has_zeros) {
  if (!has_zeros) return {Words{}, Words{}, 0};
  const int start = first_block * kBits % 8, unused = -blocks * kBits & 7;
  Ints bits = start + lane_numbers() * kBits;
  int end = start + kLanes * kBits;
  for (int lane = blocks - first_block; lane <= kLanes; lane += blocks) {  // where a row starts
    bits += (lane_numbers() >= lane) & unused;
    end += unused;
  }
  const Words bytes = Words(bits >> 3);
  return {(bytes | (bytes + 1) << 8) & 0x0F0F, Words(bits & 7), end / 8};
}

// Reads kQuarterBytes, and moves on.
template <int kBits>
ONNXQ_INLINE Floats take_zeros(const ZeroPlaces& places, const uint8_t*& zeros) {
  const Words pairs = shuffle_bytes(load_quarters(zeros, 0), places.selector);
  zeros += places.advance;
  return to_floats(pairs >> places.shifts & ((1 << kBits) - 1));
}

}  // namespace
}  // namespace onnxq::cpu

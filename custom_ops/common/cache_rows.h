// The rows of Attention's cache. See "The cache" in docs/ops.md.
#pragma once

#include "layout.h"

namespace onnxq {

constexpr int kLargestHead = 256;
// A pass of up to this many tokens is a step of decoding, or a check of guessed tokens.
constexpr int64_t kMostStepTokens = 8;
// In an 8-bit row, the little-endian word after the codes. It need not be aligned.
constexpr int kCacheScaleBytes = 4;

// The element type of a cache that is not 8-bit.
ONNXQ_SHARED OnnxqType cache_float_type(const OnnxqAttention& op) {
  return op.cache == ONNXQ_CACHE_FLOAT16 ? ONNXQ_FLOAT16 : op.type;
}

ONNXQ_SHARED int cache_row_bytes(const OnnxqAttention& op) {
  if (op.cache == ONNXQ_CACHE_INT8) return op.head_size + kCacheScaleBytes;
  return op.head_size * type_bytes(cache_float_type(op));
}

// The word's bytes are m, e, 0, 0, for the scale (128 + m) * 2^e. Eight significant bits are the
// upper half of a float32, so rounding up is a carry into that half.
ONNXQ_SHARED uint32_t cache_scale_word(float absmax) {
  constexpr uint32_t kInfinity = 0x7F800000, kSmallestUpperHalf = (127 - 119) << 7;
  const uint32_t bits = bits_of_float(exact_divide(absmax, 127.0f)) & 0x7FFFFFFF;
  const uint32_t rounded = (bits + 0xFFFF) >> 16;
  const uint32_t upper = rounded < kSmallestUpperHalf ? kSmallestUpperHalf : rounded;
  const uint32_t exponent = ((upper >> 7) - 127 - 7) & 0xFF;
  return bits >= kInfinity ? 127u << 8 : exponent << 8 | (upper & 127);
}

// Infinite for a row that held a NaN or an infinity.
ONNXQ_SHARED float cache_scale(uint32_t word) {
  const float power = float_from_bits((((word >> 8) + 127) & 0xFF) << 23);
  return static_cast<float>(128 + static_cast<int32_t>(word & 127)) * power;
}

// Under an infinite scale every code is 0, so the whole row reads back as NaN.
ONNXQ_SHARED int cache_code(float value, float scale) {
  constexpr float kRoundingShift = 12582912.0f;  // 1.5 * 2^23: the sum's low bits are the integer
  const float shifted = exact_add(exact_divide(value, scale), kRoundingShift);
  const int32_t code = bits_of_float(shifted) - bits_of_float(kRoundingShift);
  return shifted == shifted ? code : 0;
}

}  // namespace onnxq

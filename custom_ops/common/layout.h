// Where the parts of a quantized weight lie. See "A quantized weight" in docs/ops.md.
#pragma once

#include "onnxq.h"
#include "scalar.h"

namespace onnxq {

ONNXQ_SHARED int64_t ceil_div(int64_t value, int64_t divisor) {
  return (value + divisor - 1) / divisor;
}

ONNXQ_SHARED int64_t round_up(int64_t value, int64_t multiple) {
  return ceil_div(value, multiple) * multiple;
}

ONNXQ_SHARED int type_bytes(OnnxqType type) { return type == ONNXQ_FLOAT32 ? 4 : 2; }

// The widths of a weight's codes.
ONNXQ_SHARED bool is_code_width(int bits) { return bits >= 2 && bits <= 8 && bits != 7; }

template <int kWidth>
struct CodeWidth {
  static constexpr int kBits = kWidth;
};

// Calls use(CodeWidth<bits>).
template <class Use>
static inline auto with_any_code_width(int bits, Use use) {
  if (bits == 2) return use(CodeWidth<2>{});
  if (bits == 3) return use(CodeWidth<3>{});
  if (bits == 4) return use(CodeWidth<4>{});
  if (bits == 5) return use(CodeWidth<5>{});
  return bits == 6 ? use(CodeWidth<6>{}) : use(CodeWidth<8>{});
}

// Likewise, for codes that have been widened to 4 or 8 bits.
template <class Use>
static inline auto with_code_width(int bits, Use use) {
  return bits == 4 ? use(CodeWidth<4>{}) : use(CodeWidth<8>{});
}

// In each row, codes and zeros are one stream of bits without gaps, from a byte's lowest bit.
ONNXQ_SHARED int64_t packed_bytes(int64_t count, int bits) { return (count * bits + 7) >> 3; }

// The zero point of a weight that stores none.
ONNXQ_SHARED int middle_code(int bits) { return 1 << (bits - 1); }

ONNXQ_SHARED int code_bytes_per_block(const OnnxqWeight& weight) {
  return packed_bytes(weight.block_size, weight.bits);
}

// Also the number of scales in a row.
ONNXQ_SHARED int64_t blocks_per_row(const OnnxqWeight& weight) {
  return ceil_div(weight.k, weight.block_size);
}

ONNXQ_SHARED int64_t code_bytes_per_row(const OnnxqWeight& weight) {
  return blocks_per_row(weight) * code_bytes_per_block(weight);
}

ONNXQ_SHARED int64_t zero_bytes_per_row(const OnnxqWeight& weight) {
  return packed_bytes(blocks_per_row(weight), weight.bits);
}

// Element `index` of a row of codes or zeros.
ONNXQ_SHARED int packed_element(const uint8_t* row, int64_t index, int bits) {
  const int64_t first_bit = index * bits;
  // The two bytes are one unless the element straddles them.
  const int bytes = row[first_bit >> 3] | row[(first_bit + bits - 1) >> 3] << 8;
  return (bytes >> (first_bit & 7)) & ((1 << bits) - 1);
}

ONNXQ_SHARED int code_at(const OnnxqWeight& weight, int64_t row, int64_t column) {
  return packed_element(weight.codes + row * code_bytes_per_row(weight), column, weight.bits);
}

ONNXQ_SHARED int zero_at(const OnnxqWeight& weight, int64_t row, int64_t block) {
  if (!weight.zeros) return middle_code(weight.bits);
  return packed_element(weight.zeros + row * zero_bytes_per_row(weight), block, weight.bits);
}

}  // namespace onnxq

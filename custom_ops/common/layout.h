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

// Also the number of scales in a row.
ONNXQ_SHARED int64_t blocks_per_row(const OnnxqWeight& weight) {
  return ceil_div(weight.k, weight.block_size);
}

ONNXQ_SHARED int64_t code_bytes_per_row(const OnnxqWeight& weight) {
  return blocks_per_row(weight) * (weight.block_size * weight.bits / 8);
}

ONNXQ_SHARED int64_t zero_bytes_per_row(const OnnxqWeight& weight) {
  return ceil_div(blocks_per_row(weight) * weight.bits, 8);
}

// Element `index` of a row of codes or zeros.
ONNXQ_SHARED int packed_element(const uint8_t* row, int64_t index, int bits) {
  return bits == 8 ? row[index] : (row[index >> 1] >> (4 * (index & 1))) & 15;
}

ONNXQ_SHARED int code_at(const OnnxqWeight& weight, int64_t row, int64_t column) {
  return packed_element(weight.codes + row * code_bytes_per_row(weight), column, weight.bits);
}

ONNXQ_SHARED int zero_at(const OnnxqWeight& weight, int64_t row, int64_t block) {
  if (!weight.zeros) return 1 << (weight.bits - 1);
  return packed_element(weight.zeros + row * zero_bytes_per_row(weight), block, weight.bits);
}

}  // namespace onnxq

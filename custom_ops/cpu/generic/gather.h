// QuantGather and Dequantize: rows of W as floats.
#pragma once

#include "elements.h"
#include "strips.h"

namespace onnxq::cpu {
namespace {

// Elements that a task writes.
constexpr int64_t kGatherTaskSize = 16 << 10;

template <int kBits>
ONNXQ_INLINE void dequantize_block(const uint8_t* __restrict codes, int count, int zero,
                                   float scale, float* __restrict values) {
  // Sixteen at a time, the shortest block, so that the loops vectorize without remainders.
  for (int first = 0; first < count; first += 16, codes += packed_bytes(16, kBits), values += 16) {
    if (kBits == 8) {
      ONNXQ_NO_UNROLL
      for (int i = 0; i < 16; ++i) values[i] = static_cast<float>(codes[i] - zero) * scale;
    } else {
      ONNXQ_NO_UNROLL
      for (int i = 0; i < 8; ++i) {
        values[2 * i] = static_cast<float>((codes[i] & 15) - zero) * scale;
        values[2 * i + 1] = static_cast<float>((codes[i] >> 4) - zero) * scale;
      }
    }
  }
}

void dequantize_row(const OnnxqGather& op, int64_t row, int64_t output_row) {
  const OnnxqWeight weight = op.weight;
  const int64_t row_bytes = code_bytes_per_row(weight);
  const Widen widen = code_widener(weight.bits);
  const int block_bytes = packed_bytes(weight.block_size, widened_bits(weight.bits));
  uint8_t widened[kChunk];
  const int block_size = weight.block_size;
  float scales[kMostChunkBlocks], values[kChunk];
  for (int64_t first = 0; first < weight.k; first += kChunk) {
    const int64_t count = smaller<int64_t>(kChunk, weight.k - first);
    const int64_t first_block = first / block_size, blocks = ceil_div(count, block_size);
    read_floats(weight.scales, weight.scale_type, row * blocks_per_row(weight) + first_block,
                blocks, scales);
    const uint8_t* codes = weight.codes + row * row_bytes + packed_bytes(first, weight.bits);
    if (widen) {
      widen({codes, 0, weight.codes + weight.n * row_bytes, 1}, blocks * block_bytes, widened, 0);
      codes = widened;
    }
    for (int64_t block = 0; block < blocks; ++block) {
      with_code_width(widened_bits(weight.bits), [&](auto width) {
        dequantize_block<decltype(width)::kBits>(codes + block * block_bytes, block_size,
                                                 zero_at(weight, row, first_block + block),
                                                 scales[block], values + block * block_size);
      });
    }
    write_floats(values, count, op.output, op.type, output_row * weight.k + first);
  }
}

int64_t source_row(const OnnxqGather& op, int64_t i) {
  if (!op.indices) return i;
  const uint8_t* address = static_cast<const uint8_t*>(op.indices) + i * op.index_bytes;
  const int64_t index = op.index_bytes == 4 ? load<int32_t>(address) : load<int64_t>(address);
  return index < 0 ? index + op.weight.n : index;
}

void run_gather(const OnnxqGather& op, const ThreadPool& pool) {
  const int64_t rows = ceil_div(kGatherTaskSize, op.weight.k);
  parallel_for(pool, ceil_div(op.count, rows), [&](int64_t task) {
    for (int64_t i = task * rows; i < smaller(op.count, (task + 1) * rows); ++i) {
      dequantize_row(op, source_row(op, i), i);
    }
  });
}

}  // namespace
}  // namespace onnxq::cpu

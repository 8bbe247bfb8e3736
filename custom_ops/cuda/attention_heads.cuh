// One head of one new token, spread over a warp: its norm, RoPE, and its row in the cache.
#pragma once

#include "attention.cuh"

namespace onnxq::cuda {

// A lane has the elements lane, lane + 32 and so on. Those past head_size are 0.
template <class S>
using Head = Floats<S::kWidth / kWarpSize>;

__device__ __forceinline__ int64_t rope_row(const OnnxqAttention& op, int64_t batch, int token,
                                            int slot) {
  const int64_t index = batch * op.rope_batch_stride + token;
  if (op.positions) return ptx::load<int64_t>(op.positions + index);
  return op.rope_per_token ? index : slot;
}

// Each lane reads the other element of a pair for itself, so any pairing costs the same. `gain` may
// be null. A position out of range gives NaN.
template <class S>
__device__ __forceinline__ Head<S> read_head(const OnnxqAttention& op, const uint8_t* row,
                                             const float* gain, bool rotates, int64_t position) {
  using T = typename S::T;
  constexpr int kCount = S::kWidth / kWarpSize;
  const int rotary_size = rotates ? op.rotary_size : 0, pairs = rotary_size / 2;
  const bool in_range = position >= 0 && position < op.rope_rows;
  const auto read = [](bool wanted, const void* start, int64_t index) {
    uint32_t bits = 0;
    ptx::load_if<T>(wanted, bits, static_cast<const T*>(start) + index);
    return bits;
  };
  const auto is_second = [&](int index) { return op.interleaved ? index % 2 : index >= pairs; };
  const auto partner = [&](int index) {
    return op.interleaved ? index ^ 1 : is_second(index) ? index - pairs : index + pairs;
  };

  uint32_t own[kCount], other[kCount], cos[kCount], sin[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const int index = lane() + i * kWarpSize;
    own[i] = read(index < op.head_size, row, index);
    other[i] = read(index < rotary_size, row, partner(index));
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const int index = lane() + i * kWarpSize;
    const int pair = op.interleaved ? index / 2 : lesser(index, partner(index));
    cos[i] = read(in_range && index < rotary_size, op.cos, position * pairs + pair);
    sin[i] = read(in_range && index < rotary_size, op.sin, position * pairs + pair);
  }

  Head<S> head, partners;
  float squares = 0.0f;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    head.at[i] = widen_bits<T>(own[i]);
    partners.at[i] = widen_bits<T>(other[i]);
    squares += head.at[i] * head.at[i];
  }
  if (gain) {
    const float factor = rsqrtf(combine_lanes(squares, Sum{}) / op.head_size + op.epsilon);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int index = lane() + i * kWarpSize;
      if (index < op.head_size) head.at[i] *= factor * ptx::load<float>(gain + index);
      if (index < rotary_size) partners.at[i] *= factor * ptx::load<float>(gain + partner(index));
    }
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const int index = lane() + i * kWarpSize;
    const float turned =
        (is_second(index) ? partners.at[i] : -partners.at[i]) * widen_bits<T>(sin[i]);
    if (index < rotary_size)
      head.at[i] = in_range ? head.at[i] * widen_bits<T>(cos[i]) + turned : NAN;
  }
  return head;
}

// Writes the head as `rows` stores it, if `row` is not null, and returns it as it will be read.
template <class S>
__device__ __forceinline__ Head<S> write_head(const OnnxqAttention& op, const HeadRows& rows,
                                              uint8_t* row, Head<S> head) {
  constexpr int kCount = S::kWidth / kWarpSize;
  const auto write = [&](int i, auto element) {
    const int index = lane() + i * kWarpSize;
    if (row && index < op.head_size) ptx::store(row + index * sizeof element, element);
  };
  if (rows.codes) {
    float largest = 0.0f;
#pragma unroll
    for (int i = 0; i < kCount; ++i) largest = LargerMagnitude{}(largest, head.at[i]);
    const uint32_t word = cache_scale_word(combine_lanes(largest, LargerMagnitude{}));
    const float scale = cache_scale(word);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int code = cache_code(head.at[i], scale);
      write(i, static_cast<int8_t>(code));
      head.at[i] = code * scale;
    }
    if (row && lane() < kCacheScaleBytes) {
      ptx::store(row + op.head_size + lane(), static_cast<uint8_t>(word >> 8 * lane()));
    }
    return head;
  }
  const auto write_as = [&](auto element) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      element = narrow<decltype(element)>(head.at[i]);
      write(i, element);
      head.at[i] = widen(element);
    }
  };
  rows.type == ONNXQ_FLOAT16 ? write_as(Float16{}) : write_as(typename S::T{});
  return head;
}

}  // namespace onnxq::cuda

// A new token's heads as floats, after their norm and RoPE.
#pragma once

#include "../../common/cache_rows.h"
#include "norm.h"

namespace onnxq::cpu {
namespace {

// From `first` up to, but without, `end`.
struct Slots {
  int64_t first, end;
};

// In a row of the batch: the slot of the first new token, and the end of the slots in use.
ONNXQ_INLINE Slots new_slots(const OnnxqAttention& op, int64_t batch) {
  const int64_t end = op.last ? load<int32_t>(op.last + batch) + 1 : op.total;
  return {larger<int64_t>(end - op.tokens, 0), end};
}

class TokenReader {
 public:
  TokenReader(const OnnxqAttention& op, int64_t batch, int64_t token)
      : op_(op), index_(batch * op.tokens + token) {
    if (!op.cos) return;
    const int64_t own = batch * op.rope_batch_stride + token;
    const int64_t row = op.positions        ? load<int64_t>(op.positions + own)
                        : op.rope_per_token ? own
                                            : new_slots(op, batch).first + token;
    const int pairs = op.rotary_size / 2;
    cos_ = view_floats(op.cos, op.type, row * pairs, pairs, converted_[0]);
    sin_ = view_floats(op.sin, op.type, row * pairs, pairs, converted_[1]);
  }

  void query(int64_t head, float* values) const {
    read(op_.query, op_.query_stride, head, values);
    position(op_.query_gain, values);
  }

  void key(int64_t head, float* values) const {
    read(op_.key, op_.key_stride, head, values);
    position(op_.key_gain, values);
  }

  void value(int64_t head, float* values) const { read(op_.value, op_.value_stride, head, values); }

 private:
  void read(const void* tensor, int64_t stride, int64_t head, float* values) const {
    read_floats(tensor, op_.type, index_ * stride + head * op_.head_size, op_.head_size, values);
  }

  void position(const float* gain, float* values) const {
    if (gain) {
      const int size = op_.head_size;
      normalize(values, size,
                measure_row(ONNXQ_NORM_RMS, op_.epsilon, values, ONNXQ_FLOAT32, 0, size), gain,
                nullptr, 0);
    }
    if (!cos_) return;
    if (op_.interleaved) {
      rotate<2>(values, values + 1);
    } else {
      rotate<1>(values, values + op_.rotary_size / 2);
    }
  }

  template <int kStep>
  ONNXQ_INLINE void rotate(float* xs, float* ys) const {
    for (int i = 0, pairs = op_.rotary_size / 2; i < pairs; ++i) {
      const float x = xs[i * kStep], y = ys[i * kStep], cos = cos_[i], sin = sin_[i];
      xs[i * kStep] = x * cos - y * sin;
      ys[i * kStep] = y * cos + x * sin;
    }
  }

  const OnnxqAttention& op_;
  const int64_t index_;
  const float *cos_ = nullptr, *sin_ = nullptr;
  float converted_[2][kLargestHead / 2];
};

}  // namespace
}  // namespace onnxq::cpu

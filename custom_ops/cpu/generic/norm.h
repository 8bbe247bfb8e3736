// RMS and layer norms, for a product's prologue and for attention's heads.
#pragma once

#include "elements.h"

namespace onnxq::cpu {
namespace {

// Takes a value x to (x - mean) * factor.
struct Standardizer {
  float mean = 0, factor = 1;
};

// The mean of term(x) over a row. `term` takes a float or a vector.
template <class Term>
ONNXQ_INLINE float mean_over_row(const void* tensor, OnnxqType type, int64_t first, int64_t count,
                                 Term term) {
  constexpr int kPart = 1024, kChains = 4;
  float buffer[kPart], total = 0;
  for (int64_t done = 0; done < count; done += kPart) {
    const int size = smaller<int64_t>(kPart, count - done);
    const float* values = view_floats(tensor, type, first + done, size, buffer);
    Floats sums[kChains] = {};
    int i = 0;
    for (; i + kChains * kLanes <= size; i += kChains * kLanes) {
      ONNXQ_UNROLL
      for (int c = 0; c < kChains; ++c) sums[c] += term(load<Floats>(values + i + c * kLanes));
    }
    float sum = sum_of_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
    ONNXQ_NO_UNROLL
    for (; i < size; ++i) sum += term(values[i]);
    total += sum;
  }
  return total / count;
}

// The variance takes a pass of its own, so that a large mean does not cancel it away.
Standardizer measure_row(OnnxqNorm norm, float epsilon, const void* tensor, OnnxqType type,
                         int64_t first, int64_t count) {
  if (norm == ONNXQ_NORM_NONE) return {};
  const float mean = norm == ONNXQ_NORM_LAYER
                         ? mean_over_row(tensor, type, first, count, [](auto x) { return x; })
                         : 0.0f;
  const float variance =
      mean_over_row(tensor, type, first, count, [mean](auto x) { return (x - mean) * (x - mean); });
  return {mean, 1 / sqrtf(variance + epsilon)};
}

// `values` are the channels from `first` on. Gain and shift may be null, or at any alignment.
void normalize(float* __restrict values, int count, Standardizer norm, const void* gain,
               const void* shift, int64_t first) {
  const auto channel = [first](const void* tensor, int i) {
    return load<float>(static_cast<const uint8_t*>(tensor) + (first + i) * sizeof(float));
  };
  for (int i = 0; i < count; ++i) {
    float value = (values[i] - norm.mean) * norm.factor;
    if (gain) value *= channel(gain, i);
    if (shift) value += channel(shift, i);
    values[i] = value;
  }
}

}  // namespace
}  // namespace onnxq::cpu

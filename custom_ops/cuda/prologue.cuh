// One token's row of A' = norm(A) * gain + shift, of which each thread takes some runs.
#pragma once

#include "product.cuh"

namespace onnxq::cuda {

// A float for each warp, for each of the two sums of a norm.
constexpr int kNormScratchBytes = 2 * kWarpSize * sizeof(float);

__device__ __forceinline__ float norm_factor(const Product& product, float sum_of_squares) {
  return rsqrtf(sum_of_squares / static_cast<int>(product.weight.k) + product.op.epsilon);
}

// kAligned is for an op that has_aligned_rows.
template <bool kAligned>
class TokenRow {
 public:
  // For the first `warps` of the block. It reads only the gain, which is as constant as the weight.
  __device__ __forceinline__ TokenRow(const Product& product, int64_t token, int warps)
      : product_(product), start_(token * product.weight.k), warps_(warps) {
    if (product.op.gain) first_gains_ = load_channels(product.op.gain, first_column());
  }

  __device__ __forceinline__ void start_reading() { first_ = fetch(first_column()); }

  // Finds the row's norm. Until then, for_each_run leaves it out.
  __device__ __forceinline__ void normalize(float* scratch) {
    const OnnxqQuantMatMul& op = product_.op;
    if (op.norm == ONNXQ_NORM_LAYER) {
      mean_ = total(scratch + kWarpSize, [](float value) { return value; }) / length();
    }
    if (op.norm != ONNXQ_NORM_NONE) {
      const auto squared = [&](float value) { return (value - mean_) * (value - mean_); };
      factor_ = norm_factor(product_, total(scratch, squared));
    }
  }

  // Calls use(column, run of A'). Whole warps call together, so past K a lane gets zeros. Returns
  // the sum of the squares of the thread's values, before the gain.
  template <class Use>
  __device__ __forceinline__ float for_each_run(Use use) const {
    const OnnxqQuantMatMul& op = product_.op;
    float squares = 0.0f;
    for_each_run_of_a([&](uint32_t column, Floats<kRun> values) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        values.at[i] = exists(column, i) ? (values.at[i] - mean_) * factor_ : 0.0f;
        squares += values.at[i] * values.at[i];
      }
      if (op.gain) {
        const Floats<kRun> gains =
            column == first_column() ? first_gains_ : load_channels(op.gain, column);
#pragma unroll
        for (int i = 0; i < kRun; ++i) values.at[i] *= gains.at[i];
      }
      if (op.shift) values = values + load_channels(op.shift, column);
      use(column, values);
    });
    return squares;
  }

 private:
  __device__ __forceinline__ static uint32_t first_column() { return threadIdx.x * kRun; }
  __device__ __forceinline__ uint32_t length() const { return product_.weight.k; }

  __device__ __forceinline__ bool exists(uint32_t column, int i) const {
    return column + (kAligned ? 0 : i) < length();
  }

  __device__ __forceinline__ Floats<kRun> load_channels(const float* start, uint32_t column) const {
    if (column >= length()) return {};
    return kAligned ? load_aligned<kRun>(start + column)
                    : load_ragged<kRun>(start + column, length() - column);
  }

  __device__ __forceinline__ auto fetch(uint32_t column) const {
    const void* a = product_.op.a;
    if constexpr (kAligned) {
      return column < length() ? fetch_aligned<kRun>(a, start_ + column, product_.a_type)
                               : Fetched<kRun>{};
    } else {
      return load_ragged<kRun>(a, start_ + column, product_.a_type, int64_t{length()} - column);
    }
  }

  template <class Use>
  __device__ __forceinline__ void for_each_run_of_a(Use use) const {
    const uint32_t stride = warps_ * kWarpSize * kRun;
    auto next = first_;
#pragma unroll 1
    for (uint32_t column = first_column(); column - lane() * kRun < length(); column += stride) {
      const auto current = next;
      next = fetch(column + stride);
      if constexpr (kAligned) {
        use(column, widen(current, product_.a_type));
      } else {
        use(column, current);
      }
    }
  }

  template <class Term>
  __device__ __forceinline__ float total(float* scratch, Term term) const {
    float sum = 0.0f;
    for_each_run_of_a([&](uint32_t column, const Floats<kRun>& values) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) sum += exists(column, i) ? term(values.at[i]) : 0.0f;
    });
    return combine_warps(sum, Sum{}, warps_, scratch);
  }

  const Product& product_;
  const int64_t start_;
  const int warps_;
  float mean_ = 0.0f, factor_ = 1.0f;
  Floats<kRun> first_gains_ = {};
  std::conditional_t<kAligned, Fetched<kRun>, Floats<kRun>> first_;
};

}  // namespace onnxq::cuda

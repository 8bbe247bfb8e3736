// Writes A' to the workspace, for the kernels that cannot read A as it is. A block takes a token.
#include <algorithm>

#include "prologue.cuh"

namespace onnxq::cuda {
namespace {

constexpr int kMostWarps = 16;

struct Staging {
  Product product;
  void* staged;
  float* scales;
  StagingExtras extras;
};

// The power of two that brings a row's largest magnitude to [2^14, 2^15). Then nothing overflows
// float16, and all that is within 2^-28 of that magnitude keeps 11 bits.
__device__ __forceinline__ float scale_for(float largest) {
  constexpr int kMantissaBits = 23, kTargetExponent = 14;
  const int exponent = static_cast<int>(bits_of_float(largest) >> kMantissaBits);
  return float_from_bits(greater(exponent - kTargetExponent, 1) << kMantissaBits);
}

template <bool kAligned, class T>
__device__ __forceinline__ void store_run(T* row, uint32_t column, int64_t k,
                                          const Floats<kRun>& values) {
  if constexpr (!kAligned) {
    store_ragged(row + column, values, k - column);
  } else if (column < k) {
    store_aligned(row + column, values);
  }
}

template <class Staged, bool kAligned>
__global__ void __launch_bounds__(kMostWarps* kWarpSize) stage_rows(const Staging staging) {
  const Product& product = staging.product;
  const int64_t token = blockIdx.x, k = product.weight.k;
  const int warps = blockDim.x / kWarpSize;
  ptx::let_next_kernel_start();
  wait_unless_weight_is_constant(product);
  TokenRow<kAligned> row(product, blockIdx.x / product.routing.tokens_a_row, warps);
  ptx::wait_for_previous_kernel();
  row.start_reading();
  const int32_t* places = staging.extras.places;
  const int64_t place = places ? ptx::load<int32_t>(places + token) : token;
  row.normalize(reinterpret_cast<float*>(shared_at(0)));

  float factor = 1.0f;
  if constexpr (std::is_same_v<Staged, Float16>) {
    float largest = 0.0f;
    row.for_each_run([&](uint32_t, const Floats<kRun>& values) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) largest = LargerMagnitude{}(largest, values.at[i]);
    });
    float* scratch = reinterpret_cast<float*>(shared_at(kNormScratchBytes));
    const float scale = scale_for(combine_warps(largest, LargerMagnitude{}, warps, scratch));
    if (threadIdx.x == 0) ptx::store(staging.scales + place, scale);
    factor = exact_divide(1.0f, scale);
  }
  row.for_each_run([&](uint32_t column, const Floats<kRun>& values) {
    if (staging.staged) {
      store_run<kAligned>(static_cast<Staged*>(staging.staged) + place * k, column, k,
                          values * factor);
    }
    if (!staging.extras.normed) return;
    by_type(product.op.type, [&](auto element) {
      using T = decltype(element);
      store_run<kAligned>(static_cast<T*>(staging.extras.normed) + token * k, column, k, values);
    });
  });
}

}  // namespace

void stage_tokens(Product& product, const Workspace& layout, const StagingExtras& extras,
                  const Launch& on) {
  if (!layout.staged && !extras.normed) return;
  const bool scaled = layout.staged == ONNXQ_FLOAT16;
  float* scales = static_cast<float*>(on.workspace) + layout.token_scales / sizeof(float);
  const Staging staging = {product, layout.staged ? on.workspace : nullptr,
                           scaled ? scales : nullptr, extras};
  // With few tokens, a run for each thread is soonest done. With many, small blocks wait less.
  const int64_t most = product.op.m <= 2 * current_card().multiprocessors ? kMostWarps : 4;
  const int warps = static_cast<int>(std::min(ceil_div(product.weight.k, kWarpSize * kRun), most));
  const Geometry geometry = {product.op.m, warps * kWarpSize,
                             kNormScratchBytes + kMostWarps * sizeof(float), 1,
                             Start::kEarlyMakingRoom};
  const bool all_aligned = has_aligned_rows(product.op) && is_aligned(extras.normed, kChunkBytes);
  with_one_of<false, true>(all_aligned, [&](auto aligned) {
    constexpr bool kAligned = decltype(aligned)::value;
    launch("the staging of A", scaled ? stage_rows<Float16, kAligned> : stage_rows<float, kAligned>,
           geometry, on.stream, staging);
  });
  if (!layout.staged) return;
  product.op.a = staging.staged;
  product.a_type = *layout.staged;
  product.op.norm = ONNXQ_NORM_NONE;
  product.op.gain = product.op.shift = nullptr;
  product.token_scales = staging.scales;
  product.routing.tokens_a_row = 1;
  product.aligned_tokens = has_aligned_rows(product.op);
}

}  // namespace onnxq::cuda

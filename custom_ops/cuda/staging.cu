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
};

// The power of two that brings a row's largest magnitude to [2^14, 2^15). Then nothing overflows
// float16, and all that is within 2^-28 of that magnitude keeps 11 bits.
__device__ __forceinline__ float scale_for(float largest) {
  constexpr int kMantissaBits = 23, kTargetExponent = 14;
  const int exponent = static_cast<int>(bits_of_float(largest) >> kMantissaBits);
  return float_from_bits(greater(exponent - kTargetExponent, 1) << kMantissaBits);
}

template <class Staged, bool kAligned>
__global__ void __launch_bounds__(kMostWarps* kWarpSize) stage_rows(const Staging staging) {
  const Product& product = staging.product;
  const int64_t token = blockIdx.x, k = product.weight.k;
  const int warps = blockDim.x / kWarpSize;
  ptx::let_next_kernel_start();
  wait_unless_weight_is_constant(product);
  TokenRow<kAligned> row(product, token, warps);
  ptx::wait_for_previous_kernel();
  row.start_reading();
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
    if (threadIdx.x == 0) ptx::store(staging.scales + token, scale);
    factor = exact_divide(1.0f, scale);
  }
  row.for_each_run([&](uint32_t column, const Floats<kRun>& values) {
    Staged* run = static_cast<Staged*>(staging.staged) + token * k + column;
    if constexpr (!kAligned) {
      store_ragged(run, values * factor, k - column);
    } else if (column < k) {
      store_aligned(run, values * factor);
    }
  });
}

}  // namespace

void stage_tokens(const Product& product, OnnxqType type, void* staged, float* scales,
                  void* stream) {
  // With few tokens, a run for each thread is soonest done. With many, small blocks wait less.
  const int64_t most = product.op.m <= 2 * current_card().multiprocessors ? kMostWarps : 4;
  const int warps = static_cast<int>(std::min(ceil_div(product.weight.k, kWarpSize * kRun), most));
  const Geometry geometry = {product.op.m, warps * kWarpSize,
                             kNormScratchBytes + kMostWarps * sizeof(float), 1,
                             Start::kEarlyMakingRoom};
  with_one_of<false, true>(has_aligned_rows(product.op, product.prologue), [&](auto aligned) {
    constexpr bool kAligned = decltype(aligned)::value;
    launch("the staging of A",
           type == ONNXQ_FLOAT16 ? stage_rows<Float16, kAligned> : stage_rows<float, kAligned>,
           geometry, stream, Staging{product, staged, scales});
  });
}

}  // namespace onnxq::cuda

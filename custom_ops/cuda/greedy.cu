// Greedy: a block takes a row.
#include <algorithm>

#include "kernels.h"
#include "weight.cuh"

namespace onnxq::cuda {
namespace {

constexpr int kMostWarps = 32, kRunsInFlight = 4;

// The best so far. A NaN counts as infinity.
struct alignas(8) Pick {
  float value;
  int32_t column;

  __device__ __forceinline__ void offer(Pick other) {
    if (other.value > value || (other.value == value && other.column < column)) *this = other;
  }

  __device__ __forceinline__ void offer_value(float other, int32_t at) {
    offer({other == other ? other : INFINITY, at});
  }

  __device__ __forceinline__ void share_across_warp() {
#pragma unroll
    for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
      offer({__shfl_xor_sync(kWholeWarp, value, distance),
             __shfl_xor_sync(kWholeWarp, column, distance)});
    }
  }
};

template <class T>
__global__ void __launch_bounds__(kMostWarps* kWarpSize) pick_largest(const OnnxqGreedy op) {
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  const T* row = static_cast<const T*>(op.logits) + blockIdx.x * op.columns;
  const uint32_t columns = op.columns;
  const bool aligned = reinterpret_cast<uintptr_t>(row) % kChunkBytes == 0;
  const uint32_t runs = aligned ? columns / kRun : 0;
  Pick best = {-INFINITY, 0};
  for (uint32_t first = threadIdx.x; first < runs; first += kRunsInFlight * blockDim.x) {
    const auto column_of = [&](int i) { return kRun * lesser(first + i * blockDim.x, runs - 1); };
    Floats<kRun> values[kRunsInFlight];
#pragma unroll
    for (int i = 0; i < kRunsInFlight; ++i) values[i] = load_aligned<kRun>(row + column_of(i));
#pragma unroll
    for (int i = 0; i < kRunsInFlight; ++i) {
      bool all_less = true;
#pragma unroll
      for (int j = 0; j < kRun; ++j) all_less &= values[i].at[j] < best.value;
      if (all_less) continue;
#pragma unroll
      for (int j = 0; j < kRun; ++j) best.offer_value(values[i].at[j], column_of(i) + j);
    }
  }
  for (uint32_t column = runs * kRun + threadIdx.x; column < columns; column += blockDim.x) {
    best.offer_value(widen(ptx::load<T>(row + column)), column);
  }

  Pick* of_warps = reinterpret_cast<Pick*>(shared_at(0));
  best.share_across_warp();
  if (lane() == 0) ptx::store(of_warps + threadIdx.x / kWarpSize, best);
  __syncthreads();
  if (threadIdx.x >= kWarpSize) return;
  if (threadIdx.x < blockDim.x / kWarpSize) best.offer(ptx::load<Pick>(of_warps + lane()));
  best.share_across_warp();
  if (lane() == 0) {
    ptx::store(op.output + blockIdx.x, int64_t{fabsf(best.value) < INFINITY ? best.column : -1});
  }
}

}  // namespace

void greedy(const OnnxqGreedy& op, const Launch& on) {
  const int warps = std::min<int64_t>(ceil_div(op.columns, kWarpSize * kRun), kMostWarps);
  const Geometry geometry = {op.rows, warps * kWarpSize, kMostWarps * sizeof(Pick), 1,
                             Start::kEarlyMakingRoom};
  with_type(op.type, [&](auto element) {
    launch("the greedy pick", pick_largest<decltype(element)>, geometry, on.stream, op);
  });
}

}  // namespace onnxq::cuda

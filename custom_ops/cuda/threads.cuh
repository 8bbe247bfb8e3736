// A thread's place in its warp, and values combined across lanes.
#pragma once

#include "../common/layout.h"
#include "ptx.cuh"

namespace onnxq::cuda {

constexpr int kWarpSize = 32;
constexpr uint32_t kWholeWarp = 0xFFFFFFFF;
constexpr int kChunkBytes = 16;  // the widest access

__device__ __forceinline__ int lane() { return threadIdx.x % kWarpSize; }

// The shuffle tells the compiler that all lanes agree, and so take the same branches.
__device__ __forceinline__ int uniform_warp() {
  return __shfl_sync(kWholeWarp, static_cast<int>(threadIdx.x / kWarpSize), 0);
}

__device__ __forceinline__ uint8_t* shared_at(uint32_t offset) {
  return ptx::shared_memory() + offset;
}

template <class Number>
__device__ __forceinline__ Number lesser(Number a, Number b) {
  return a < b ? a : b;
}

template <class Number>
__device__ __forceinline__ Number greater(Number a, Number b) {
  return a > b ? a : b;
}

struct Sum {
  template <class Number>
  __device__ __forceinline__ Number operator()(Number a, Number b) const {
    return a + b;
  }
};

// By their bits, so that a NaN is larger than any number.
struct LargerMagnitude {
  __device__ __forceinline__ float operator()(float a, float b) const {
    return float_from_bits(greater(bits_of_float(a) & 0x7FFFFFFF, bits_of_float(b) & 0x7FFFFFFF));
  }
};

// Every lane gets the result for its group of kLanes neighbours.
template <int kLanes = kWarpSize, class Number, class Combine>
__device__ __forceinline__ Number combine_lanes(Number value, Combine combine) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(kWholeWarp, value, distance));
  }
  return value;
}

// The same for the first `warps` of the block, where 0 changes no result. `scratch` is a float for
// each warp, which the next call must not use again. A barrier goes between the first two of these.
template <class Combine>
__device__ __forceinline__ void leave_in_scratch(float value, Combine combine, float* scratch) {
  value = combine_lanes(value, combine);
  if (lane() == 0) ptx::store(scratch + threadIdx.x / kWarpSize, value);
}

template <class Combine>
__device__ __forceinline__ float combine_scratch(Combine combine, int warps, const float* scratch) {
  return combine_lanes(lane() < warps ? ptx::load<float>(scratch + lane()) : 0.0f, combine);
}

template <class Combine>
__device__ __forceinline__ float combine_warps(float value, Combine combine, int warps,
                                               float* scratch) {
  leave_in_scratch(value, combine, scratch);
  ptx::sync_threads<1>(warps * kWarpSize);
  return combine_scratch(combine, warps, scratch);
}

}  // namespace onnxq::cuda

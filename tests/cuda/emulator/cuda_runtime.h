// Stands in for the toolkit's header: as much of the CUDA language and runtime as the kernels use.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <functional>

#include "simt.h"

#define CUDART_VERSION 13000

#define __global__
#define __device__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __grid_constant__

struct alignas(8) uint2 {
  uint32_t x, y;
};
struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};
struct alignas(8) float2 {
  float x, y;
};
struct alignas(16) float4 {
  float x, y, z, w;
};

using dim3 = simt::Dimensions;
inline const dim3& threadIdx = simt::position.thread;
inline const dim3& blockIdx = simt::position.block;
inline const dim3& blockDim = simt::position.block_size;
inline const dim3& gridDim = simt::position.grid_size;

inline void __syncthreads(simt::Line line = {}) {
  if (!simt::is_omitted(line)) simt::block_barrier(0, blockDim.x);
}

inline void __syncwarp(simt::Line line = {}) {
  if (!simt::is_omitted(line)) simt::warp_barrier();
}

namespace simt {
uint32_t shuffle(uint32_t mask, uint32_t value, int source_lane);
}

template <class Value>
Value __shfl_sync(uint32_t mask, Value value, int lane, int width = simt::kWarpSize) {
  const int source = threadIdx.x % simt::kWarpSize / width * width + lane % width;
  return __builtin_bit_cast(Value,
                            simt::shuffle(mask, __builtin_bit_cast(uint32_t, value), source));
}

template <class Value>
Value __shfl_xor_sync(uint32_t mask, Value value, int lane_mask) {
  return __shfl_sync(mask, value, threadIdx.x ^ lane_mask);
}

uint32_t __ballot_sync(uint32_t mask, bool vote);

inline int __popc(uint32_t bits) { return __builtin_popcount(bits); }
inline float rsqrtf(float value) { return 1 / std::sqrt(value); }

enum cudaError_t { cudaSuccess, cudaErrorLaunchFailure };
enum cudaDeviceAttr {
  cudaDevAttrMultiProcessorCount,
  cudaDevAttrMaxSharedMemoryPerBlockOptin,
  cudaDevAttrMaxSharedMemoryPerMultiprocessor,
  cudaDevAttrComputeCapabilityMajor,
  cudaDevAttrComputeCapabilityMinor,
};
enum cudaFuncAttribute {
  cudaFuncAttributeMaxDynamicSharedMemorySize,
  cudaFuncAttributePreferredSharedMemoryCarveout,
};
enum cudaLaunchAttributeID {
  cudaLaunchAttributeProgrammaticStreamSerialization,
  cudaLaunchAttributeClusterDimension,
};
enum cudaDriverEntryPointQueryResult {};
enum { cudaEnableDefault };
using cudaStream_t = struct CUstream_st*;

struct cudaFuncAttributes {
  int ptxVersion;
  int maxThreadsPerBlock;
};

struct cudaLaunchAttribute {
  cudaLaunchAttributeID id;
  struct {
    int programmaticStreamSerializationAllowed;
    dim3 clusterDim;
  } val;
};

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
  cudaLaunchAttribute* attrs;
  unsigned numAttrs;
};

const char* cudaGetErrorString(cudaError_t error);
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaGetDevice(int* device);
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device);
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* kernel);
cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute attribute, int value);
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned version,
                                             uint64_t flags,
                                             cudaDriverEntryPointQueryResult* found);

namespace simt {
cudaError_t launch(const cudaLaunchConfig_t& config, const void* kernel,
                   const std::function<void()>& thread);
}

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
  return simt::launch(*config, reinterpret_cast<const void*>(kernel),
                      [&] { kernel(arguments...); });
}

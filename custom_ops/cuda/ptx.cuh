// Every instruction that C++ cannot spell, each behind a thin wrapper. The emulator in
// tests/cuda/emulator supplies the same functions for the host, so this is the only device code
// that its tests do not run.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <type_traits>

namespace onnxq::cuda {

// Plain bits: the toolkit's own 16-bit types would bring inline PTX of their own.
struct Float16 {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

// Two 16-bit floats in a register, the first in the low half.
using Pair = uint32_t;

// A lane's share of the operands of mma.m16n8k16, with r = lane / 4 and c = 2 (lane % 4).
struct FragmentA {
  Pair pairs[4];  // from [r][c], [r + 8][c], [r][c + 8] and [r + 8][c + 8]
};
struct FragmentB {
  Pair pairs[2];  // down from [c][r] and [c + 8][r]
};
struct FragmentC {
  float values[4];  // [r][c], [r][c + 1], [r + 8][c] and [r + 8][c + 1]
};

}  // namespace onnxq::cuda

#ifdef ONNXQ_EMULATED
#include "emulated_ptx.h"
#else

// Older targets compile the tensor-core kernels empty, and never launch them.
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 800
#define ONNXQ_TENSOR_CORES
#endif

namespace onnxq::cuda::ptx {

__device__ __forceinline__ uint8_t* shared_memory() {
  extern __shared__ __align__(1024) uint8_t dynamic_shared_memory[];
  return dynamic_shared_memory;
}

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// One access of the whole of V, which must be aligned to its size.
template <class V>
__device__ __forceinline__ V load(const void* source) {
  return *static_cast<const V*>(source);
}

template <class V>
__device__ __forceinline__ void store(void* destination, V value) {
  *static_cast<V*>(destination) = value;
}

// Byte i of the result is byte (nibble i of `selector`) of the eight in `low` and `high`.
__device__ __forceinline__ uint32_t permute(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
  return result;
}

// (value & mask) | bits. Given two constants, the compiler would spend two instructions.
__device__ __forceinline__ uint32_t and_or(uint32_t value, uint32_t mask, uint32_t bits) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(result) : "r"(value), "r"(mask), "r"(bits));
  return result;
}

__device__ __forceinline__ float widen_float16(uint16_t bits) {
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(bits));
  return result;
}

__device__ __forceinline__ uint16_t narrow_to_float16(float value) {
  uint16_t result;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result) : "f"(value));
  return result;
}

// A kernel may be launched before the one ahead of it has ended: see Start in launch.cuh.
__device__ __forceinline__ void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ __forceinline__ void prefetch(const void* source) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(source)));
}

#ifdef ONNXQ_TENSOR_CORES

template <class T>
__device__ __forceinline__ Pair add(Pair a, Pair b) {
  Pair result;
  if constexpr (std::is_same_v<T, Float16>) {
    asm("add.rn.f16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
  } else {  // sm_80 has no add.bf16x2
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(0x3F803F80), "r"(b));
  }
  return result;
}

__device__ __forceinline__ Pair multiply_float16(Pair a, Pair b) {
  Pair result;
  asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
  return result;
}

// Starts a copy of 16 bytes from global to shared memory, past L1. Unless `present`, it reads
// nothing and writes zeros.
__device__ __forceinline__ void copy_async(void* destination, const void* source,
                                           bool present = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(destination)),
               "l"(__cvta_generic_to_global(source)), "r"(present ? 16 : 0)
               : "memory");
}

__device__ __forceinline__ void commit_copies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits for this thread's committed groups of copies, but for the newest kPending.
template <int kPending>
__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Lane 8j + r names row r, of 16 bytes, of matrix j. Lane 4r + q gets word q of each row r.
__device__ __forceinline__ uint4 load_matrices(const void* row) {
  uint4 words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "r"(shared_address(row))
               : "memory");
  return words;
}

#define ONNXQ_MMA(type)                                                                     \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                       \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"       \
               : "+f"(c.values[0]), "+f"(c.values[1]), "+f"(c.values[2]), "+f"(c.values[3]) \
               : "r"(a.pairs[0]), "r"(a.pairs[1]), "r"(a.pairs[2]), "r"(a.pairs[3]),        \
                 "r"(b.pairs[0]), "r"(b.pairs[1]))

// c [16 x 8] += a [16 x 16] times b [16 x 8], across the warp.
template <class T>
__device__ __forceinline__ void mma(const FragmentA& a, const FragmentB& b, FragmentC& c) {
  if constexpr (std::is_same_v<T, Float16>) {
    ONNXQ_MMA("f16");
  } else {
    ONNXQ_MMA("bf16");
  }
}

#undef ONNXQ_MMA

#endif  // ONNXQ_TENSOR_CORES

}  // namespace onnxq::cuda::ptx

#endif  // ONNXQ_EMULATED

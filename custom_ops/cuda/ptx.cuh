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
// Only the target sm_90a has wgmma.
#if !defined(__CUDA_ARCH__) || defined(__CUDA_ARCH_FEAT_SM90_ALL)
#define ONNXQ_WARP_GROUPS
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

// Hides where a value came from. Otherwise the compiler would rather work out a lane's address
// again at each use than keep it in a register, which doubles the instructions of an inner loop.
__device__ __forceinline__ uint32_t opaque(uint32_t value) {
  asm("" : "+r"(value));
  return value;
}

__device__ __forceinline__ const uint8_t* opaque(const uint8_t* pointer) {
  asm("" : "+l"(pointer));
  return pointer;
}

// Loads from global memory if `wanted`, and otherwise leaves `value` as it is. There is no branch,
// after which the compiler might move the value, and so wait for it.
template <class Stored>
__device__ __forceinline__ void load_if(bool wanted, uint32_t& value, const void* source) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.u%3 %0, [%1]; }"
               : "+r"(value)
               : "l"(source), "r"(int{wanted}), "n"(8 * sizeof(Stored)));
}

__device__ __forceinline__ void load_if(bool wanted, uint4& value, const void* source) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.v4.u32 {%0, %1, %2, %3}, [%4]; }"
               : "+r"(value.x), "+r"(value.y), "+r"(value.z), "+r"(value.w)
               : "l"(source), "r"(int{wanted}));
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

// If `wanted`, starts a copy of 16 bytes from global to shared memory, past L1. With `blank` it
// reads nothing and writes zeros.
__device__ __forceinline__ void copy_async_if(bool wanted, void* destination, const void* source,
                                              bool blank = false) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %3, 0; @p cp.async.cg.shared.global [%0], [%1], 16, %2; }" ::
          "r"(shared_address(destination)),
      "l"(source), "r"(blank ? 0 : 16), "r"(int{wanted})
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

#ifdef ONNXQ_WARP_GROUPS

// Lets wgmma see what this thread wrote to shared memory. A block barrier must follow.
__device__ __forceinline__ void publish_to_wgmma() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// These stop the compiler from moving a register's ordinary uses across a wgmma's fence or wait.
__device__ __forceinline__ void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
__device__ __forceinline__ void pin(Pair& value) { asm volatile("" : "+r"(value)::"memory"); }

// Must come between ordinary writes of registers and a wgmma that uses them.
__device__ __forceinline__ void begin_wgmmas() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

#define ONNXQ_SUMS(i) \
  "+f"(c[i].values[0]), "+f"(c[i].values[1]), "+f"(c[i].values[2]), "+f"(c[i].values[3])

// Starts c [64 x 128] += a [64 x 16] times the transpose of b [128 x 16] in float16, across four
// warps. Each holds 16 rows, as for mma. No operand may be touched until wait_for_wgmmas.
__device__ __forceinline__ void wgmma(const FragmentA& a, uint64_t b, FragmentC (&c)[16]) {
  asm volatile(
      "{ .reg .pred accumulate; setp.ne.b32 accumulate, 1, 0;"
      "wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 {"
      "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
      "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, "
      "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, "
      "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63}, "
      "{%64, %65, %66, %67}, %68, accumulate, 1, 1, 0; }"
      : ONNXQ_SUMS(0), ONNXQ_SUMS(1), ONNXQ_SUMS(2), ONNXQ_SUMS(3), ONNXQ_SUMS(4), ONNXQ_SUMS(5),
        ONNXQ_SUMS(6), ONNXQ_SUMS(7), ONNXQ_SUMS(8), ONNXQ_SUMS(9), ONNXQ_SUMS(10), ONNXQ_SUMS(11),
        ONNXQ_SUMS(12), ONNXQ_SUMS(13), ONNXQ_SUMS(14), ONNXQ_SUMS(15)
      : "r"(a.pairs[0]), "r"(a.pairs[1]), "r"(a.pairs[2]), "r"(a.pairs[3]), "l"(b));
}

#undef ONNXQ_SUMS

__device__ __forceinline__ void commit_wgmmas() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kPending>
__device__ __forceinline__ void wait_for_wgmmas() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

#endif  // ONNXQ_WARP_GROUPS

}  // namespace onnxq::cuda::ptx

#endif  // ONNXQ_EMULATED

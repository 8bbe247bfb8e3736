// The instructions that C++ cannot spell, each behind a thin wrapper; ptx_mma.cuh and
// ptx_hopper.cuh have the rest. The emulator in tests/cuda/emulator supplies the same functions for
// the host, so these three files are the only device code that its tests do not run.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <type_traits>

// The first CUDART_VERSION that knows sm_100 and sm_120.
#define ONNXQ_BLACKWELL_TOOLKIT 12080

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

// A lane's share of the operands of mma.m16n8k16, with r = lane / 4 and c = 2 (lane % 4). In
// mma.m16n8k8, each Pair of A and B is one float instead.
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

// A target compiles empty the kernels that need more than it has, and never launches them.
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 800
#define ONNXQ_TENSOR_CORES
#endif
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 900
#define ONNXQ_CLUSTERS  // and mbarriers, and bulk copies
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

// A function that is not inlined cannot tell, and each of its loads would find out for itself.
__device__ __forceinline__ const uint8_t* in_global_memory(const uint8_t* pointer) {
  __builtin_assume(__isGlobal(pointer));
  return pointer;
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

// sum + the dot product of four unsigned bytes and four signed ones.
__device__ __forceinline__ int32_t dot_bytes(uint32_t codes, uint32_t values, int32_t sum) {
  asm("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(codes), "r"(values));
  return sum;
}

// Within two units in the last place.
__device__ __forceinline__ float power_of_two(float exponent) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(exponent));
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

// Once every block has called this, the next kernel may start, and run as far as its own wait.
__device__ __forceinline__ void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Reads what an earlier kernel may still be writing, so the result is good only as a hint.
__device__ __forceinline__ int32_t peek(const int32_t* source) {
  int32_t value;
  asm volatile("ld.relaxed.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(source));
  return value;
}

// A barrier for some of a block's warps. __syncthreads has the number 0.
template <int kNumber>
__device__ __forceinline__ void sync_threads(int count) {
  asm volatile("bar.sync %0, %1;" ::"n"(kNumber), "r"(count) : "memory");
}

__device__ __forceinline__ void prefetch(const void* source) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(source)));
}

// If `wanted`, starts a copy of 16 bytes from global to shared memory, past L1. With `blank` it
// reads nothing and writes zeros. On sm_75 the copy is done at once.
__device__ __forceinline__ void copy_async_if(bool wanted, void* destination, const void* source,
                                              bool blank = false) {
#ifdef ONNXQ_TENSOR_CORES
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %3, 0; @p cp.async.cg.shared.global [%0], [%1], 16, %2; }" ::
          "r"(shared_address(destination)),
      "l"(source), "r"(blank ? 0 : 16), "r"(int{wanted})
      : "memory");
#else
  uint4 bytes = {};
  load_if(wanted && !blank, bytes, source);
  if (wanted) store(destination, bytes);
#endif
}

__device__ __forceinline__ void commit_copies() {
#ifdef ONNXQ_TENSOR_CORES
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for this thread's committed groups of copies, but for the newest kPending.
template <int kPending>
__device__ __forceinline__ void wait_for_copies() {
#ifdef ONNXQ_TENSOR_CORES
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
#endif
}

template <class T>
__device__ __forceinline__ Pair narrow_pair(float low, float high) {
#ifdef ONNXQ_TENSOR_CORES
  Pair result;
  if constexpr (std::is_same_v<T, Float16>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(result) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(result) : "f"(high), "f"(low));
  }
  return result;
#else
  const auto narrow = [](float value) -> Pair {
    if (std::is_same_v<T, Float16>) return narrow_to_float16(value);
    const uint32_t bits = __float_as_uint(value);
    return value != value ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  };
  return narrow(low) | narrow(high) << 16;
#endif
}

// One half of a pair, twice. As an operand of add or multiply_float16 this costs no instruction.
template <int kHalf>
__device__ __forceinline__ Pair repeat_half(Pair pair) {
  uint16_t halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(pair));
  asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(halves[kHalf]));
  return pair;
}

#ifdef ONNXQ_TENSOR_CORES

__device__ __forceinline__ void copy_word_async_if(bool wanted, void* destination,
                                                   const void* source) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.ca.shared.global [%0], [%1], 4; }" ::"r"(
          shared_address(destination)),
      "l"(source), "r"(int{wanted})
      : "memory");
}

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

#endif  // ONNXQ_TENSOR_CORES

}  // namespace onnxq::cuda::ptx

#endif  // ONNXQ_EMULATED

// The tensor-core instructions that one warp issues. See ptx.cuh.
#pragma once

#include "ptx.cuh"

#ifndef ONNXQ_EMULATED

namespace onnxq::cuda::ptx {

// Lane 8j + r names row r, of 16 bytes, of matrix j. Lane 4r + q gets word q of each row r.
__device__ __forceinline__ uint4 load_matrices(const void* row) {
  uint4 words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "r"(shared_address(row))
               : "memory");
  return words;
}

// The same, with each matrix of 16-bit elements transposed.
__device__ __forceinline__ uint4 load_transposed_matrices(const void* row) {
  uint4 words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "r"(shared_address(row))
               : "memory");
  return words;
}

#ifdef ONNXQ_TENSOR_CORES

// The instruction itself would drop the bits that it has no room for.
__device__ __forceinline__ uint32_t round_to_tf32(uint32_t bits) {
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
  return bits;
}

#define ONNXQ_MMA(shape, type, operand)                                                        \
  asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type                         \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"          \
               : "+f"(c.values[0]), "+f"(c.values[1]), "+f"(c.values[2]), "+f"(c.values[3])    \
               : "r"(operand(a.pairs[0])), "r"(operand(a.pairs[1])), "r"(operand(a.pairs[2])), \
                 "r"(operand(a.pairs[3])), "r"(operand(b.pairs[0])), "r"(operand(b.pairs[1])))

// c [16 x 8] += a [16 x 32 bytes] times b [32 bytes x 8], across the warp. A float is rounded to 11
// significant bits.
template <class T>
__device__ __forceinline__ void mma(const FragmentA& a, const FragmentB& b, FragmentC& c) {
  if constexpr (std::is_same_v<T, Float16>) {
    ONNXQ_MMA("m16n8k16", "f16", Pair);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    ONNXQ_MMA("m16n8k16", "bf16", Pair);
  } else {
    ONNXQ_MMA("m16n8k8", "tf32", round_to_tf32);
  }
}

#undef ONNXQ_MMA

#else  // sm_75 has half of the float16 instruction, and neither of the others.

// Adds the products of one float from each lane of a row of a, and of a column of b.
static __device__ __noinline__ FragmentC multiply_by_shuffles(uint32_t upper, uint32_t lower,
                                                              uint32_t b, FragmentC c) {
  const int row = threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2;
  const auto from = [](uint32_t bits, int lane) {
    return __uint_as_float(__shfl_sync(0xFFFFFFFF, bits, lane));
  };
#pragma unroll
  for (int k = 0; k < 4; ++k) {
    const float rows[2] = {from(upper, 4 * row + k), from(lower, 4 * row + k)};
    const float columns[2] = {from(b, 4 * column + k), from(b, 4 * column + 4 + k)};
#pragma unroll
    for (int i = 0; i < 4; ++i) c.values[i] += rows[i / 2] * columns[i % 2];
  }
  return c;
}

template <class T>
__device__ __forceinline__ void mma(const FragmentA& a, const FragmentB& b, FragmentC& c) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const Pair upper = a.pairs[2 * half], lower = a.pairs[2 * half + 1], column = b.pairs[half];
    if constexpr (std::is_same_v<T, Float16>) {
      asm volatile(
          "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, "
          "{%0, %1, %2, %3};"
          : "+f"(c.values[0]), "+f"(c.values[1]), "+f"(c.values[2]), "+f"(c.values[3])
          : "r"(upper), "r"(lower), "r"(column));
    } else if constexpr (std::is_same_v<T, BFloat16>) {
      constexpr uint32_t kHigh = 0xFFFF0000;
      c = multiply_by_shuffles(upper << 16, lower << 16, column << 16, c);
      c = multiply_by_shuffles(upper & kHigh, lower & kHigh, column & kHigh, c);
    } else {
      c = multiply_by_shuffles(upper, lower, column, c);
    }
  }
}

#endif  // ONNXQ_TENSOR_CORES

}  // namespace onnxq::cuda::ptx

#endif  // ONNXQ_EMULATED

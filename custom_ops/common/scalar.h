// Scalar building blocks that give the same bits on the host and on a CUDA device.
//
// Host code that includes this must be compiled with -ffp-contract=off. The functions in this
// folder avoid branches and library calls, so that a host compiler can vectorize loops over them.
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

// Static, so that a copy compiled for a wide instruction set is never linked in for a narrow one.
#ifdef __CUDACC__
#define ONNXQ_SHARED static __host__ __device__ __forceinline__
#else
#define ONNXQ_SHARED static inline __attribute__((always_inline))
#endif

namespace onnxq {

// One IEEE operation each. nvcc would otherwise fuse a product into the sum that follows it.
#ifdef __CUDA_ARCH__
ONNXQ_SHARED float exact_add(float a, float b) { return __fadd_rn(a, b); }
ONNXQ_SHARED float exact_multiply(float a, float b) { return __fmul_rn(a, b); }
ONNXQ_SHARED float exact_divide(float a, float b) { return __fdiv_rn(a, b); }
#else
ONNXQ_SHARED float exact_add(float a, float b) { return a + b; }
ONNXQ_SHARED float exact_multiply(float a, float b) { return a * b; }
ONNXQ_SHARED float exact_divide(float a, float b) { return a / b; }
#endif

ONNXQ_SHARED uint32_t bits_of_float(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

ONNXQ_SHARED float float_from_bits(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

// Unlike fminf and fmaxf, this lets a NaN through.
ONNXQ_SHARED float clamp_keeping_nan(float value, float low, float high) {
  const float raised = value < low ? low : value;
  return raised > high ? high : raised;
}

}  // namespace onnxq

// The activation functions of a matmul. Their error is a few units in the last place of float32;
// gelu's is within 1e-6 of its argument.
#pragma once

#include "onnxq.h"
#include "scalar.h"

namespace onnxq {

// a * b + c, fused where that is the faster way.
ONNXQ_SHARED float fast_multiply_add(float a, float b, float c) {
#if defined(__CUDA_ARCH__) || defined(__FMA__) || defined(__ARM_FEATURE_FMA)
  return fmaf(a, b, c);
#else
  return a * b + c;
#endif
}

// On the host a NaN is lost; each gate keeps it through its other factor.
ONNXQ_SHARED float exponential(float x) {
#ifdef __CUDA_ARCH__
  return expf(x);
#else
  // Clamps x to [-88, 89], where 2^n below is 0 and infinity. Done on the bits, this compiles to
  // two instructions: positive floats order as signed integers, negative ones as unsigned.
  const int32_t high = bits_of_float(89.0f), given = bits_of_float(x);
  const uint32_t low = bits_of_float(-88.0f), lowered = given < high ? given : high;
  x = float_from_bits(lowered < low ? lowered : low);

  // e^x = 2^n e^r with |r| <= ln(2) / 2.
  constexpr float kRoundingShift = 12582912.0f;  // 1.5 * 2^23: n lands in the low mantissa bits
  const float shifted = fast_multiply_add(x, 1.44269504f, kRoundingShift);
  const float n = shifted - kRoundingShift;
  const float r = fast_multiply_add(n, 2.12194440e-4f, fast_multiply_add(n, -0.693359375f, x));
  // Taylor's series, in pairs of terms that need not wait for each other.
  const float r2 = r * r;
  const float last = fast_multiply_add(r2, 1.0f / 720, fast_multiply_add(r, 1.0f / 120, 1.0f / 24));
  const float middle = fast_multiply_add(r2, last, fast_multiply_add(r, 1.0f / 6, 0.5f));
  return fast_multiply_add(r2, middle, 1.0f + r) *
         float_from_bits((bits_of_float(shifted) + 127) << 23);
#endif
}

ONNXQ_SHARED float silu(float x) { return x / (1.0f + exponential(-x)); }

// Keeps a NaN.
ONNXQ_SHARED float relu(float x) { return x < 0.0f ? 0.0f : x; }

ONNXQ_SHARED float gelu(float x) {
  // erfc(|x| / sqrt(2)) = 1 / p^16, by formula 7.1.28 of Abramowitz and Stegun.
  const float size = fabsf(x), square = x * x;
  const float last = fast_multiply_add(size, 5.38297500e-06f, 4.88906356e-05f);
  const float middle = fast_multiply_add(size, 3.80035750e-05f, 3.27762632e-03f);
  const float first = fast_multiply_add(size, 2.11410061e-02f, 4.98673470e-02f);
  const float slope = fast_multiply_add(square, fast_multiply_add(square, last, middle), first);
  const float p = fast_multiply_add(size, slope, 1.0f), p2 = p * p, p4 = p2 * p2, p8 = p4 * p4;
  return fast_multiply_add(size / (p8 * p8), -0.5f, relu(x));
}

// (1 + tanh(u)) / 2 is the logistic function of 2u.
ONNXQ_SHARED float gelu_tanh(float x) {
  return x / (1.0f + exponential(-1.59576912f * x * (1.0f + 0.044715f * x * x)));
}

ONNXQ_SHARED float apply_gate(OnnxqGate gate, float x) {
  if (gate == ONNXQ_GATE_RELU) return relu(x);
  if (gate == ONNXQ_GATE_SILU) return silu(x);
  if (gate == ONNXQ_GATE_GELU) return gelu(x);
  return gate == ONNXQ_GATE_GELU_TANH ? gelu_tanh(x) : x;
}

}  // namespace onnxq

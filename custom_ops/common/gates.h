// The activation functions of a gated matmul. Their error is a few units in the last place of
// float32 (of the argument, for gelu's negative tail).
#pragma once

#include "onnxq.h"
#include "scalar.h"

namespace onnxq {

ONNXQ_SHARED float exponential(float x) {
#ifdef __CUDA_ARCH__
  return expf(x);
#else
  // e^x = 2^n e^r with |r| <= ln(2) / 2. At the ends of the clamp, 2^n is 0 and infinity.
  constexpr float kRoundingShift = 12582912.0f;  // 1.5 * 2^23: n lands in the low mantissa bits
  x = clamp_keeping_nan(x, -88.0f, 89.0f);
  const float shifted = x * 1.44269504f + kRoundingShift;
  const float n = shifted - kRoundingShift;
  const float r = (x - n * 0.693359375f) + n * 2.12194440e-4f;  // ln(2) in two parts
  const float tail = 1.0f / 24 + r * (1.0f / 120 + r * (1.0f / 720));
  const float series = 1.0f + r * (1.0f + r * (0.5f + r * (1.0f / 6 + r * tail)));
  return series * float_from_bits((bits_of_float(shifted) + 127) << 23);
#endif
}

ONNXQ_SHARED float silu(float x) { return x / (1.0f + exponential(-x)); }

ONNXQ_SHARED float gelu(float x) {
  // erfc by formula 7.1.26 of Abramowitz and Stegun, which is within 1.5e-7.
  const float z = fabsf(x) * 0.70710678f;
  const float t = 1.0f / (1.0f + 0.3275911f * z);
  const float tail = 1.421413741f + t * (-1.453152027f + t * 1.061405429f);
  const float beyond =
      0.5f * t * (0.254829592f + t * (-0.284496736f + t * tail)) * exponential(-z * z);
  return x * (x < 0.0f ? beyond : 1.0f - beyond);
}

// (1 + tanh(u)) / 2 is the logistic function of 2u.
ONNXQ_SHARED float gelu_tanh(float x) {
  return x / (1.0f + exponential(-1.59576912f * x * (1.0f + 0.044715f * x * x)));
}

ONNXQ_SHARED float apply_gate(OnnxqGate gate, float x) {
  if (gate == ONNXQ_GATE_SILU) return silu(x);
  if (gate == ONNXQ_GATE_GELU) return gelu(x);
  return gate == ONNXQ_GATE_GELU_TANH ? gelu_tanh(x) : x;
}

}  // namespace onnxq

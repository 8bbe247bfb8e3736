// The arithmetic of an online softmax. A query keeps the largest score so far, and sums of
// e^(score - largest), which it scales down whenever the largest grows.
#pragma once

#include "vectors.h"

namespace onnxq::cpu {
namespace {

// Where the largest score starts. It is finite, so that a hidden score's weight is 0 and not NaN.
constexpr float kLowestScore = -__FLT_MAX__;
constexpr float kHiddenScore = -__builtin_inff();

// e^x for x <= 0, within 3e-7 of it near 0. It keeps a NaN, and is exactly 0 from -88 down.
ONNXQ_INLINE Floats decay(Floats x) {
  x = larger(splat(-88.0f), x);
  // 2^n 2^r with |r| <= 1/2. Adding 1.5 * 2^23 + 127 leaves the exponent field of 2^n in the low
  // bits.
  const Floats log2e = splat(1.44269504f), shift = splat(12583039.0f);
  const Floats shifted = multiply_add(x, log2e, shift);
  const Floats r = multiply_add(x, log2e, shift - shifted);
  Floats power = splat(0.00132647273f);
  // With the term above, the minimax polynomial for 2^r that is exact at 0.
  constexpr float kTerms[] = {0.00967151305f, 0.0555073375f, 0.240222421f, 0.693146978f, 1.0f};
  ONNXQ_UNROLL
  for (const float term : kTerms) power = multiply_add(power, r, splat(term));
  return power * reinterpret<Floats>(reinterpret<Words>(shifted) << 23);
}

ONNXQ_INLINE float decay(float x) { return decay(splat(x))[0]; }

ONNXQ_INLINE Floats hyperbolic_tangent(Floats x) {
  const Floats size = larger(x, -x), tail = decay(-2.0f * size);
  const Floats far = (1.0f - tail) / (1.0f + tail);
  // Near 0 that difference cancels, and Taylor's series serves.
  const Floats square = x * x;
  const Floats near = x + x * square * (-1.0f / 3 + square * (2.0f / 15 - square * (17.0f / 315)));
  return size < 0.25f ? near : x < 0.0f ? -far : far;
}

void cap_scores(Floats* scores, int vectors, float cap) {
  for (int i = 0; i < vectors; ++i) scores[i] = cap * hyperbolic_tangent(scores[i] / cap);
}

}  // namespace
}  // namespace onnxq::cpu

// The activation grids of QuantizeDequantize, step for step as docs/ops.md defines them.
//
//   const GridKind kind = grid_kind(op);
//   const Grid grid = fit_grid(kind, op.bits, smallest, largest);  // once for each group
//   y = round_to_grid(kind, grid, x, op.stochastic, noise);        // for each element
//
// Everything is inlined, so a constant `kind` and `stochastic` leave straight-line code.
#pragma once

#include "float8.h"
#include "onnxq.h"
#include "scalar.h"

namespace onnxq {

enum class GridKind {
  kSymmetric,
  kAsymmetric,
  kE4m3,
  kE5m2,
  kDeepSpeedSymmetric,
  kDeepSpeedAsymmetric,
};

struct Grid {
  float step;    // d; on DeepSpeed's symmetric grid, its inverse s
  float offset;  // z; on DeepSpeed's asymmetric grid, the minimum
  float lowest_code, highest_code;
};

ONNXQ_SHARED GridKind grid_kind(const OnnxqRound& op) {
  if (op.format == ONNXQ_FORMAT_E4M3) return GridKind::kE4m3;
  if (op.format == ONNXQ_FORMAT_E5M2) return GridKind::kE5m2;
  if (op.grid == ONNXQ_GRID_DEEPSPEED) {
    return op.asymmetric ? GridKind::kDeepSpeedAsymmetric : GridKind::kDeepSpeedSymmetric;
  }
  return op.asymmetric ? GridKind::kAsymmetric : GridKind::kSymmetric;
}

ONNXQ_SHARED float nonzero_step(float range, float intervals) {
  const float step = exact_divide(range, intervals);
  return step == 0.0f ? 1.0f : step;
}

// The grid of a group, from its true minimum and maximum (not yet widened to hold 0).
ONNXQ_SHARED Grid fit_grid(GridKind kind, int bits, float smallest, float largest) {
  constexpr float kDeepSpeedEpsilon = 1e-5f;
  const float absmax = fabsf(smallest) > fabsf(largest) ? fabsf(smallest) : fabsf(largest);
  if (kind == GridKind::kE4m3) return {nonzero_step(absmax, kLargestE4m3), 0.0f, 0.0f, 0.0f};
  if (kind == GridKind::kE5m2) return {nonzero_step(absmax, kLargestE5m2), 0.0f, 0.0f, 0.0f};

  const float levels = static_cast<float>(1 << bits);
  const float half = 0.5f * levels;
  if (kind == GridKind::kSymmetric) {
    return {nonzero_step(absmax, half - 1.0f), 0.0f, 1.0f - half, half - 1.0f};
  }
  if (kind == GridKind::kAsymmetric) {
    const float low = smallest < 0.0f ? smallest : 0.0f;
    const float high = largest > 0.0f ? largest : 0.0f;
    const float step = nonzero_step(exact_add(high, -low), levels - 1.0f);
    return {step, rintf(exact_divide(-low, step)), 0.0f, levels - 1.0f};
  }
  if (kind == GridKind::kDeepSpeedSymmetric) {
    const float range = exact_add(exact_multiply(2.0f, absmax), kDeepSpeedEpsilon);
    return {exact_divide(levels, range), 0.0f, -half, half - 1.0f};
  }
  const float range = exact_add(exact_add(largest, -smallest), kDeepSpeedEpsilon);
  return {exact_divide(range, levels), smallest, 0.0f, levels - 1.0f};
}

ONNXQ_SHARED float round_stochastically(float value, float noise) {
  const float below = floorf(value);
  return exact_add(below, noise < exact_add(value, -below) ? 1.0f : 0.0f);
}

ONNXQ_SHARED float clamp_code(const Grid& grid, float code) {
  return clamp_keeping_nan(code, grid.lowest_code, grid.highest_code);
}

// `noise` is read only if `stochastic`.
ONNXQ_SHARED float round_to_grid(GridKind kind, const Grid& grid, float x, bool stochastic,
                                 float noise) {
  if (kind == GridKind::kDeepSpeedSymmetric) {
    const float scaled = exact_multiply(x, grid.step);
    const float code = stochastic ? round_stochastically(scaled, noise) : rintf(scaled);
    return exact_divide(clamp_code(grid, code), grid.step);
  }
  if (kind == GridKind::kDeepSpeedAsymmetric) {
    const float scaled = exact_divide(exact_add(x, -grid.offset), grid.step);
    const float code =
        stochastic ? round_stochastically(scaled, noise) : floorf(exact_add(scaled, 0.5f));
    return exact_add(exact_multiply(clamp_code(grid, code), grid.step), grid.offset);
  }
  const float scaled = exact_divide(x, grid.step);
  if (kind == GridKind::kE4m3) return exact_multiply(round_to_e4m3(scaled), grid.step);
  if (kind == GridKind::kE5m2) return exact_multiply(round_to_e5m2(scaled), grid.step);
  const float code = stochastic ? round_stochastically(scaled, noise) : rintf(scaled);
  if (kind == GridKind::kSymmetric) return exact_multiply(clamp_code(grid, code), grid.step);
  const float shifted = clamp_code(grid, exact_add(code, grid.offset));
  return exact_multiply(exact_add(shifted, -grid.offset), grid.step);
}

}  // namespace onnxq

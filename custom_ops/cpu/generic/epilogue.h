// From a task's float sums to the op's outputs: bias, then gate, residual or split.
#pragma once

#include "../../common/gates.h"
#include "elements.h"
#include "product.h"

namespace onnxq::cpu {
namespace {

// The part of the product that a task computes. Its sums are float[rows][kSpan].
struct Patch {
  int64_t first_row, first_column;
  int rows, columns;
};

ONNXQ_INLINE void add_to(float* __restrict sums, const float* __restrict values, int count) {
  for (int i = 0; i < count; ++i) sums[i] += values[i];
}

template <OnnxqGate kGate>
void gate_pairs(const float* __restrict sums, int pairs, float* __restrict gated) {
  for (int i = 0; i < pairs; ++i) gated[i] = apply_gate(kGate, sums[2 * i]) * sums[2 * i + 1];
}

void write_gated(const OnnxqMatMul& op, const Patch& patch, const float* sums) {
  const auto gate = op.gate == ONNXQ_GATE_SILU   ? gate_pairs<ONNXQ_GATE_SILU>
                    : op.gate == ONNXQ_GATE_GELU ? gate_pairs<ONNXQ_GATE_GELU>
                                                 : gate_pairs<ONNXQ_GATE_GELU_TANH>;
  float gated[kSpan / 2];
  for (int row = 0; row < patch.rows; ++row) {
    gate(sums + row * kSpan, patch.columns / 2, gated);
    write_floats(gated, patch.columns / 2, op.outputs[0], op.type,
                 (patch.first_row + row) * op.widths[0] + patch.first_column / 2);
  }
}

void write_split(const OnnxqMatMul& op, const Patch& patch, const float* sums) {
  int64_t start = 0;  // the first column of this output
  for (int i = 0; i < ONNXQ_MAX_OUTPUTS; start += op.widths[i++]) {
    const int64_t first = larger(start, patch.first_column);
    const int64_t count = smaller(start + op.widths[i], patch.first_column + patch.columns) - first;
    if (count <= 0) continue;
    for (int row = 0; row < patch.rows; ++row) {
      write_floats(sums + row * kSpan + (first - patch.first_column), count, op.outputs[i], op.type,
                   (patch.first_row + row) * op.widths[i] + (first - start));
    }
  }
}

void finish_patch(const OnnxqMatMul& op, const Patch& patch, float* sums) {
  float buffer[kSpan];
  if (op.bias) {
    const float* bias = view_floats(op.bias, op.type, patch.first_column, patch.columns, buffer);
    for (int row = 0; row < patch.rows; ++row) add_to(sums + row * kSpan, bias, patch.columns);
  }
  if (op.residual) {
    for (int row = 0; row < patch.rows; ++row) {
      const int64_t first = (patch.first_row + row) * op.weight.n + patch.first_column;
      add_to(sums + row * kSpan, view_floats(op.residual, op.type, first, patch.columns, buffer),
             patch.columns);
    }
  }
  if (op.gate == ONNXQ_GATE_NONE) {
    write_split(op, patch, sums);
  } else {
    write_gated(op, patch, sums);
  }
}

}  // namespace
}  // namespace onnxq::cpu

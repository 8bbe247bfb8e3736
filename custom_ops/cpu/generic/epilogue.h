// From a task's float sums to the op's outputs: bias, then activation, gate, residual or split.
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

// Leaves each row's results at its start. It takes whole vectors, whatever the patch's width.
template <OnnxqGate kGate>
void gate_pairs(const Patch& patch, float* sums) {
  for (int first = 0; 2 * first < patch.columns; first += kLanes) {
    for (float* row = sums; row != sums + patch.rows * kSpan; row += kSpan) {
      const float* pairs = row + 2 * first;
      float gated[kLanes];
      ONNXQ_NO_UNROLL
      for (int i = 0; i < kLanes; ++i)
        gated[i] = apply_gate(kGate, pairs[2 * i]) * pairs[2 * i + 1];
      store(row + first, load<Floats>(gated));
    }
  }
}

// It takes whole vectors, whatever the patch's width.
template <OnnxqGate kActivation>
void activate(const Patch& patch, float* sums) {
  const int count = round_up(patch.columns, kLanes);
  for (float* row = sums; row != sums + patch.rows * kSpan; row += kSpan) {
    for (int i = 0; i < count; ++i) row[i] = apply_gate(kActivation, row[i]);
  }
}

void write_gated(const OnnxqMatMul& op, const Patch& patch, float* sums) {
  const auto gate = op.gate == ONNXQ_GATE_SILU   ? gate_pairs<ONNXQ_GATE_SILU>
                    : op.gate == ONNXQ_GATE_GELU ? gate_pairs<ONNXQ_GATE_GELU>
                                                 : gate_pairs<ONNXQ_GATE_GELU_TANH>;
  gate(patch, sums);
  write_floats(sums, patch.columns / 2, op.outputs[0], op.type,
               patch.first_row * op.widths[0] + patch.first_column / 2,
               {patch.rows, kSpan, op.widths[0]});
}

void write_split(const OnnxqMatMul& op, const Patch& patch, const float* sums) {
  int64_t start = 0;  // the first column of this output
  for (int i = 0; i < ONNXQ_MAX_OUTPUTS; start += op.widths[i++]) {
    const int64_t first = larger(start, patch.first_column);
    const int64_t count = smaller(start + op.widths[i], patch.first_column + patch.columns) - first;
    if (count <= 0) continue;
    write_floats(sums + (first - patch.first_column), count, op.outputs[i], op.type,
                 patch.first_row * op.widths[i] + (first - start),
                 {patch.rows, kSpan, op.widths[i]});
  }
}

// A patch's rows are short and far apart, which no hardware prefetcher follows.
ONNXQ_INLINE void prefetch_patch(const OnnxqMatMul& op, const Patch& patch) {
  const int gated = op.gate != ONNXQ_GATE_NONE, bytes = type_bytes(op.type);
  const int64_t column = patch.first_column >> gated, length = (patch.columns >> gated) * bytes;
  if (column >= op.widths[0]) return;
  for (int64_t row = patch.first_row; row < patch.first_row + patch.rows; ++row) {
    const int64_t offset = (row * op.widths[0] + column) * bytes;
    prefetch(address_of(op.outputs[0]) + offset, length);
    if (op.residual) prefetch(address_of(op.residual) + offset, length);
  }
}

void finish_patch(const OnnxqMatMul& op, OnnxqGate activation, const Patch& patch, float* sums) {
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
  if (activation == ONNXQ_GATE_RELU) activate<ONNXQ_GATE_RELU>(patch, sums);
  if (activation == ONNXQ_GATE_SILU) activate<ONNXQ_GATE_SILU>(patch, sums);
  if (activation == ONNXQ_GATE_GELU) activate<ONNXQ_GATE_GELU>(patch, sums);
  if (activation == ONNXQ_GATE_GELU_TANH) activate<ONNXQ_GATE_GELU_TANH>(patch, sums);
  if (op.gate == ONNXQ_GATE_NONE) {
    write_split(op, patch, sums);
  } else {
    write_gated(op, patch, sums);
  }
}

}  // namespace
}  // namespace onnxq::cpu

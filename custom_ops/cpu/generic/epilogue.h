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

template <OnnxqGate kKind>
struct GateKind {
  static constexpr OnnxqGate kGate = kKind;
};

// Calls use(GateKind<activation>).
template <class Use>
ONNXQ_INLINE auto with_activation(OnnxqGate activation, Use use) {
  if (activation == ONNXQ_GATE_RELU) return use(GateKind<ONNXQ_GATE_RELU>{});
  if (activation == ONNXQ_GATE_SILU) return use(GateKind<ONNXQ_GATE_SILU>{});
  if (activation == ONNXQ_GATE_GELU) return use(GateKind<ONNXQ_GATE_GELU>{});
  if (activation == ONNXQ_GATE_GELU_TANH) return use(GateKind<ONNXQ_GATE_GELU_TANH>{});
  return use(GateKind<ONNXQ_GATE_NONE>{});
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

void write_gated(const OnnxqQuantMatMul& op, const Patch& patch, float* sums) {
  const auto gate = op.gate == ONNXQ_GATE_SILU   ? gate_pairs<ONNXQ_GATE_SILU>
                    : op.gate == ONNXQ_GATE_GELU ? gate_pairs<ONNXQ_GATE_GELU>
                                                 : gate_pairs<ONNXQ_GATE_GELU_TANH>;
  gate(patch, sums);
  write_floats(sums, patch.columns / 2, op.outputs[0], op.type,
               patch.first_row * op.widths[0] + patch.first_column / 2,
               {patch.rows, kSpan, op.widths[0]});
}

void write_split(const OnnxqQuantMatMul& op, const Patch& patch, const float* sums) {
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

// Where a column of the product goes: which output, and which of its columns.
struct Place {
  int output;
  int64_t column;
};

ONNXQ_INLINE Place place_of(const OnnxqQuantMatMul& op, int64_t column) {
  Place place = {0, column >> (op.gate != ONNXQ_GATE_NONE)};
  while (place.output + 1 < ONNXQ_MAX_OUTPUTS && place.column >= op.widths[place.output]) {
    place.column -= op.widths[place.output++];
  }
  return place;
}

// A patch's rows are short and far apart, which no hardware prefetcher follows.
ONNXQ_INLINE void prefetch_patch(const OnnxqQuantMatMul& op, const Patch& patch) {
  const int gated = op.gate != ONNXQ_GATE_NONE, bytes = type_bytes(op.type);
  const Place place = place_of(op, patch.first_column);
  const int64_t stride = op.widths[place.output] * bytes, length = (patch.columns >> gated) * bytes;
  int64_t offset = patch.first_row * stride + place.column * bytes;
  for (int row = 0; row < patch.rows; ++row, offset += stride) {
    prefetch(address_of(op.outputs[place.output]) + offset, length);
    if (op.residual) prefetch(address_of(op.residual) + offset, length);
  }
}

// finish_patch in one pass, for whole vectors of one float32 output.
template <OnnxqGate kActivation>
void finish_vectors(const OnnxqQuantMatMul& op, const Patch& patch, const float* sums) {
  const Place place = place_of(op, patch.first_column);
  const int64_t stride = op.widths[place.output] * sizeof(float);
  const auto* bias = static_cast<const uint8_t*>(op.bias);
  const auto* residual = static_cast<const uint8_t*>(op.residual);
  auto* output = static_cast<uint8_t*>(op.outputs[place.output]);
  for (int i = 0, rows = patch.rows; i < patch.columns; i += kLanes) {
    const Floats shift =
        bias ? load<Floats>(bias + (patch.first_column + i) * sizeof(float)) : Floats{};
    int64_t offset = patch.first_row * stride + (place.column + i) * sizeof(float);
    for (int row = 0; row < rows; ++row, offset += stride) {
      Floats values = load<Floats>(sums + row * kSpan + i) + shift;
      if constexpr (kActivation != ONNXQ_GATE_NONE) {
        float lanes[kLanes];
        store(lanes, values);
        ONNXQ_NO_UNROLL
        for (int lane = 0; lane < kLanes; ++lane)
          lanes[lane] = apply_gate(kActivation, lanes[lane]);
        values = load<Floats>(lanes);
      } else if (residual) {
        values += load<Floats>(residual + offset);
      }
      store(output + offset, values);
    }
  }
}

using FinishTile = void (*)(const OnnxqQuantMatMul& op, const Patch& patch, const float* sums);

// What writes each tile of that width as soon as it is done, so that the stores overlap with the
// next tile's products. Null if the op needs finish_patch.
FinishTile tile_finisher(const OnnxqQuantMatMul& op, int width) {
  if (op.type != ONNXQ_FLOAT32 || op.gate != ONNXQ_GATE_NONE) return nullptr;
  for (const int64_t columns : op.widths) {
    if (columns % width != 0) return nullptr;
  }
  return with_activation(
      op.activation, [](auto kind) -> FinishTile { return finish_vectors<decltype(kind)::kGate>; });
}

void finish_patch(const OnnxqQuantMatMul& op, const Patch& patch, float* sums) {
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
  if (op.activation != ONNXQ_GATE_NONE) {
    with_activation(op.activation,
                    [&](auto kind) { activate<decltype(kind)::kGate>(patch, sums); });
  }
  if (op.gate == ONNXQ_GATE_NONE) {
    write_split(op, patch, sums);
  } else {
    write_gated(op, patch, sums);
  }
}

}  // namespace
}  // namespace onnxq::cpu

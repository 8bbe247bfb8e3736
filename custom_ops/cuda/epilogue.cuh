// From float32 sums to outputs: bias, then the residual, gate or split, and one rounding to T.
#pragma once

#include "../common/gates.h"
#include "product.cuh"

namespace onnxq::cuda {

// The sums of one token for four features, from a multiple of four.
constexpr int kQuad = 4;
using Quad = Floats<kQuad>;

// The tokens first, first + step and so on, `count` of them; those past M are skipped.
struct TokenSeries {
  int64_t first;
  int step, count;
};

template <class T>
struct OutputColumn {
  T* start;
  int64_t stride;
};

template <class T>
__device__ __forceinline__ OutputColumn<T> find_column(const OnnxqMatMul& op, int64_t column) {
  // Not a loop: indexing the parameter's arrays would copy them to the stack.
  if (column < op.widths[0]) return {static_cast<T*>(op.outputs[0]) + column, op.widths[0]};
  column -= op.widths[0];
  if (column < op.widths[1]) return {static_cast<T*>(op.outputs[1]) + column, op.widths[1]};
  return {static_cast<T*>(op.outputs[2]) + (column - op.widths[1]), op.widths[2]};
}

template <class T>
__device__ __forceinline__ void write_gated(const OnnxqMatMul& op, int64_t token, int64_t feature,
                                            const Quad& sums) {
  const Floats<2> gated = {
      {apply_gate(op.gate, sums.at[0]) * sums.at[1], apply_gate(op.gate, sums.at[2]) * sums.at[3]}};
  T* row = static_cast<T*>(op.outputs[0]) + token * op.widths[0];
  store_ragged(row + feature / 2, gated, op.widths[0] - feature / 2);
}

template <class T>
__device__ __forceinline__ void write_ragged(const OnnxqMatMul& op, int64_t token, int64_t feature,
                                             Quad sums) {
  const int64_t present = op.weight.n - feature;
  if (op.residual) {
    const T* residual = static_cast<const T*>(op.residual) + token * op.weight.n + feature;
    sums = sums + load_ragged<kQuad>(residual, present);
  }
#pragma unroll
  for (int i = 0; i < kQuad; ++i) {
    if (i >= present) break;
    const OutputColumn<T> column = find_column<T>(op, feature + i);
    ptx::store(column.start + token * column.stride, narrow<T>(sums.at[i]));
  }
}

// Writes the four features from `feature` for each of `tokens`, whose ith sums are sums_of(i).
// kBatch must divide their count; that many residuals are in flight at once.
template <class T, int kBatch, class Sums>
__device__ __forceinline__ void write_outputs(const Product& product, int64_t feature,
                                              const TokenSeries& tokens, Sums sums_of) {
  const OnnxqMatMul& op = product.op;
  if (feature >= op.weight.n) return;
  Quad bias = {};
  if (op.bias) {
    bias = load_ragged<kQuad>(static_cast<const T*>(op.bias) + feature, op.weight.n - feature);
  }
  if (op.gate != ONNXQ_GATE_NONE || !product.aligned_quads) {
#pragma unroll 1
    for (int i = 0; i < tokens.count; ++i) {
      const int64_t token = tokens.first + i * tokens.step;
      if (token >= op.m) return;
      const Quad sums = sums_of(i) + bias;
      if (op.gate != ONNXQ_GATE_NONE) {
        write_gated<T>(op, token, feature, sums);
      } else {
        write_ragged<T>(op, token, feature, sums);
      }
    }
    return;
  }

  const OutputColumn<T> column = find_column<T>(op, feature);
#pragma unroll 1
  for (int batch = 0; batch < tokens.count; batch += kBatch) {
    const int64_t first = tokens.first + batch * tokens.step;
    if (first >= op.m) return;
    Quad residuals[kBatch] = {};
    if (op.residual) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int64_t token = lesser(first + i * tokens.step, op.m - 1);
        residuals[i] =
            load_aligned<kQuad>(static_cast<const T*>(op.residual) + token * op.weight.n + feature);
      }
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int64_t token = first + i * tokens.step;
      if (token >= op.m) break;
      store_aligned(column.start + token * column.stride, sums_of(batch + i) + bias + residuals[i]);
    }
  }
}

// The same, unless K is split: then the sums go to the workspace, for add_splits to finish.
template <class T, int kBatch, class Sums>
__device__ __forceinline__ void write_sums(const Product& product, int64_t feature,
                                           const TokenSeries& tokens, Sums sums_of) {
  if (!product.partials) return write_outputs<T, kBatch>(product, feature, tokens, sums_of);
  if (feature >= product.weight.n) return;
  float* split = product.partials + blockIdx.y * product.op.m * product.partial_stride;
#pragma unroll 1
  for (int i = 0; i < tokens.count; ++i) {
    const int64_t token = tokens.first + i * tokens.step;
    if (token >= product.op.m) return;
    store_aligned(split + token * product.partial_stride + feature, sums_of(i));
  }
}

}  // namespace onnxq::cuda

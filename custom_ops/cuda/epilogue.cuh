// From float32 sums to outputs: bias, then the residual, activation, gate or split, and one
// rounding to T. It takes a quad at a time: one token's sums for four features, from a multiple of
// four.
#pragma once

#include "../common/gates.h"
#include "product.cuh"

namespace onnxq::cuda {

// The tokens first, first + step and so on, `count` of them; those past M are skipped.
struct TokenSeries {
  int64_t first;
  int step, count;
};

// Where a column of the product goes: output[token * width + column].
struct OutputColumn {
  void* output;
  int64_t width, column;
};

__device__ __forceinline__ OutputColumn find_column(const OnnxqQuantMatMul& op, int64_t column) {
  // Not a loop: indexing the parameter's arrays would copy them to the stack.
  if (column < op.widths[0]) return {op.outputs[0], op.widths[0], column};
  column -= op.widths[0];
  if (column < op.widths[1]) return {op.outputs[1], op.widths[1], column};
  return {op.outputs[2], op.widths[2], column - op.widths[1]};
}

__device__ __forceinline__ OutputColumn find_quad(const OnnxqQuantMatMul& op, int64_t feature) {
  return find_column(op, op.gate == ONNXQ_GATE_NONE ? feature : feature / 2);
}

// For a product with aligned_quads.
__device__ __forceinline__ void store_aligned_quad(const Product& product, const OutputColumn& to,
                                                   int64_t token, Quad values) {
  const OnnxqQuantMatMul& op = product.op;
  const int64_t index = token * to.width + to.column;
  // A turn applies the function to the even values and swaps them with the odd. So a gate takes one
  // turn and an activation two, and each kernel holds the functions' code once.
  if (const OnnxqGate function = product.nonlinearity; function != ONNXQ_GATE_NONE) {
#pragma unroll 1
    for (int turn = op.gate != ONNXQ_GATE_NONE; turn < 2; ++turn) {
      values = {{values.at[1], apply_gate(function, values.at[0]), values.at[3],
                 apply_gate(function, values.at[2])}};
    }
  }
  if (op.gate == ONNXQ_GATE_NONE) {
    store_aligned(to.output, index, op.type, values);
  } else {
    const Floats<2> gated = {{values.at[0] * values.at[1], values.at[2] * values.at[3]}};
    store_aligned(to.output, index, op.type, gated);
  }
}

__device__ __forceinline__ void store_ragged_quad(const Product& product, int64_t token,
                                                  int64_t feature, Quad values) {
  const OnnxqQuantMatMul& op = product.op;
  const int features_per_output = op.gate == ONNXQ_GATE_NONE ? 1 : 2;
  const int64_t end = lesser(feature + kQuad, op.weight.n);
#pragma unroll 1
  for (; feature < end; feature += features_per_output) {
    Floats<1> value = {{apply_gate(product.nonlinearity, values.at[0])}};
    if (op.gate == ONNXQ_GATE_NONE) {
      values = {{values.at[1], values.at[2], values.at[3]}};
    } else {
      value.at[0] *= values.at[1];
      values = {{values.at[2], values.at[3]}};
    }
    const OutputColumn to = find_quad(op, feature);
    store_aligned(to.output, token * to.width + to.column, op.type, value);
  }
}

__device__ __forceinline__ void store_quad(const Product& product, int64_t token, int64_t feature,
                                           const Quad& values) {
  if (product.aligned_quads) {
    store_aligned_quad(product, find_quad(product.op, feature), token, values);
  } else {
    store_ragged_quad(product, token, feature, values);
  }
}

// That row of the bias or the residual, or zeros if there is none.
__device__ __forceinline__ Quad load_addend(const OnnxqQuantMatMul& op, const void* addend,
                                            int64_t row, int64_t feature) {
  if (!addend) return {};
  return load_ragged<kQuad>(addend, row * op.weight.n + feature, op.type, op.weight.n - feature);
}

__device__ __forceinline__ float token_scale(const Product& product, int64_t token) {
  return product.token_scales ? ptx::load<float>(product.token_scales + token) : 1.0f;
}

// Writes the four features from `feature` for each of `tokens`, whose ith sums are sums_of(i).
// What kBatch tokens need is in flight at once.
template <int kBatch, class Sums>
__device__ __forceinline__ void write_outputs(const Product& product, int64_t feature,
                                              const TokenSeries& tokens, Sums sums_of) {
  const OnnxqQuantMatMul& op = product.op;
  if (feature >= op.weight.n) return;
  const Quad bias = load_addend(op, op.bias, 0, feature);
  const auto token_at = [&](int i) { return tokens.first + i * tokens.step; };
  const auto exists = [&](int i) { return i < tokens.count && token_at(i) < op.m; };
  if (!product.aligned_quads) {
#pragma unroll 1
    for (int i = 0; exists(i); ++i) {
      const Quad addend = bias + load_addend(op, op.residual, token_at(i), feature);
      const Quad sums = sums_of(i) * token_scale(product, token_at(i));
      store_ragged_quad(product, token_at(i), feature, sums + addend);
    }
    return;
  }

  const OutputColumn column = find_quad(op, feature);
#pragma unroll 1
  for (int first = 0; exists(first); first += kBatch) {
    Fetched<kQuad> residuals[kBatch] = {};
    Quad sums[kBatch];
    float scales[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int index = exists(first + i) ? first + i : first;
      const int64_t token = token_at(index);
      if (op.residual) {
        residuals[i] = fetch_aligned<kQuad>(op.residual, token * op.weight.n + feature, op.type);
      }
      scales[i] = token_scale(product, token);
      sums[i] = sums_of(index);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (!exists(first + i)) break;
      Quad values = sums[i] * scales[i] + bias;
      if (op.residual) values = values + widen(residuals[i], op.type);
      store_aligned_quad(product, column, token_at(first + i), values);
    }
  }
}

// The same, unless the sums are to go to the workspace, for another kernel to finish.
template <int kBatch, class Sums>
__device__ __forceinline__ void write_sums(const Product& product, const Tile& tile,
                                           int64_t feature, const TokenSeries& tokens,
                                           Sums sums_of) {
  if (!product.partials) return write_outputs<kBatch>(product, feature, tokens, sums_of);
  if (feature >= product.weight.n) return;
  float* split = product.partials + blockIdx.y * product.op.m * product.partial_stride;
#pragma unroll 1
  for (int i = 0; i < tokens.count; ++i) {
    const int64_t token = tokens.first + i * tokens.step;
    if (token >= tile.token + tile.tokens) return;
    store_aligned(split + token * product.partial_stride + feature, sums_of(i));
  }
}

// Adds the splits in a fixed order, so that results do not depend on which block ended first.
__device__ __forceinline__ Quad add_partials(const Product& product, int64_t token,
                                             int64_t feature) {
  const float* partial = product.partials + token * product.partial_stride + feature;
  Quad sums = {};
#pragma unroll 4
  for (int split = 0; split < product.splits; ++split) {
    sums = sums + load_aligned<kQuad>(partial + split * product.op.m * product.partial_stride);
  }
  return sums;
}

}  // namespace onnxq::cuda

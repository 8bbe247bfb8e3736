#include "checks.h"

#include <cmath>
#include <cstdint>
#include <string>

#include "../common/layout.h"

namespace onnxq {
namespace {

template <typename Index>
void check_indices(const OnnxqGather& op) {
  for (int64_t i = 0; i < op.count; ++i) {
    const Index index = element_at<Index>(op.indices, i);
    if (index < -op.weight.n || index >= op.weight.n) {
      throw std::invalid_argument("index " + std::to_string(index) + " is out of range for " +
                                  std::to_string(op.weight.n) + " rows");
    }
  }
}

}  // namespace

void check_type(const OnnxqType& type) {
  require(is_one_of(type, {ONNXQ_FLOAT32, ONNXQ_FLOAT16, ONNXQ_BFLOAT16}),
          "the element type must be float32, float16 or bfloat16");
}

void check_size(int64_t rows, int64_t columns) {
  require(rows >= 0 && columns >= 0, "a size is negative");
  require(columns == 0 || rows <= kMostElements / columns, "a tensor is too large");
}

void check_pointer(const char* name, const void* pointer, int element_bytes, OnnxqDevice device) {
  if (!pointer) throw std::invalid_argument(std::string(name) + " is null");
  if (device == ONNXQ_DEVICE_CUDA && reinterpret_cast<uintptr_t>(pointer) % element_bytes != 0) {
    throw std::invalid_argument(std::string(name) + " is not aligned to its element type");
  }
}

void check_data(const OnnxqWeight& weight, OnnxqDevice device) {
  require(is_one_of(weight.scale_type, {ONNXQ_FLOAT16, ONNXQ_FLOAT32}),
          "scales must be float16 or float32");
  check_pointer("codes", weight.codes, 1, device);
  check_pointer("scales", weight.scales, type_bytes(weight.scale_type), device);
}

void check_epsilon(float epsilon) {
  require(std::isfinite(epsilon) && epsilon >= 0, "epsilon must be finite, and not negative");
}

void check_settings(const OnnxqWeight& weight) {
  require(weight.n >= 1 && weight.n <= kLargestSide, "N must be from 1 to 2^31 - 1");
  require(weight.k >= 1 && weight.k <= kLargestSide, "K must be from 1 to 2^31 - 1");
  check_size(weight.n, weight.k);
  require(is_code_width(weight.bits), "bits must be 2, 3, 4, 5, 6 or 8");
  require(is_one_of(weight.block_size, {16, 32, 64, 128}), "block_size must be 16, 32, 64 or 128");
}

void check_settings(const OnnxqQuantMatMul& op) {
  require(is_one_of(op.norm, {ONNXQ_NORM_NONE, ONNXQ_NORM_RMS, ONNXQ_NORM_LAYER}),
          "norm is unknown");
  check_epsilon(op.epsilon);
  require(is_one_of(op.constant_weight, {0, 1}), "constant_weight must be 0 or 1");
  check_settings(op.weight);
  check_type(op.type);
  require(is_one_of(op.compute, {ONNXQ_COMPUTE_INT8, ONNXQ_COMPUTE_FLOAT}), "compute is unknown");
  require(
      is_one_of(op.gate, {ONNXQ_GATE_NONE, ONNXQ_GATE_SILU, ONNXQ_GATE_GELU, ONNXQ_GATE_GELU_TANH}),
      "gate is unknown");
  const bool gated = op.gate != ONNXQ_GATE_NONE;
  require(!gated || op.weight.n % 2 == 0, "a gate needs an even N");
  require(gated + (op.widths[1] != 0) + (op.residual != nullptr) <= 1,
          "residual, gate and split exclude each other");
  require(is_one_of(op.activation, {ONNXQ_GATE_NONE, ONNXQ_GATE_SILU, ONNXQ_GATE_GELU,
                                    ONNXQ_GATE_GELU_TANH, ONNXQ_GATE_RELU}),
          "activation is unknown");
  require(op.activation == ONNXQ_GATE_NONE || !(gated || op.widths[1] != 0 || op.residual),
          "activation excludes residual, gate and split");
  require(!(op.normed && op.residual), "normed excludes residual");
  int64_t unclaimed = gated ? op.weight.n / 2 : op.weight.n;
  for (const int64_t width : op.widths) {
    require(unclaimed == 0 ? width == 0 : width >= 1 && width <= unclaimed,
            "the output widths (split) must be positive and sum to N");
    unclaimed -= width;
  }
  require(unclaimed == 0, "the output widths (split) must be positive and sum to N");
}

void check_settings(const OnnxqRound& op) {
  check_type(op.type);
  require(is_one_of(op.format, {ONNXQ_FORMAT_INT, ONNXQ_FORMAT_E4M3, ONNXQ_FORMAT_E5M2}),
          "format is unknown");
  require(is_one_of(op.grid, {ONNXQ_GRID_STANDARD, ONNXQ_GRID_DEEPSPEED}), "grid is unknown");
  require(is_one_of(op.asymmetric, {0, 1}) && is_one_of(op.stochastic, {0, 1}),
          "asymmetric and stochastic must be 0 or 1");
  if (op.format == ONNXQ_FORMAT_INT) {
    require(op.bits >= 2 && op.bits <= 16, "bits must be from 2 to 16");
  } else {
    require(op.grid == ONNXQ_GRID_STANDARD && !op.asymmetric && !op.stochastic,
            "grid, asymmetric and stochastic are for the int format");
  }
}

bool check(const OnnxqQuantMatMul& op, OnnxqDevice device) {
  check_settings(op);
  check_size(op.m, op.weight.k);
  check_size(op.m, op.weight.n);
  check_data(op.weight, device);
  if (op.m == 0) return false;
  const int bytes = type_bytes(op.type);
  check_pointer("A", op.a, bytes, device);
  if (op.gain) check_pointer("gain", op.gain, sizeof(float), device);
  if (op.shift) check_pointer("shift", op.shift, sizeof(float), device);
  if (op.normed) check_pointer("normed", op.normed, bytes, device);
  if (op.bias) check_pointer("bias", op.bias, bytes, device);
  if (op.residual) check_pointer("residual", op.residual, bytes, device);
  for (int i = 0; i < ONNXQ_MAX_OUTPUTS && op.widths[i] != 0; ++i) {
    check_pointer("an output", op.outputs[i], bytes, device);
  }
  return true;
}

bool check(const OnnxqGather& op, OnnxqDevice device) {
  check_settings(op.weight);
  check_type(op.type);
  check_size(op.count, op.weight.k);
  check_data(op.weight, device);
  if (op.count == 0) return false;
  check_pointer("the output", op.output, type_bytes(op.type), device);
  if (!op.indices) {
    require(op.count == op.weight.n, "without indices, count must be N");
    return true;
  }
  require(is_one_of(op.index_bytes, {4, 8}), "indices must be int32 or int64");
  check_pointer("indices", op.indices, op.index_bytes, device);
  if (device == ONNXQ_DEVICE_CPU) {
    op.index_bytes == 4 ? check_indices<int32_t>(op) : check_indices<int64_t>(op);
  }
  return true;
}

bool check(const OnnxqRound& op, OnnxqDevice device) {
  check_settings(op);
  check_size(op.rows, op.columns);
  if (op.rows == 0 || op.columns == 0) return false;
  require(op.group_size >= 1 && op.group_size <= op.columns,
          "group_size must be from 1 to the number of columns");
  check_pointer("the input", op.input, type_bytes(op.type), device);
  check_pointer("the output", op.output, type_bytes(op.type), device);
  return true;
}

bool check(const OnnxqGreedy& op, OnnxqDevice device) {
  check_type(op.type);
  check_size(op.rows, op.columns);
  if (op.rows == 0) return false;
  require(op.columns >= 1 && op.columns <= kLargestSide,
          "a row of logits must have from 1 to 2^31 - 1 values");
  check_pointer("logits", op.logits, type_bytes(op.type), device);
  check_pointer("the output", op.output, sizeof *op.output, device);
  return true;
}

}  // namespace onnxq

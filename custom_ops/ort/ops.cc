#include "ops.h"

#include <algorithm>

#include "../common/layout.h"
#include "../entry/checks.h"

namespace onnxq::ort {
namespace {

OnnxqWeight read_weight(const Attributes& attributes, int32_t bits) {
  OnnxqWeight weight{};
  weight.k = attributes.integer("K");
  weight.n = attributes.integer("N");
  weight.block_size = attributes.small_integer("block_size");
  weight.bits = bits;
  check_settings(weight);
  return weight;
}

// Codes, scales and zeros are the three inputs from `first`.
void bind_weight(OnnxqWeight& weight, const Run& run, size_t first) {
  const Tensor codes = run.input(first, "codes");
  const Tensor scales = run.input(first + 1, "scales");
  const Tensor zeros = run.optional_input(first + 2, "zeros");
  codes.require_shape({weight.n, blocks_per_row(weight), weight.block_size * weight.bits / 8});
  scales.require_shape({weight.n, blocks_per_row(weight)});
  zeros.require_shape({weight.n, zero_bytes_per_row(weight)});
  require(scales.type == ONNXQ_FLOAT16 || scales.type == ONNXQ_FLOAT32,
          "scales must be float16 or float32");
  weight.codes = static_cast<const uint8_t*>(codes.data);
  weight.scales = scales.data;
  weight.scale_type = static_cast<OnnxqType>(scales.type);
  weight.zeros = static_cast<const uint8_t*>(zeros.data);
}

OnnxqMatMul bind_matmul(OnnxqMatMul op, Run& run) {
  Tensor a = run.input(0, "A");
  require(!a.shape.empty() && a.shape.back() == op.weight.k, "the last axis of A must have size K");
  bind_weight(op.weight, run, 1);
  op.a = a.data;
  op.m = element_count(a.shape) / op.weight.k;

  const Tensor bias = run.optional_input(4, "bias");
  bias.require_shape({op.weight.n});
  op.bias = bias.data;

  Shape& shape = a.shape;
  shape.back() = op.widths[0];
  const Tensor residual = run.optional_input(5, "residual");
  require(!residual.present || op.widths[0] == op.weight.n,
          "residual, gate and split exclude each other");
  residual.require_shape(shape.data(), shape.size());
  op.residual = residual.data;

  for (int i = 0; i < ONNXQ_MAX_OUTPUTS && op.widths[i] != 0; ++i) {
    shape.back() = op.widths[i];
    op.outputs[i] = run.output(i, shape);
  }
  return op;
}

template <int32_t bits>
Describe read_matmul(const Attributes& attributes, OnnxqType type) {
  OnnxqMatMul op{};
  op.type = type;
  op.weight = read_weight(attributes, bits);
  op.compute = static_cast<OnnxqCompute>(attributes.choice("compute", {"int8", "float"}));
  op.gate = static_cast<OnnxqGate>(attributes.choice("gate", {"", "silu", "gelu", "gelu_tanh"}));
  std::vector<int64_t> widths = attributes.integers("split");
  require(widths.size() != 1 && widths.size() <= ONNXQ_MAX_OUTPUTS &&
              std::count(widths.begin(), widths.end(), 0) == 0,
          "split must hold two or three positive widths");
  if (widths.empty()) widths = {op.gate == ONNXQ_GATE_NONE ? op.weight.n : op.weight.n / 2};
  require(attributes.output_count() == widths.size(),
          "the node must have one output, or one for each width of split");
  std::copy(widths.begin(), widths.end(), op.widths);
  check_settings(op);
  return [op](Run& run) { return bind_matmul(op, run); };
}

// Input 0 of these two ops, `like`, has done its job once ONNX Runtime has chosen the kernel.
OnnxqGather read_table(const Attributes& attributes, OnnxqType type) {
  OnnxqGather op{};
  op.type = type;
  op.weight = read_weight(attributes, attributes.small_integer("bits"));
  return op;
}

Describe read_gather(const Attributes& attributes, OnnxqType type) {
  return [table = read_table(attributes, type)](Run& run) {
    OnnxqGather op = table;
    Tensor indices = run.input(1, "indices");
    require(indices.type == kInt32 || indices.type == kInt64, "indices must be int32 or int64");
    bind_weight(op.weight, run, 2);
    op.indices = indices.data;
    op.index_bytes = indices.type == kInt32 ? 4 : 8;
    op.count = element_count(indices.shape);
    indices.shape.push_back(op.weight.k);
    op.output = run.output(0, indices.shape);
    return op;
  };
}

Describe read_dequantize(const Attributes& attributes, OnnxqType type) {
  return [table = read_table(attributes, type)](Run& run) {
    OnnxqGather op = table;
    bind_weight(op.weight, run, 1);
    op.count = op.weight.n;
    op.output = run.output(0, {op.weight.n, op.weight.k});
    return op;
  };
}

enum Scope { kToken, kGroup, kTensor };

OnnxqRound bind_round(OnnxqRound op, Scope scope, Run& run) {
  const Tensor x = run.input(0, "X");
  const int64_t count = element_count(x.shape);
  op.columns = scope == kTensor || x.shape.empty() ? count : x.shape.back();
  op.rows = count == 0 ? 0 : count / op.columns;
  op.group_size = std::min(op.group_size, op.columns);
  op.input = x.data;
  op.output = run.output(0, x.shape);
  return op;
}

Describe read_round(const Attributes& attributes, OnnxqType type) {
  OnnxqRound op{};
  op.type = type;
  op.format = static_cast<OnnxqFormat>(attributes.choice("format", {"int", "e4m3", "e5m2"}));
  op.grid = static_cast<OnnxqGrid>(attributes.choice("grid", {"standard", "deepspeed"}));
  op.bits = attributes.small_integer("bits", 8);
  op.asymmetric = attributes.small_integer("asymmetric", 0);
  op.stochastic = attributes.small_integer("stochastic", 0);
  op.seed = attributes.integer("seed", 0);
  const int64_t site = attributes.integer("site", 0);
  require(site >= 0 && site <= UINT32_MAX, "site must be from 0 to 2^32 - 1");
  op.site = site;
  const auto scope = static_cast<Scope>(attributes.choice("scope", {"token", "group", "tensor"}));
  op.group_size = scope == kGroup ? attributes.integer("group_size") : INT64_MAX;
  require(op.group_size >= 1, "group_size must be at least 1");
  check_settings(op);
  return [op, scope](Run& run) { return bind_round(op, scope, run); };
}

}  // namespace

const std::vector<OpSchema>& op_schemas() {
  constexpr Input values{Element::kT, kRequired}, addend{Element::kT, kOptional};
  constexpr Input codes{Element::kBytes, kRequired}, zeros{Element::kBytes, kOptional};
  constexpr Input scales{Element::kChecked, kRequired}, indices{Element::kChecked, kRequired};
  static const std::vector<OpSchema> schemas = {
      {"Int4MatMul", {values, codes, scales, zeros, addend, addend}, 3, read_matmul<4>},
      {"Int8MatMul", {values, codes, scales, zeros, addend, addend}, 3, read_matmul<8>},
      {"QuantGather", {values, indices, codes, scales, zeros}, 1, read_gather},
      {"Dequantize", {values, codes, scales, zeros}, 1, read_dequantize},
      {"QuantizeDequantize", {values}, 1, read_round},
  };
  return schemas;
}

}  // namespace onnxq::ort

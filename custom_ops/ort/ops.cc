#include "ops.h"

#include <algorithm>

#include "../common/layout.h"
#include "../entry/checks.h"
#include "../entry/dispatch.h"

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

// Codes, scales and zeros are the three inputs from `first`. Returns whether any of them varies.
bool bind_weight(OnnxqWeight& weight, const Run& run, size_t first) {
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
  return codes.varies || scales.varies || zeros.varies;
}

OnnxqQuantMatMul bind_matmul(OnnxqQuantMatMul whole, Run& run) {
  OnnxqMatMul& op = whole.product;
  Tensor a = run.input(0, "A");
  require(!a.shape.empty() && a.shape.back() == op.weight.k, "the last axis of A must have size K");
  const bool weight_varies = bind_weight(op.weight, run, 1);
  op.a = a.data;
  op.m = element_count(a.shape) / op.weight.k;

  const Tensor bias = run.optional_input(4, "bias");
  bias.require_shape({op.weight.n});
  op.bias = bias.data;

  const Tensor gain = run.optional_input(6, "gain"), shift = run.optional_input(7, "shift");
  whole.gain = gain.floats(op.weight.k);
  whole.shift = shift.floats(op.weight.k);
  whole.constant_weight = !(weight_varies || bias.varies || gain.varies || shift.varies);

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
  return whole;
}

OnnxqMatMul read_product(const Attributes& attributes, OnnxqType type, int32_t bits) {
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
  return op;
}

Describe describe_matmul(const OnnxqQuantMatMul& op) {
  check_settings(op);
  return [op](Run& run) { return bind_matmul(op, run); };
}

template <int32_t bits>
Describe read_matmul(const Attributes& attributes, OnnxqType type) {
  return describe_matmul(without_prologue(read_product(attributes, type, bits)));
}

Describe read_quant_matmul(const Attributes& attributes, OnnxqType type) {
  OnnxqQuantMatMul op =
      without_prologue(read_product(attributes, type, attributes.small_integer("bits")));
  op.norm = static_cast<OnnxqNorm>(attributes.choice("norm", {"", "rms", "layer"}));
  op.epsilon = attributes.real("epsilon", 1e-5f);
  return describe_matmul(op);
}

// Input 0 of these two ops, `like`, has done its job once ONNX Runtime has chosen the kernel.
// It stays in device memory, where it is already, be it an initializer or an activation.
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

Describe read_greedy(const Attributes&, OnnxqType type) {
  return [type](Run& run) {
    Tensor logits = run.input(0, "logits");
    require(!logits.shape.empty(), "logits must have an axis");
    OnnxqGreedy op{};
    op.size = sizeof op;
    op.type = type;
    op.logits = logits.data;
    op.columns = logits.shape.back();
    logits.shape.pop_back();
    op.rows = element_count(logits.shape);
    op.output = static_cast<int64_t*>(run.output(0, logits.shape));
    return op;
  };
}

}  // namespace

const std::vector<OpSchema>& op_schemas() {
  constexpr Input values{Element::kT, kRequired}, addend{Element::kT, kOptional};
  constexpr Input codes{Element::kBytes, kRequired}, zeros{Element::kBytes, kOptional};
  constexpr Input scales{Element::kChecked, kRequired}, indices{Element::kChecked, kRequired};
  constexpr Input channels{Element::kChecked, kOptional};
  constexpr Element t = Element::kT;
  static const std::vector<OpSchema> schemas = {
      {"Int4MatMul", {values, codes, scales, zeros, addend, addend}, {t, t, t}, read_matmul<4>},
      {"Int8MatMul", {values, codes, scales, zeros, addend, addend}, {t, t, t}, read_matmul<8>},
      {"QuantMatMul",
       {values, codes, scales, zeros, addend, addend, channels, channels},
       {t, t, t},
       read_quant_matmul},
      {"QuantGather", {values, indices, codes, scales, zeros}, {t}, read_gather},
      {"Dequantize", {values, codes, scales, zeros}, {t}, read_dequantize},
      {"QuantizeDequantize", {values}, {t}, read_round},
      {"Greedy", {values}, {Element::kIndices}, read_greedy},
      attention_schema(),
  };
  return schemas;
}

}  // namespace onnxq::ort

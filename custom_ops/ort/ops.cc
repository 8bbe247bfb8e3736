#include "ops.h"

#include <algorithm>

#include "../entry/checks.h"
#include "weights.h"

namespace onnxq::ort {
namespace {

// Input 0 of these two ops, `like`, has done its job once ONNX Runtime has chosen the kernel.
// It stays in device memory, where it is already, be it an initializer or an activation.
OnnxqGather read_table(const Attributes& attributes, OnnxqType type) {
  OnnxqGather op{};
  op.type = type;
  op.weight = read_weight(attributes, attributes.small_integer("bits"));
  return op;
}

Compute read_gather(const Attributes& attributes, OnnxqType type) {
  return in_one_call([table = read_table(attributes, type)](Run& run) {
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
  });
}

Compute read_dequantize(const Attributes& attributes, OnnxqType type) {
  return in_one_call([table = read_table(attributes, type)](Run& run) {
    OnnxqGather op = table;
    bind_weight(op.weight, run, 1);
    op.count = op.weight.n;
    op.output = run.output(0, {op.weight.n, op.weight.k});
    return op;
  });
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

Compute read_round(const Attributes& attributes, OnnxqType type) {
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
  return in_one_call([op, scope](Run& run) { return bind_round(op, scope, run); });
}

Compute read_greedy(const Attributes&, OnnxqType type) {
  return in_one_call([type](Run& run) {
    Tensor logits = run.input(0, "logits");
    require(!logits.shape.empty(), "logits must have an axis");
    OnnxqGreedy op{};
    op.type = type;
    op.logits = logits.data;
    op.columns = logits.shape.back();
    logits.shape.pop_back();
    op.rows = element_count(logits.shape);
    op.output = static_cast<int64_t*>(run.output(0, logits.shape));
    return op;
  });
}

}  // namespace

const std::vector<OpSchema>& op_schemas() {
  constexpr Input values{Element::kT, kRequired};
  constexpr Input codes{Element::kBytes, kRequired}, zeros{Element::kBytes, kOptional};
  constexpr Input scales{Element::kChecked, kRequired}, indices{Element::kChecked, kRequired};
  constexpr Element t = Element::kT;
  static const std::vector<OpSchema> schemas = {
      int4_matmul_schema(),
      int8_matmul_schema(),
      quant_matmul_schema(),
      expert_matmul_schema(),
      {"QuantGather", {values, indices, codes, scales, zeros}, {t}, read_gather},
      {"Dequantize", {values, codes, scales, zeros}, {t}, read_dequantize},
      {"QuantizeDequantize", {values}, {t}, read_round},
      {"Greedy", {values}, {Element::kIndices}, read_greedy},
      attention_schema(),
      cross_attention_schema(),
      chain_schema(),
  };
  return schemas;
}

}  // namespace onnxq::ort

// Turns an ExpertMatMul node and its tensors into a description for a kernel.
#include "../entry/checks.h"
#include "ops.h"
#include "weights.h"

namespace onnxq::ort {
namespace {

OnnxqExpertMatMul bind_experts(OnnxqExpertMatMul op, Run& run) {
  const Tensor a = run.input(0, "A"), chosen = run.input(1, "chosen");
  require(!chosen.shape.empty(), "chosen must have an axis");
  op.chosen = static_cast<const int64_t*>(chosen.data);
  op.choices = chosen.shape.back();
  const Shape tokens(chosen.shape.begin(), chosen.shape.end() - 1);
  op.tokens = element_count(tokens);

  op.per_choice = a.shape.size() > chosen.shape.size();
  Shape shape = op.per_choice ? chosen.shape : tokens;
  shape.push_back(op.weight.k);
  a.require_shape(shape.data(), shape.size());
  op.a = a.data;

  const int64_t n = op.weight.n;
  op.weight.n *= op.experts;
  bind_weight(op.weight, run, 2);
  op.weight.n = n;

  const Tensor bias = run.optional_input(5, "bias"), weights = run.optional_input(6, "weights");
  bias.require_shape({op.experts, n});
  weights.require_shape(chosen.shape.data(), chosen.shape.size());
  // An empty tensor's data is null, so the kernels' own checks would not see these.
  require(!weights.present || op.gate == ONNXQ_GATE_NONE, "gate and weights exclude each other");
  require(!weights.present || op.choices >= 1, "with weights, a token must choose an expert");
  op.bias = bias.data;
  op.weights = weights.data;

  shape = weights.present ? tokens : chosen.shape;
  shape.push_back(op.gate == ONNXQ_GATE_NONE ? n : n / 2);
  op.output = run.output(0, shape);
  return op;
}

Compute read_expert_matmul(const Attributes& attributes, OnnxqType type) {
  OnnxqExpertMatMul op{};
  op.type = type;
  op.weight = read_weight(attributes, attributes.small_integer("bits"));
  op.experts = attributes.integer("experts");
  op.compute = static_cast<OnnxqCompute>(attributes.choice("compute", {"int8", "float"}));
  op.gate = static_cast<OnnxqGate>(attributes.choice("gate", {"", "silu", "gelu", "gelu_tanh"}));
  check_settings(op);
  return in_one_call([op](Run& run) { return bind_experts(op, run); });
}

}  // namespace

OpSchema expert_matmul_schema() {
  constexpr Input a{Element::kT, kRequired}, chosen{Element::kIndices, kRequired};
  constexpr Input codes{Element::kBytes, kRequired}, zeros{Element::kBytes, kOptional};
  constexpr Input scales{Element::kChecked, kRequired}, extra{Element::kT, kOptional};
  return {"ExpertMatMul",
          {a, chosen, codes, scales, zeros, extra, extra},
          {Element::kT},
          read_expert_matmul};
}

}  // namespace onnxq::ort

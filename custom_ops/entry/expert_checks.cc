#include <string>

#include "../common/layout.h"
#include "checks.h"

namespace onnxq {

void check_settings(const OnnxqExpertMatMul& op) {
  // One expert is a plain MatMul.
  OnnxqQuantMatMul one{};
  one.weight = op.weight;
  std::memcpy(&one.type, &op.type, sizeof op.type);
  std::memcpy(&one.compute, &op.compute, sizeof op.compute);
  std::memcpy(&one.gate, &op.gate, sizeof op.gate);
  const bool gated = !is_one_of(op.gate, {ONNXQ_GATE_NONE});
  one.widths[0] = gated ? op.weight.n / 2 : op.weight.n;
  check_settings(one);
  require(op.experts >= 1 && op.experts <= kLargestSide / op.weight.n,
          "experts must be at least 1, and experts times N under 2^31");
  check_size(op.experts * op.weight.n, op.weight.k);
  require(is_one_of(op.per_choice, {0, 1}), "per_choice must be 0 or 1");
  require(!gated || !op.weights, "gate and weights exclude each other");
}

bool check(const OnnxqExpertMatMul& op, OnnxqDevice device) {
  check_settings(op);
  check_size(op.tokens, op.choices);
  const int64_t count = op.tokens * op.choices;
  require(count <= kLargestSide, "there must be under 2^31 choices in all");
  check_size(count, op.weight.k);
  check_size(count, op.weight.n);
  check_data(op.weight, device);
  require(op.tokens == 0 || op.choices >= 1 || !op.weights,
          "with weights, a token must choose an expert");
  if (count == 0) return false;
  const int bytes = type_bytes(op.type);
  check_pointer("A", op.a, bytes, device);
  check_pointer("chosen", op.chosen, sizeof *op.chosen, device);
  if (op.bias) check_pointer("bias", op.bias, bytes, device);
  if (op.weights) check_pointer("weights", op.weights, bytes, device);
  check_pointer("the output", op.output, bytes, device);
  for (int64_t i = 0; device == ONNXQ_DEVICE_CPU && i < count; ++i) {
    const auto expert = element_at<int64_t>(op.chosen, i);
    if (expert < 0 || expert >= op.experts) {
      throw std::invalid_argument("expert " + std::to_string(expert) + " is out of range for " +
                                  std::to_string(op.experts) + " experts");
    }
  }
  return true;
}

}  // namespace onnxq

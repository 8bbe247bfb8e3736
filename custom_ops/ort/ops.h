// The ops of docs/ops.md. Each turns a node and its tensors into a description for a kernel.
#pragma once

#include <functional>
#include <variant>
#include <vector>

#include "node.h"
#include "onnxq.h"

namespace onnxq::ort {

using Description = std::variant<OnnxqQuantMatMul, OnnxqExpertMatMul, OnnxqGather, OnnxqRound,
                                 OnnxqAttention, OnnxqGreedy>;
using Execute = void (*)(const Description& description, const Run& run);
// Checks one run's inputs, makes its outputs, and hands the work to a provider. It changes nothing
// else, so runs may overlap.
using Compute = std::function<void(Run&, Execute)>;

// For a node whose work is always the one description that describe(run) returns.
template <typename Describe>
Compute in_one_call(Describe describe) {
  return [describe](Run& run, Execute execute) { execute(describe(run), run); };
}

enum class Element {
  kT,
  kCache,  // T, float16 or int8, and the same throughout the node
  kBytes,
  kIndices,
  kChecked,  // ONNX Runtime lets any type through
};

inline Enum element_type(Element element, OnnxqType type, Enum cache_type) {
  switch (element) {
    case Element::kT:
      return type;
    case Element::kCache:
      return cache_type;
    case Element::kBytes:
      return kUint8;
    case Element::kIndices:
      return kInt64;
    default:
      return kAnyType;
  }
}

struct Input {
  Element element;
  Enum presence;
  int32_t memory = kDeviceMemory;
};

struct OpSchema {
  const char* name;
  std::vector<Input> inputs;
  std::vector<Element> outputs;  // all but the first are optional
  Compute (*read_node)(const Attributes& attributes, OnnxqType type);
};

OpSchema int4_matmul_schema();
OpSchema int8_matmul_schema();
OpSchema quant_matmul_schema();
OpSchema expert_matmul_schema();
OpSchema attention_schema();
OpSchema cross_attention_schema();
OpSchema chain_schema();
const std::vector<OpSchema>& op_schemas();

}  // namespace onnxq::ort

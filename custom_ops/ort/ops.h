// The ops of docs/ops.md. Each turns a node and its tensors into a description for a kernel.
#pragma once

#include <functional>
#include <variant>
#include <vector>

#include "node.h"
#include "onnxq.h"

namespace onnxq::ort {

using Description =
    std::variant<OnnxqQuantMatMul, OnnxqGather, OnnxqRound, OnnxqAttention, OnnxqGreedy>;
// Checks one run's inputs and makes its outputs. It changes nothing else, so runs may overlap.
using Describe = std::function<Description(Run&)>;

enum class Element {
  kT,
  kCache,  // T, float16 or int8, and the same throughout the node
  kBytes,
  kIndices,
  kChecked,  // ONNX Runtime lets any type through
};

struct Input {
  Element element;
  Enum presence;
  int32_t memory = kDeviceMemory;
};

struct OpSchema {
  const char* name;
  std::vector<Input> inputs;
  std::vector<Element> outputs;  // all but the first are optional
  Describe (*read_node)(const Attributes& attributes, OnnxqType type);
};

OpSchema attention_schema();
const std::vector<OpSchema>& op_schemas();

}  // namespace onnxq::ort

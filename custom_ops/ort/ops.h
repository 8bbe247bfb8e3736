// The ops of docs/ops.md. Each turns a node and its tensors into a description for a kernel.
#pragma once

#include <functional>
#include <variant>
#include <vector>

#include "node.h"
#include "onnxq.h"

namespace onnxq::ort {

using Description = std::variant<OnnxqMatMul, OnnxqGather, OnnxqRound>;
// Checks one run's inputs and makes its outputs. It changes nothing else, so runs may overlap.
using Describe = std::function<Description(Run&)>;

enum class Element { kT, kBytes, kChecked };  // kChecked: ONNX Runtime lets any type through

struct Input {
  Element element;
  Enum presence;
};

struct OpSchema {
  const char* name;
  std::vector<Input> inputs;
  size_t most_outputs;
  Describe (*read_node)(const Attributes& attributes, OnnxqType type);
};

const std::vector<OpSchema>& op_schemas();

}  // namespace onnxq::ort

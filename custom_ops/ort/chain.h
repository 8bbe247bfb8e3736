// A Chain node as it was read: its links, and where their outputs go.
#pragma once

#include "ops.h"

namespace onnxq::ort {

constexpr int64_t kAbsent = -1;

// Where one of a link's outputs goes.
struct Value {
  int64_t output = kAbsent;  // of the chain
  size_t buffer = 0;         // otherwise; values that do not live at once may share it
};

// One of the nodes. Tensors are numbered: the chain's inputs, and then each link's outputs.
struct Link {
  const OpSchema* schema;
  Compute compute;
  std::vector<int64_t> inputs;
  size_t first_value, values;
};

struct Chain {
  OnnxqType type;
  int64_t inputs;
  std::vector<Link> links = {};
  std::vector<Value> values = {};
  size_t buffers = 0;
};

// Runs the links one after another, on a team of the session's threads.
Compute chain_runner(Chain chain);

}  // namespace onnxq::ort

// How each execution provider runs a described op: on its threads, or on its stream.
#pragma once

#include <vector>

#include "ops.h"

namespace onnxq::ort {

struct Provider {
  const char* name;
  Execute execute;
};

const std::vector<Provider>& providers();

}  // namespace onnxq::ort

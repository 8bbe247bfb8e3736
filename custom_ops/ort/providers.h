// How each execution provider runs a described op: on its threads, or on its stream.
#pragma once

#include <vector>

#include "ops.h"

namespace onnxq::ort {

struct Provider {
  const char* name;
  void (*execute)(const Description& description, const Run& run);
};

const std::vector<Provider>& providers();

}  // namespace onnxq::ort

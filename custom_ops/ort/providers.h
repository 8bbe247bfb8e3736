// How each execution provider runs a described op: on its threads, or on its stream.
#pragma once

#include <vector>

#include "ops.h"

namespace onnxq::ort {

struct Provider {
  const char* name;
  Execute execute;
};

// The CPU's comes first.
const std::vector<Provider>& providers();
// The threads that a CPU kernel of this run gets.
cpu::ThreadPool threads_of(const Run& run);

}  // namespace onnxq::ort

// Exceptions must not cross into C.
#pragma once

#include <cstdio>
#include <exception>

namespace onnxq {

constexpr const char* kNoCuda = "this onnxq library was built without CUDA";

inline const char* keep_error(const char* message) noexcept {
  thread_local char text[512];
  std::snprintf(text, sizeof text, "%s", message);
  return text;
}

// Returns null, or the text of what `work` threw.
template <typename Work>
const char* guarded(Work work) noexcept {
  try {
    work();
    return nullptr;
  } catch (const std::exception& error) {
    return keep_error(error.what());
  }
}

}  // namespace onnxq

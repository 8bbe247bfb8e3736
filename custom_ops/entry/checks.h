// What must hold before a kernel runs. Each check throws std::invalid_argument with the cause.
#pragma once

#include <cstring>
#include <initializer_list>
#include <stdexcept>

#include "onnxq.h"

namespace onnxq {

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

// Reads the field as an integer, because a C caller may have stored any value in it.
template <typename Enum>
bool is_one_of(const Enum& field, std::initializer_list<Enum> values) {
  for (const Enum& value : values) {
    if (std::memcmp(&field, &value, sizeof field) == 0) return true;
  }
  return false;
}

// The parts that a node's attributes settle, so that a bad node fails when its model loads.
void check_settings(const OnnxqWeight& weight);
void check_settings(const OnnxqMatMul& op);
void check_settings(const OnnxqRound& op);

// Everything. False means that the op is empty, and no kernel should run.
bool check(const OnnxqMatMul& op, OnnxqDevice device);
bool check(const OnnxqGather& op, OnnxqDevice device);
bool check(const OnnxqRound& op, OnnxqDevice device);

}  // namespace onnxq

// What must hold before a kernel runs. Each check throws std::invalid_argument with the cause.
#pragma once

#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <stdexcept>

#include "onnxq.h"

namespace onnxq {

// Far above real use, and low enough that no byte offset can overflow.
constexpr int64_t kLargestSide = INT32_MAX;
constexpr int64_t kMostElements = int64_t{1} << 56;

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

// A tensor in a mapped file may be at any alignment.
template <typename Element>
Element element_at(const void* tensor, int64_t index) {
  Element value;
  std::memcpy(&value, static_cast<const char*>(tensor) + index * sizeof value, sizeof value);
  return value;
}

void check_type(const OnnxqType& type);
void check_size(int64_t rows, int64_t columns);
void check_pointer(const char* name, const void* pointer, int element_bytes, OnnxqDevice device);
void check_data(const OnnxqWeight& weight, OnnxqDevice device);
void check_epsilon(float epsilon);
void check_lengths(const OnnxqAttention& op);

// The parts that a node's attributes settle, so that a bad node fails when its model loads.
void check_settings(const OnnxqWeight& weight);
void check_settings(const OnnxqQuantMatMul& op);
void check_settings(const OnnxqExpertMatMul& op);
void check_settings(const OnnxqAttention& op);
void check_settings(const OnnxqRound& op);

// Everything. False means that the op is empty, and no kernel should run.
bool check(const OnnxqQuantMatMul& op, OnnxqDevice device);
bool check(const OnnxqExpertMatMul& op, OnnxqDevice device);
bool check(const OnnxqAttention& op, OnnxqDevice device);
bool check(const OnnxqGreedy& op, OnnxqDevice device);
bool check(const OnnxqGather& op, OnnxqDevice device);
bool check(const OnnxqRound& op, OnnxqDevice device);

}  // namespace onnxq

// Reads a caller's struct, which may come from an older or a newer onnxq.h than this library's.
#pragma once

#include <algorithm>
#include <cstddef>
#include <type_traits>

#include "checks.h"

namespace onnxq {

// The least `size` of each struct: up to the field that was its last in release 0.3.0.
template <typename Struct>
constexpr size_t kLeastSize = 0;
#define ONNXQ_FIRST_ENDED_WITH(Struct, field) \
  template <>                                 \
  constexpr size_t kLeastSize<Struct> = offsetof(Struct, field) + sizeof(Struct::field)
ONNXQ_FIRST_ENDED_WITH(OnnxqWeight, scale_type);
ONNXQ_FIRST_ENDED_WITH(OnnxqQuantMatMul, constant_weight);
ONNXQ_FIRST_ENDED_WITH(OnnxqExpertMatMul, gate);
ONNXQ_FIRST_ENDED_WITH(OnnxqGather, type);
ONNXQ_FIRST_ENDED_WITH(OnnxqRound, grid);
ONNXQ_FIRST_ENDED_WITH(OnnxqAttention, cache);
ONNXQ_FIRST_ENDED_WITH(OnnxqGreedy, type);
ONNXQ_FIRST_ENDED_WITH(OnnxqContext, workspace_bytes);

// Far above any struct, and below any address that a program has left where `size` is.
constexpr size_t kLargestSize = 2048;

inline size_t size_at(const char* given, size_t least) {
  const size_t size = element_at<size_t>(given, 0);
  require(size >= least && size <= kLargestSize,
          "the size of the op, its weight and the context must each be that struct's sizeof. A "
          "program that was built for onnxq 0.2 or earlier must be built again");
  return size;
}

// Fields that the caller lacks stay 0. Fields that this library lacks must be 0.
inline void copy_fields(void* own, size_t own_bytes, const char* given, size_t given_bytes) {
  const size_t shared = std::min(own_bytes, given_bytes);
  require(std::all_of(given + shared, given + given_bytes, [](char byte) { return byte == 0; }),
          "a struct sets a field that needs a newer onnxq library");
  std::memcpy(own, given, shared);
}

template <typename Struct, typename = void>
constexpr bool kHoldsWeight = false;
template <typename Struct>
constexpr bool kHoldsWeight<Struct, std::void_t<decltype(Struct::weight)>> = true;

// The struct as this library declares it.
template <typename Struct>
Struct read_struct(const Struct* pointer) {
  static_assert(kLeastSize<Struct> > 0);
  require(pointer, "the op or the context is null");
  const char* given = reinterpret_cast<const char*>(pointer);
  Struct own{};
  if constexpr (kHoldsWeight<Struct>) {
    // The weight may have grown too, which moves the fields after it.
    constexpr size_t kWeight = offsetof(Struct, weight), kRest = kWeight + sizeof own.weight;
    const size_t size = size_at(given, kWeight + kLeastSize<OnnxqWeight>);
    const size_t rest = kWeight + size_at(given + kWeight, kLeastSize<OnnxqWeight>);
    size_at(given, rest + kLeastSize<Struct> - kRest);
    own.weight = read_struct(&pointer->weight);
    copy_fields(reinterpret_cast<char*>(&own) + kRest, sizeof own - kRest, given + rest,
                size - rest);
  } else {
    copy_fields(&own, sizeof own, given, size_at(given, kLeastSize<Struct>));
  }
  own.size = sizeof own;
  return own;
}

}  // namespace onnxq

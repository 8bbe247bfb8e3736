// Reading and writing float32, float16 and bfloat16 tensors as floats.
#pragma once

#include "vectors.h"

namespace onnxq::cpu {
namespace {

ONNXQ_INLINE Floats floats_from_bfloats(Halves bfloats) {
  return reinterpret<Floats>(__builtin_convertvector(bfloats, Words) << 16);
}

ONNXQ_INLINE Halves bfloats_from_floats(Floats values) {
  const Words bits = reinterpret<Words>(values);
  const Words nearest_even = bits + 0x7FFF + ((bits >> 16) & 1);
  const Words quiet_nan = bits | 0x400000;
  return __builtin_convertvector((values == values ? nearest_even : quiet_nan) >> 16, Halves);
}

// Applies `convert` to `count` lanes, a vector at a time, touching nothing past either end.
template <class From, class To, To convert(From)>
ONNXQ_INLINE void convert_lanes(const void* source, int64_t count, void* destination) {
  auto* from = static_cast<const uint8_t*>(source);
  auto* to = static_cast<uint8_t*>(destination);
  for (; count >= kLanes; count -= kLanes, from += sizeof(From), to += sizeof(To)) {
    store(to, convert(load<From>(from)));
  }
  if (count > 0) {
    From rest{};
    memcpy(&rest, from, count * (sizeof(From) / kLanes));
    const To converted = convert(rest);
    memcpy(to, &converted, count * (sizeof(To) / kLanes));
  }
}

ONNXQ_INLINE Floats unchanged(Floats values) { return values; }

void read_floats(const void* tensor, OnnxqType type, int64_t first, int64_t count, float* values) {
  const void* source = static_cast<const uint8_t*>(tensor) + first * type_bytes(type);
  if (type == ONNXQ_FLOAT32) {
    convert_lanes<Floats, Floats, unchanged>(source, count, values);
  } else if (type == ONNXQ_FLOAT16) {
    convert_lanes<Halves, Floats, floats_from_halves>(source, count, values);
  } else {
    convert_lanes<Halves, Floats, floats_from_bfloats>(source, count, values);
  }
}

void write_floats(const float* values, int64_t count, void* tensor, OnnxqType type, int64_t first) {
  void* destination = static_cast<uint8_t*>(tensor) + first * type_bytes(type);
  if (type == ONNXQ_FLOAT32) {
    convert_lanes<Floats, Floats, unchanged>(values, count, destination);
  } else if (type == ONNXQ_FLOAT16) {
    convert_lanes<Floats, Halves, halves_from_floats>(values, count, destination);
  } else {
    convert_lanes<Floats, Halves, bfloats_from_floats>(values, count, destination);
  }
}

// Whether the elements can be used through a float pointer.
ONNXQ_INLINE bool holds_plain_floats(const void* tensor, OnnxqType type) {
  return type == ONNXQ_FLOAT32 && address_of(tensor) % alignof(float) == 0;
}

// The elements in place if they are floats already, and otherwise converted into `buffer`.
ONNXQ_INLINE const float* view_floats(const void* tensor, OnnxqType type, int64_t first,
                                      int64_t count, float* buffer) {
  if (holds_plain_floats(tensor, type)) return static_cast<const float*>(tensor) + first;
  read_floats(tensor, type, first, count, buffer);
  return buffer;
}

}  // namespace
}  // namespace onnxq::cpu

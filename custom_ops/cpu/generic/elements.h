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

// Rows of elements: how many, and how far apart they are among the floats and in the tensor.
struct Rows {
  int count = 1;
  int64_t float_stride = 0, tensor_stride = 0;
};

// Applies `convert` to `count` lanes of each row, a vector at a time, touching nothing past either
// end. The strides are in lanes.
template <class From, class To, To convert(From)>
void convert_lanes(const void* source, int64_t source_stride, int rows, int64_t count,
                   void* destination, int64_t destination_stride) {
  constexpr int kFromBytes = sizeof(From) / kLanes, kToBytes = sizeof(To) / kLanes;
  for (int row = 0; row < rows; ++row) {
    auto* from = static_cast<const uint8_t*>(source) + row * source_stride * kFromBytes;
    auto* to = static_cast<uint8_t*>(destination) + row * destination_stride * kToBytes;
    int64_t left = count;
    for (; left >= kLanes; left -= kLanes, from += sizeof(From), to += sizeof(To)) {
      store(to, convert(load<From>(from)));
    }
    if (left > 0) {
      From rest{};
      memcpy(&rest, from, left * kFromBytes);
      const To converted = convert(rest);
      memcpy(to, &converted, left * kToBytes);
    }
  }
}

ONNXQ_INLINE Floats unchanged(Floats values) { return values; }

ONNXQ_INLINE void read_floats(const void* tensor, OnnxqType type, int64_t first, int64_t count,
                              float* values, Rows rows = {}) {
  const void* source = static_cast<const uint8_t*>(tensor) + first * type_bytes(type);
  const auto convert = type == ONNXQ_FLOAT32   ? convert_lanes<Floats, Floats, unchanged>
                       : type == ONNXQ_FLOAT16 ? convert_lanes<Halves, Floats, floats_from_halves>
                                               : convert_lanes<Halves, Floats, floats_from_bfloats>;
  convert(source, rows.tensor_stride, rows.count, count, values, rows.float_stride);
}

ONNXQ_INLINE void write_floats(const float* values, int64_t count, void* tensor, OnnxqType type,
                               int64_t first, Rows rows = {}) {
  void* destination = static_cast<uint8_t*>(tensor) + first * type_bytes(type);
  const auto convert = type == ONNXQ_FLOAT32   ? convert_lanes<Floats, Floats, unchanged>
                       : type == ONNXQ_FLOAT16 ? convert_lanes<Floats, Halves, halves_from_floats>
                                               : convert_lanes<Floats, Halves, bfloats_from_floats>;
  convert(values, rows.float_stride, rows.count, count, destination, rows.tensor_stride);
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

// A saturating cast to float8 and back, rounding to nearest with ties to even.
#pragma once

#include "scalar.h"

namespace onnxq {

constexpr float kLargestE4m3 = 448.0f;
constexpr float kLargestE5m2 = 57344.0f;

ONNXQ_SHARED float round_to_small_float(float value, int mantissa_bits, int lowest_exponent,
                                        float largest) {
  const float magnitude = clamp_keeping_nan(fabsf(value), 0.0f, largest);
  const int32_t own_exponent = static_cast<int32_t>(bits_of_float(magnitude) >> 23) - 127;
  const int32_t exponent = own_exponent < lowest_exponent ? lowest_exponent : own_exponent;
  // The last place of this power of two is the small format's step, so adding it does the rounding.
  const float shift =
      float_from_bits(static_cast<uint32_t>(exponent - mantissa_bits + 23 + 127) << 23);
  return copysignf(exact_add(exact_add(magnitude, shift), -shift), value);
}

ONNXQ_SHARED float round_to_e4m3(float value) {
  return round_to_small_float(value, 3, -6, kLargestE4m3);
}

ONNXQ_SHARED float round_to_e5m2(float value) {
  return round_to_small_float(value, 2, -14, kLargestE5m2);
}

}  // namespace onnxq

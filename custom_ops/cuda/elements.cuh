// Reading and writing float32, float16 and bfloat16, as floats.
#pragma once

#include "../common/scalar.h"
#include "ptx.cuh"

namespace onnxq::cuda {

template <class Integer>
__device__ __forceinline__ Integer lesser(Integer a, Integer b) {
  return a < b ? a : b;
}

__device__ __forceinline__ float widen(float value) { return value; }
__device__ __forceinline__ float widen(Float16 value) { return ptx::widen_float16(value.bits); }
__device__ __forceinline__ float widen(BFloat16 value) {
  return float_from_bits(uint32_t{value.bits} << 16);
}

template <class T>
__device__ __forceinline__ T narrow(float value) {
  if constexpr (std::is_same_v<T, float>) {
    return value;
  } else if constexpr (std::is_same_v<T, Float16>) {
    return {ptx::narrow_to_float16(value)};
  } else {  // by hand, because sm_75 has no such conversion
    const uint32_t bits = bits_of_float(value);
    const uint32_t rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    return {static_cast<uint16_t>(value != value ? 0x7FFF : rounded)};
  }
}

template <class T, int kCount>
struct alignas(kCount * sizeof(T)) Vector {
  T at[kCount];
};

template <int kCount>
struct Floats {
  float at[kCount];
};

// The most elements of a run that one access of up to 16 bytes can hold.
template <class T, int kCount>
constexpr int kVectorLength = kCount * sizeof(T) < 16 ? kCount : 16 / sizeof(T);

// A whole run, from an address that is aligned for kVectorLength elements.
template <int kCount, class T>
__device__ __forceinline__ Floats<kCount> load_aligned(const T* source) {
  constexpr int kLength = kVectorLength<T, kCount>;
  Floats<kCount> values;
#pragma unroll
  for (int first = 0; first < kCount; first += kLength) {
    const auto vector = ptx::load<Vector<T, kLength>>(source + first);
#pragma unroll
    for (int i = 0; i < kLength; ++i) values.at[first + i] = widen(vector.at[i]);
  }
  return values;
}

template <int kCount, class T>
__device__ __forceinline__ void store_aligned(T* destination, const Floats<kCount>& values) {
  constexpr int kLength = kVectorLength<T, kCount>;
#pragma unroll
  for (int first = 0; first < kCount; first += kLength) {
    Vector<T, kLength> vector;
#pragma unroll
    for (int i = 0; i < kLength; ++i) vector.at[i] = narrow<T>(values.at[first + i]);
    ptx::store(destination + first, vector);
  }
}

// The first `present` elements of a run at any address; the others are 0.
template <int kCount, class T>
__device__ __forceinline__ Floats<kCount> load_ragged(const T* source, int64_t present) {
  Floats<kCount> values;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    values.at[i] = i < present ? widen(ptx::load<T>(source + i)) : 0.0f;
  }
  return values;
}

template <int kCount, class T>
__device__ __forceinline__ void store_ragged(T* destination, const Floats<kCount>& values,
                                             int64_t present) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (i < present) ptx::store(destination + i, narrow<T>(values.at[i]));
  }
}

template <int kCount>
__device__ __forceinline__ Floats<kCount> operator+(Floats<kCount> a, const Floats<kCount>& b) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) a.at[i] += b.at[i];
  return a;
}

}  // namespace onnxq::cuda

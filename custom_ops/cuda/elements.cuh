// Reading and writing float32, float16 and bfloat16, as floats.
#pragma once

#include "threads.cuh"

namespace onnxq::cuda {

__device__ __forceinline__ float widen(float value) { return value; }
__device__ __forceinline__ float widen(Float16 value) { return ptx::widen_float16(value.bits); }
__device__ __forceinline__ float widen(BFloat16 value) {
  return float_from_bits(uint32_t{value.bits} << 16);
}

// From the low end of a word.
template <class T>
__device__ __forceinline__ float widen_bits(uint32_t bits) {
  if constexpr (std::is_same_v<T, float>) {
    return float_from_bits(bits);
  } else {
    return widen(T{static_cast<uint16_t>(bits)});
  }
}

template <class T>
__device__ __forceinline__ T narrow(float value) {
  if constexpr (std::is_same_v<T, float>) {
    return value;
  } else {
    return {static_cast<uint16_t>(ptx::narrow_pair<T>(value, 0.0f))};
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
    if constexpr (sizeof(T) == 2 && kLength > 1) {
      Vector<Pair, kLength / 2> pairs;
#pragma unroll
      for (int i = 0; i < kLength / 2; ++i) {
        pairs.at[i] = ptx::narrow_pair<T>(values.at[first + 2 * i], values.at[first + 2 * i + 1]);
      }
      ptx::store(destination + first, pairs);
    } else {
      Vector<T, kLength> vector;
#pragma unroll
      for (int i = 0; i < kLength; ++i) vector.at[i] = narrow<T>(values.at[first + i]);
      ptx::store(destination + first, vector);
    }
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

template <int kCount>
__device__ __forceinline__ Floats<kCount> operator*(Floats<kCount> a, float factor) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) a.at[i] *= factor;
  return a;
}

// What one 16-byte access of floats holds.
constexpr int kQuad = 4;
using Quad = Floats<kQuad>;

// The rest takes the element type at run time, for code that is not worth a kernel for each type.

// Calls `use` with a value of the type.
template <class Use>
__device__ __forceinline__ void by_type(OnnxqType type, Use use) {
  if (type == ONNXQ_FLOAT16) {
    use(Float16{});
  } else if (type == ONNXQ_BFLOAT16) {
    use(BFloat16{});
  } else {
    use(float{});
  }
}

// Elements just as loaded, so that a thread can have several loads in flight before it waits.
template <int kCount>
struct Fetched {
  uint32_t words[kCount];  // half of them, for a 16-bit type
};

template <int kWords, int kCount>
__device__ __forceinline__ void fetch_words(Fetched<kCount>& fetched, const void* source) {
  constexpr int kLength = kVectorLength<uint32_t, kWords>;
#pragma unroll
  for (int first = 0; first < kWords; first += kLength) {
    const auto vector =
        ptx::load<Vector<uint32_t, kLength>>(static_cast<const uint32_t*>(source) + first);
#pragma unroll
    for (int i = 0; i < kLength; ++i) fetched.words[first + i] = vector.at[i];
  }
}

template <int kCount>
__device__ __forceinline__ Fetched<kCount> fetch_aligned(const void* start, int64_t index,
                                                         OnnxqType type) {
  Fetched<kCount> fetched = {};
  if (type == ONNXQ_FLOAT32) {
    fetch_words<kCount>(fetched, static_cast<const float*>(start) + index);
  } else {
    fetch_words<kCount / 2>(fetched, static_cast<const uint16_t*>(start) + index);
  }
  return fetched;
}

template <int kCount>
__device__ __forceinline__ Floats<kCount> widen(const Fetched<kCount>& fetched, OnnxqType type) {
  Floats<kCount> values;
  by_type(type, [&](auto element) {
    using T = decltype(element);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int byte = i * sizeof(T);
      values.at[i] = widen_bits<T>(fetched.words[byte / 4] >> 8 * (byte % 4));
    }
  });
  return values;
}

template <int kCount>
__device__ __forceinline__ Floats<kCount> load_ragged(const void* start, int64_t index,
                                                      OnnxqType type, int64_t present) {
  Floats<kCount> values;
  by_type(type, [&](auto element) {
    values = load_ragged<kCount>(static_cast<const decltype(element)*>(start) + index, present);
  });
  return values;
}

template <int kCount>
__device__ __forceinline__ void store_aligned(void* start, int64_t index, OnnxqType type,
                                              const Floats<kCount>& values) {
  by_type(type, [&](auto element) {
    store_aligned(static_cast<decltype(element)*>(start) + index, values);
  });
}

}  // namespace onnxq::cuda

// What the layers for AVX-512 share: all but their dot products.
// generic/vectors.h says what each part means.
#pragma once

// GCC 12 warns about the deliberately undefined vectors in its own AVX-512 header.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#define ONNXQ_VECTOR_BYTES 64
#include "../generic/vectors.h"

namespace onnxq::cpu {
namespace {

constexpr int kTileRows = 6, kTileVectors = 2, kRegisters = 32;
constexpr bool kSignedCodes = false, kMatrixDots = false, kFastPairs = true;

Words load_quarters(const uint8_t* first, int64_t stride) {
  __m512i all = _mm512_castsi128_si512(load<__m128i>(first));
  all = _mm512_inserti32x4(all, load<__m128i>(first + stride), 1);
  all = _mm512_inserti32x4(all, load<__m128i>(first + 2 * stride), 2);
  return Words(_mm512_inserti32x4(all, load<__m128i>(first + 3 * stride), 3));
}

void transpose_quarters(Words (&words)[4]) {
  const auto row = [&](int i) { return __m512i(words[i]); };
  const __m512i upper[2] = {_mm512_unpacklo_epi32(row(0), row(1)),
                            _mm512_unpackhi_epi32(row(0), row(1))};
  const __m512i lower[2] = {_mm512_unpacklo_epi32(row(2), row(3)),
                            _mm512_unpackhi_epi32(row(2), row(3))};
  ONNXQ_UNROLL
  for (int half = 0; half < 2; ++half) {
    words[2 * half] = Words(_mm512_unpacklo_epi64(upper[half], lower[half]));
    words[2 * half + 1] = Words(_mm512_unpackhi_epi64(upper[half], lower[half]));
  }
}

Ints load_quad(const int8_t* activations) { return Ints{} + load<int32_t>(activations); }

template <class Vector>
Vector weigh_bytes(Vector bytes, Vector factors) {
  return Vector(_mm512_maddubs_epi16(__m512i(bytes), __m512i(factors)));
}

Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

Longs multiply_low_halves(Longs lanes, uint32_t factor) {
  return Longs(_mm512_mul_epu32(__m512i(lanes), __m512i(Longs{} + factor)));
}

Words shuffle_bytes(Words words, Words selector) {
  return Words(_mm512_shuffle_epi8(__m512i(words), __m512i(selector)));
}

Words byte_of_lanes(Words words, int index) { return (words >> (8 * index)) & 0xFF; }

Bytes16 narrow_to_bytes(const Ints (&values)[1]) {
  return Bytes16(_mm512_cvtsepi32_epi8(__m512i(values[0])));
}

Ints load_widened(const uint8_t* bytes) { return Ints(_mm512_cvtepi8_epi32(load<__m128i>(bytes))); }

Floats floats_from_halves(Halves halves) { return _mm512_cvtph_ps(__m256i(halves)); }

Halves halves_from_floats(Floats values) {
  return Halves(_mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

}  // namespace
}  // namespace onnxq::cpu

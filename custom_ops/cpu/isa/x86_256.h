// What the layers for 256-bit x86 share: all but their dot products.
// generic/vectors.h says what each part means.
#pragma once

#include <immintrin.h>

#define ONNXQ_VECTOR_BYTES 32
#include "../generic/vectors.h"

namespace onnxq::cpu {
namespace {

constexpr int kTileRows = 6, kTileVectors = 2, kRegisters = 16;
constexpr bool kSignedCodes = false, kMatrixDots = false, kFastPairs = true;

Words load_quarters(const uint8_t* first, int64_t stride) {
  return Words(_mm256_set_m128i(load<__m128i>(first + stride), load<__m128i>(first)));
}

void transpose_quarters(Words (&words)[4]) {
  const auto row = [&](int i) { return __m256i(words[i]); };
  const __m256i upper[2] = {_mm256_unpacklo_epi32(row(0), row(1)),
                            _mm256_unpackhi_epi32(row(0), row(1))};
  const __m256i lower[2] = {_mm256_unpacklo_epi32(row(2), row(3)),
                            _mm256_unpackhi_epi32(row(2), row(3))};
  ONNXQ_UNROLL
  for (int half = 0; half < 2; ++half) {
    words[2 * half] = Words(_mm256_unpacklo_epi64(upper[half], lower[half]));
    words[2 * half + 1] = Words(_mm256_unpackhi_epi64(upper[half], lower[half]));
  }
}

Ints load_quad(const int8_t* activations) { return Ints(_mm256_set1_ps(load<float>(activations))); }

template <class Vector>
Vector weigh_bytes(Vector bytes, Vector factors) {
  return Vector(_mm256_maddubs_epi16(__m256i(bytes), __m256i(factors)));
}

Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

Longs multiply_low_halves(Longs lanes, uint32_t factor) {
  return Longs(_mm256_mul_epu32(__m256i(lanes), __m256i(Longs{} + factor)));
}

Words shuffle_bytes(Words words, Words selector) {
  return Words(_mm256_shuffle_epi8(__m256i(words), __m256i(selector)));
}

Words byte_of_lanes(Words words, int index) {
  if (index == 0 || index == 3) return (words >> (8 * index)) & 0xFF;
  const Words selector = Words{0, 4, 8, 12, 0, 4, 8, 12} + (0x80808000 + index);
  return shuffle_bytes(words, selector);
}

Bytes16 narrow_to_bytes(const Ints (&values)[2]) {
  const __m256i shorts = _mm256_packs_epi32(__m256i(values[0]), __m256i(values[1]));
  const __m128i bytes =
      _mm_packs_epi16(_mm256_castsi256_si128(shorts), _mm256_extracti128_si256(shorts, 1));
  return Bytes16(_mm_shuffle_epi32(bytes, _MM_SHUFFLE(3, 1, 2, 0)));
}

Ints load_widened(const uint8_t* bytes) {
  return Ints(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(bytes))));
}

Floats floats_from_halves(Halves halves) { return _mm256_cvtph_ps(__m128i(halves)); }

Halves halves_from_floats(Floats values) {
  return Halves(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

}  // namespace
}  // namespace onnxq::cpu

// Included ahead of the AVX-512 layer, so that its intrinsics name SIMDe's portable versions.
#pragma once

#include <immintrin.h>  // first, so that the layer's own include adds nothing

#define SIMDE_ENABLE_NATIVE_ALIASES
#define SIMDE_NO_INLINE  // inlined thousands of times, they take minutes to compile
#include <simde/x86/avx512.h>

// Debian's SIMDe lacks the float16 conversions; each is two of AVX2's.
static inline __m512 emulated_cvtph_ps(__m256i halves) {
  const __m256 parts[2] = {_mm256_cvtph_ps(_mm256_castsi256_si128(halves)),
                           _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1))};
  __m512 floats;
  __builtin_memcpy(&floats, parts, sizeof floats);
  return floats;
}

template <int kRounding>
static inline __m256i emulated_cvtps_ph(__m512 floats) {
  __m256 parts[2];
  __builtin_memcpy(parts, &floats, sizeof parts);
  return _mm256_set_m128i(_mm256_cvtps_ph(parts[1], kRounding),
                          _mm256_cvtps_ph(parts[0], kRounding));
}

// Nor does it widen bytes to 32 bits.
static inline __m512i emulated_cvtepi8_epi32(__m128i bytes) {
  const __m256i parts[2] = {_mm256_cvtepi8_epi32(bytes),
                            _mm256_cvtepi8_epi32(_mm_srli_si128(bytes, 8))};
  __m512i integers;
  __builtin_memcpy(&integers, parts, sizeof integers);
  return integers;
}

#undef _mm512_cvtepi8_epi32
#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph
#define _mm512_cvtepi8_epi32 emulated_cvtepi8_epi32
#define _mm512_cvtph_ps(halves) emulated_cvtph_ps(halves)
#define _mm512_cvtps_ph(floats, rounding) emulated_cvtps_ph<rounding>(floats)

// Its alias for this one takes the wrong number of arguments.
#undef _mm512_madd_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16

// Included ahead of the AVX-VNNI layer, so that its two intrinsics are made of AVX2's.
#pragma once

#include <immintrin.h>  // first, so that the layer's own include adds nothing

static inline __m256i emulated_dpwssd(__m256i sums, __m256i a, __m256i b) {
  return _mm256_add_epi32(sums, _mm256_madd_epi16(a, b));
}

// The even bytes as 16-bit integers, then the odd ones.
static inline __m256i emulated_dpbusd(__m256i sums, __m256i unsigned_bytes, __m256i signed_bytes) {
  sums = emulated_dpwssd(sums, _mm256_and_si256(unsigned_bytes, _mm256_set1_epi16(0xFF)),
                         _mm256_srai_epi16(_mm256_slli_epi16(signed_bytes, 8), 8));
  return emulated_dpwssd(sums, _mm256_srli_epi16(unsigned_bytes, 8),
                         _mm256_srai_epi16(signed_bytes, 8));
}

#undef _mm256_dpwssd_epi32
#undef _mm256_dpbusd_epi32
#define _mm256_dpwssd_epi32 emulated_dpwssd
#define _mm256_dpbusd_epi32 emulated_dpbusd

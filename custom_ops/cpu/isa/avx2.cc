// The layer for AVX2 with FMA and F16C. generic/vectors.h says what each part means.
#include <immintrin.h>

#define ONNXQ_VECTOR_BYTES 32
#include "../generic/vectors.h"

namespace onnxq::cpu {
namespace {

constexpr int kTileRows = 6, kTileVectors = 2, kRegisters = 16;
constexpr bool kNarrowSums = true, kSignedCodes = false, kFastPairs = true;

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

Ints dot(Ints sums, Words codes, Ints quad) {
  __m256i result =
      _mm256_add_epi16(__m256i(sums), _mm256_maddubs_epi16(__m256i(codes), __m256i(quad)));
  // Keeps the compiler from regrouping the additions, which makes it spill the products.
  asm("" : "+x"(result));
  return Ints(result);
}

Ints widen_sums(Ints sums, int16_t factor) {
  return Ints(_mm256_madd_epi16(__m256i(sums), _mm256_set1_epi16(factor)));
}

template <class Sums>
Sums dot_pairs(Sums sums, Ints a, Ints b) {
  return sums + Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
}

Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

Longs multiply_low_halves(Longs lanes, uint32_t factor) {
  return Longs(_mm256_mul_epu32(__m256i(lanes), __m256i(Longs{} + factor)));
}

Words byte_of_lanes(Words words, int index) {
  if (index == 0 || index == 3) return (words >> (8 * index)) & 0xFF;
  const Words selector = Words{0, 4, 8, 12, 0, 4, 8, 12} + (0x80808000 + index);
  return Words(_mm256_shuffle_epi8(__m256i(words), __m256i(selector)));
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

#include "../generic/all_kernels.h"

const onnxq::cpu::KernelSet onnxq::cpu::kAvx2Kernels = kAllKernels;

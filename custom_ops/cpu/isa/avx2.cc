// The layer for AVX2 with FMA and F16C.
#include "x86_256.h"

namespace onnxq::cpu {
namespace {

constexpr bool kNarrowSums = true;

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

}  // namespace
}  // namespace onnxq::cpu

#include "../generic/all_kernels.h"

const onnxq::cpu::KernelSet onnxq::cpu::kAvx2Kernels = kAllKernels;

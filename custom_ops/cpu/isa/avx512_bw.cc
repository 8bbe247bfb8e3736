// The layer for AVX-512 without VNNI.
#include "x86_512.h"

namespace onnxq::cpu {
namespace {

constexpr bool kNarrowSums = true;

Ints dot(Ints sums, Words codes, Ints quad) {
  __m512i result =
      _mm512_add_epi16(__m512i(sums), _mm512_maddubs_epi16(__m512i(codes), __m512i(quad)));
#ifdef __AVX512BW__  // the tests' emulation has no such registers
  // Keeps the compiler from regrouping the additions, which makes it spill the products.
  asm("" : "+v"(result));
#endif
  return Ints(result);
}

Ints widen_sums(Ints sums, int16_t factor) {
  return Ints(_mm512_madd_epi16(__m512i(sums), _mm512_set1_epi16(factor)));
}

template <class Sums>
Sums dot_pairs(Sums sums, Ints a, Ints b) {
  return sums + Ints(_mm512_madd_epi16(__m512i(a), __m512i(b)));
}

}  // namespace
}  // namespace onnxq::cpu

#include "../generic/all_kernels.h"

const onnxq::cpu::KernelSet onnxq::cpu::kAvx512BwKernels = kAllKernels;

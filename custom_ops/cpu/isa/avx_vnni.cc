// The layer for AVX2 with AVX-VNNI.
#include "x86_256.h"

namespace onnxq::cpu {
namespace {

constexpr bool kNarrowSums = false;

Ints dot(Ints sums, Words codes, Ints quad) {
  return Ints(_mm256_dpbusd_epi32(__m256i(sums), __m256i(codes), __m256i(quad)));
}

Ints widen_sums(Ints sums, int16_t factor) { return sums * factor; }

template <class Sums>
Sums dot_pairs(Sums sums, Ints a, Ints b) {
  return Ints(_mm256_dpwssd_epi32(__m256i(sums), __m256i(a), __m256i(b)));
}

}  // namespace
}  // namespace onnxq::cpu

#include "../generic/all_kernels.h"

const onnxq::cpu::KernelSet onnxq::cpu::kAvxVnniKernels = kAllKernels;

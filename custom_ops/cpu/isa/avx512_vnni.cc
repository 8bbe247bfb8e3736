// The layer for AVX-512 with VNNI.
#include "x86_512.h"

namespace onnxq::cpu {
namespace {

constexpr bool kNarrowSums = false;

Ints dot(Ints sums, Words codes, Ints quad) {
  return Ints(_mm512_dpbusd_epi32(__m512i(sums), __m512i(codes), __m512i(quad)));
}

Ints widen_sums(Ints sums, int16_t factor) { return sums * factor; }

template <class Sums>
Sums dot_pairs(Sums sums, Ints a, Ints b) {
  return Ints(_mm512_dpwssd_epi32(__m512i(sums), __m512i(a), __m512i(b)));
}

}  // namespace
}  // namespace onnxq::cpu

#include "../generic/all_kernels.h"

const onnxq::cpu::KernelSet onnxq::cpu::kAvx512VnniKernels = kAllKernels;

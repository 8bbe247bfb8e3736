// The layer for Arm with int8 matrix products. Only panels use them, so the other ops are NEON's.
#include "arm.h"

namespace onnxq::cpu {
namespace {

constexpr bool kMatrixDots = true;

template <class Vector>
void transpose_halves(Vector& first, Vector& second) {
  const uint64x2_t a = uint64x2_t(first), b = uint64x2_t(second);
  first = Vector(vzip1q_u64(a, b));
  second = Vector(vzip2q_u64(a, b));
}

template <class Sums>
Sums dot_matrices(Sums sums, Words codes, const int8_t* first_row, const int8_t* second_row) {
  const int8x16_t rows = vcombine_s8(vld1_s8(first_row), vld1_s8(second_row));
  return Sums(vmmlaq_s32(int32x4_t(sums), rows, int8x16_t(codes)));
}

}  // namespace
}  // namespace onnxq::cpu

#include "../generic/matmul.h"

const onnxq::cpu::KernelSet onnxq::cpu::kI8mmKernels = {
    run_matmul,
    prefetch_matmul_share,
    run_expert_matmul,
    [](const auto& op, const auto& pool) { kNeonKernels.gather(op, pool); },
    [](const auto& op, const auto& pool) { kNeonKernels.quantize_dequantize(op, pool); },
    [](const auto& op, const auto& pool) { kNeonKernels.attention(op, pool); },
    [](const auto& op, const auto& pool) { kNeonKernels.greedy(op, pool); }};

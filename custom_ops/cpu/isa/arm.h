// What the layers for Arm share: NEON with dot products.
// generic/vectors.h says what each part means.
#pragma once

#include <arm_neon.h>

#define ONNXQ_VECTOR_BYTES 16
#include "../generic/vectors.h"

namespace onnxq::cpu {
namespace {

constexpr int kTileRows = 6, kTileVectors = 4, kRegisters = 32;
constexpr bool kNarrowSums = false, kSignedCodes = true, kFastPairs = false;

Words load_quarters(const uint8_t* first, int64_t) { return load<Words>(first); }

void transpose_quarters(Words (&words)[4]) {
  const auto row = [&](int i) { return uint32x4_t(words[i]); };
  const uint32x4x2_t even = vzipq_u32(row(0), row(2)), odd = vzipq_u32(row(1), row(3));
  ONNXQ_UNROLL
  for (int half = 0; half < 2; ++half) {
    words[2 * half] = Words(vzip1q_u32(even.val[half], odd.val[half]));
    words[2 * half + 1] = Words(vzip2q_u32(even.val[half], odd.val[half]));
  }
}

// `dot` reads only the first lane, so a plain load serves where others need a broadcast.
Ints load_quad(const int8_t* activations) {
  return Ints(vcombine_s8(vld1_s8(activations), vdup_n_s8(0)));
}

Ints dot(Ints sums, Words codes, Ints quad) {
  return Ints(vdotq_laneq_s32(int32x4_t(sums), int8x16_t(codes), int8x16_t(quad), 0));
}

Ints widen_sums(Ints sums, int16_t factor) { return sums * factor; }

Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }

Longs multiply_low_halves(Longs lanes, uint32_t factor) {
  return Longs(vmull_n_u32(vmovn_u64(uint64x2_t(lanes)), factor));
}

Words shuffle_bytes(Words words, Words selector) {
  return Words(vqtbl1q_u8(uint8x16_t(words), uint8x16_t(selector)));
}

Words byte_of_lanes(Words words, int index) {
  const Words selector = Words{0, 4, 8, 12} + (0xFFFFFF00 + index);
  return shuffle_bytes(words, selector);
}

Bytes16 narrow_to_bytes(const Ints (&values)[4]) {
  const int16x8_t first = vqmovn_high_s32(vqmovn_s32(int32x4_t(values[0])), int32x4_t(values[1]));
  const int16x8_t second = vqmovn_high_s32(vqmovn_s32(int32x4_t(values[2])), int32x4_t(values[3]));
  return Bytes16(vqmovn_high_s16(vqmovn_s16(first), second));
}

Ints load_widened(const uint8_t* bytes) {
  const int8x8_t four = vcreate_s8(load<uint32_t>(bytes));
  return Ints(vmovl_s16(vget_low_s16(vmovl_s8(four))));
}

Floats floats_from_halves(Halves halves) { return vcvt_f32_f16(reinterpret<float16x4_t>(halves)); }

Halves halves_from_floats(Floats values) { return reinterpret<Halves>(vcvt_f16_f32(values)); }

}  // namespace
}  // namespace onnxq::cpu

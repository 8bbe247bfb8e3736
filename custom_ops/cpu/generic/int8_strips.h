// compute=int8's side of W: the codes of a strip as `dot` takes them, and their product with a few
// rows of A.
#pragma once

#include "product.h"
#include "rounded_blocks.h"

namespace onnxq::cpu {
namespace {

// What reads a strip of W, whose codes are stored in kStored bits and widened to 4 or 8.
template <int kStored, int kBlock>
struct Int8Strips {
  using Block = RoundedBlock<kBlock>;

  static constexpr int kBits = widened_bits(kStored);
  // Where sums are narrow, an 8-bit code is multiplied as two planes: its low and high nibbles.
  static constexpr int kPlanes = kStored == 8 && kNarrowSums ? 2 : 1;
  static constexpr bool kRecentered = kStored == 8 && kSignedCodes;
  // A step multiplies four elements of K.
  static constexpr int kRun = run_of(kBlock), kRunSteps = kRun / 4, kRunBytes = kRun * kStored / 8;

  // Calls use(step, plane, codes) for word i of a run, with codes as `dot` takes them.
  template <class Use>
  static ONNXQ_INLINE void split_word(int i, Words word, Use use) {
    if (kBits == 8 && kPlanes == 1) {
      use(i, 0, kRecentered ? word ^ 0x80808080 : word);
    } else {
      use(kBits == 4 ? 2 * i : i, 0, nibbles(word, 0));
      use(kBits == 4 ? 2 * i + 1 : i, kPlanes - 1, nibbles(word, 1));
    }
  }

  // Likewise for a whole run of a strip.
  template <class Use>
  static ONNXQ_INLINE void for_each_step(const uint8_t* codes, int64_t stride, Use use) {
    Words words[4];
    ONNXQ_UNROLL
    for (int i = 0; i < kRun * kBits / 32; ++i) {
      if (i % 4 == 0) load_transposed<kStored>(codes + 4 * i * kStored / kBits, stride, words);
      split_word(i, words[i % 4], use);
    }
  }

  static ONNXQ_INLINE Ints join_planes(const Ints* sums) {
    return kPlanes == 1 ? widen_sums(sums[0], 1) : widen_sums(sums[0], 1) + widen_sums(sums[1], 16);
  }

  static ONNXQ_INLINE Affine as_multiplied(const Affine& affine) {
    return {affine.scale, kRecentered ? affine.zero - 128.0f : affine.zero};
  }

  template <int kHeight>
  static void stream(const StripChunk& chunk, const void* tile, uintptr_t ahead, float* sums) {
    const Block* a = static_cast<const Block*>(tile);
    const uint8_t* codes = chunk.codes.bytes;
    const int64_t stride = chunk.codes.stride;
    Floats totals[kHeight];
    ONNXQ_UNROLL
    for (int row = 0; row < kHeight; ++row) totals[row] = load<Floats>(sums + row * kSpan);

    for (int block = 0; block < chunk.blocks; ++block, a += kHeight) {
      Ints products[kHeight] = {};
      ONNXQ_NO_UNROLL
      for (int run = 0; run < kBlock; run += kRun, codes += kRunBytes) {
        prefetch(ahead, kLanes * kRunBytes);
        ahead += kLanes * kRunBytes;
        Ints partial[kHeight][kPlanes] = {};
        for_each_step(codes, stride, [&](int step, int plane, Words w) ONNXQ_INLINE_LAMBDA {
          ONNXQ_UNROLL
          for (int row = 0; row < kHeight; ++row) {
            partial[row][plane] =
                dot(partial[row][plane], w, load_quad(a[row].codes + run + 4 * step));
          }
        });
        ONNXQ_UNROLL
        for (int row = 0; row < kHeight; ++row) products[row] += join_planes(partial[row]);
      }
      ONNXQ_UNROLL
      for (int row = 0; row < kHeight; ++row) {
        const Affine affine = as_multiplied(chunk.affines[block]);
        const Floats centered =
            multiply_add(affine.zero, splat(a[row].negated_sum), to_floats(products[row]));
        totals[row] = multiply_add(centered, affine.scale * a[row].step, totals[row]);
      }
    }
    ONNXQ_UNROLL
    for (int row = 0; row < kHeight; ++row) store(sums + row * kSpan, totals[row]);
  }
};

}  // namespace
}  // namespace onnxq::cpu

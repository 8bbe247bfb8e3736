// compute=int8's side of W: the codes of a strip as `dot` takes them, and their product with a few
// rows of A.
#pragma once

#include "product.h"
#include "rounded_blocks.h"

namespace onnxq::cpu {
namespace {

// Sixteen codes of 2, 3, 5 or 6 bits, which straddle bytes, in each quarter of a vector.
//
// Two neighbouring codes always lie within two bytes, and codes eight apart start at the same bit
// of their bytes. So a shuffle gives word i the codes 2i and 2i + 1, and those eight further on.
// Both pairs of a word then need the same shift.
template <int kBits>
struct CodePairs {
  // The codes start at byte `start` of the first quarter, and `drift` further on in each next one.
  static ONNXQ_INLINE Words gather(Words quarters, int start = 0, int drift = 0) {
    UnsignedShorts selector;
    _Pragma("GCC unroll 32") for (int i = 0; i < 2 * kLanes; ++i) {
      const int first_code = i % 8 / 2 * 2 + i % 2 * 8;
      selector[i] = (start + i / 8 * drift + first_code * kBits / 8) * 0x0101 + 0x0100;
    }
    return shuffle_bytes(quarters, Words(selector));
  }

  // Gives each code a byte. The two of a pair change places. `word` is a constant, and says which
  // of the four each lane holds.
  static ONNXQ_INLINE Words widen(Words pairs, Ints word) {
    // This leaves a pair's first code at the top of one byte, and the second at the foot of the
    // next.
    const Ints lift = 8 - kBits - 2 * kBits * word % 8;
    const Words astride = pairs << Words(larger(lift, Ints{})) >> Words(larger(-lift, Ints{}));
    constexpr uint32_t kLow = 0x00010001 * ((1 << kBits) - 1);
    if constexpr (kFastPairs) {
      const Words factors = Words{} + 0x00010001 * (0x0100 + (1 << kBits));
      return weigh_bytes(astride & (kLow << (8 - kBits) | kLow << 8), factors);
    } else {
      return (astride << kBits & kLow << 8) | (astride >> 8 & kLow);
    }
  }
};

// How many of a run's steps always fit in narrow sums, at two of 127 * (2^bits - 1) a step.
constexpr int safe_steps(int bits, int steps) { return checks_sums(bits) ? 128 >> bits : steps; }

// What reads a strip of W.
template <int kBits, int kBlock>
struct Int8Strips {
  using Block = RoundedBlock<kBlock>;

  // Where sums are narrow, an 8-bit code is multiplied as two planes: its low and high nibbles.
  static constexpr int kPlanes = kBits == 8 && kNarrowSums ? 2 : 1;
  static constexpr bool kRecentered = kBits == 8 && kSignedCodes;
  // A step multiplies four elements of K.
  static constexpr int kRun = run_of(kBlock), kRunSteps = kRun / 4, kRunBytes = kRun * kBits / 8;

  // Loads words from a run of a strip, as for_each_step asks.
  static ONNXQ_INLINE auto run_loader(const uint8_t* codes, int64_t stride) {
    return [=](int load, Words(&words)[4]) ONNXQ_INLINE_LAMBDA {
      const uint8_t* const first = codes + load * (is_widened(kBits) ? 2 * kBits : kQuarterBytes);
      ONNXQ_UNROLL
      for (int i = 0; i < 4; ++i) {
        words[i] = load_quarters(first + i * stride, 4 * stride);
        if constexpr (is_widened(kBits)) words[i] = CodePairs<kBits>::gather(words[i]);
      }
      transpose_quarters(words);
    };
  }

  // Calls use(step, plane, codes) with codes as `dot` takes them. load(i, words) gives each lane's
  // i-th four words, which hold 32 codes of 4 bits, or 16 of any other width.
  template <int kSteps, class Load, class Use>
  static ONNXQ_INLINE void for_each_step(Load load, Use use) {
    Words words[4];
    ONNXQ_UNROLL
    for (int i = 0; i < (kBits == 4 ? kSteps / 2 : kSteps); ++i) {
      if (i % 4 == 0) load(i / 4, words);
      const Words word = words[i % 4];
      if constexpr (is_widened(kBits)) {
        use(i, 0, CodePairs<kBits>::widen(word, Ints{} + i % 4));
      } else if (kBits == 8 && kPlanes == 1) {
        use(i, 0, kRecentered ? word ^ 0x80808080 : word);
      } else {
        use(kBits == 4 ? 2 * i : i, 0, nibbles(word, 0));
        use(kBits == 4 ? 2 * i + 1 : i, kPlanes - 1, nibbles(word, 1));
      }
    }
  }

  // Adds the products of up to a run's steps with quad(row, step).
  template <int kSteps, int kHeight, class Load, class Quad>
  static ONNXQ_INLINE void multiply_steps(Load load, Quad quad, Ints (&products)[kHeight]) {
    constexpr int kSafeSteps = safe_steps(kBits, kSteps);
    Ints partial[kHeight][kPlanes] = {};
    for_each_step<kSteps>(load, [&](int step, int plane, Words w) ONNXQ_INLINE_LAMBDA {
      ONNXQ_UNROLL
      for (int row = 0; row < kHeight; ++row) {
        partial[row][plane] = dot(partial[row][plane], w, quad(row, step));
        if (plane + 1 < kPlanes || (step + 1) % kSafeSteps != 0) continue;
        products[row] += join_planes(partial[row]);
        partial[row][0] = Ints{};
      }
    });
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
        const auto quad = [=](int row, int step) ONNXQ_INLINE_LAMBDA {
          return load_quad(a[row].codes + run + 4 * step);
        };
        multiply_steps<kRunSteps>(run_loader(codes, stride), quad, products);
      }
      ONNXQ_UNROLL
      for (int row = 0; row < kHeight; ++row) {
        const Affine affine = as_multiplied(chunk.affines[block]);
        const Floats centered =
            multiply_add(affine.zero, splat(a[row].negated_sum), to_floats(products[row]));
        totals[row] = multiply_add(centered * affine.scale, splat(a[row].step), totals[row]);
      }
    }
    ONNXQ_UNROLL
    for (int row = 0; row < kHeight; ++row) store(sums + row * kSpan, totals[row]);
  }
};

}  // namespace
}  // namespace onnxq::cpu

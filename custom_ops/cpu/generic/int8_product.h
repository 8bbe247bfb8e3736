// compute=int8. Each block of A is rounded to int8, and its product with a block of W is
//   (sum(code * a) - zero * sum(a)) * (scale * step).
// The bracket is an exact integer, so a row's result is the same whatever rows come with it.
#pragma once

#include "product.h"
#include "rounded_blocks.h"

namespace onnxq::cpu {
namespace {

// What reads a strip of W, whose codes have 4 or 8 bits by now.
template <int kBits, int kBlock, int kPlanes = PanelForm<kBits>::kPlanes,
          bool kRecentered = kBits == 8 && kSignedCodes>
struct Int8Strips {
  using Block = RoundedBlock<kBlock>;

  // A step multiplies four elements of K, and a run is as many as narrow sums can hold.
  static constexpr int kRun = smaller(kBlock, 32);
  static constexpr int kRunBytes = kRun * kBits / 8;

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
    for (int i = 0; i < kRunBytes / 4; ++i) {
      if (i % 4 == 0) load_transposed(codes + 4 * i, stride, words);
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

// What runs tiles of A against a panel, which is Words[step][strip][plane].
template <int kBits, int kBlock>
struct Int8Panels {
  using Block = RoundedBlock<kBlock>;
  using Form = PanelForm<kBits>;
  static constexpr int kPlanes = Form::kPlanes, kStrips = kTileVectors / kPlanes;
  static constexpr int kRun = smaller(kBlock, Form::kLongestRun), kRunSteps = kRun / 4;
  using Strips = Int8Strips<widened_bits(kBits), kBlock, kPlanes, kBits == 8 && kSignedCodes>;

  static void unpack(const StripChunk& chunk, int strip, void* panel) {
    Words* out = static_cast<Words*>(panel) + strip * kPlanes;
    const uint8_t* codes = chunk.codes.bytes;
    const int64_t stride = chunk.codes.stride;
    for (int block = 0; block < chunk.blocks; ++block) {
      const Ints zero = __builtin_convertvector(chunk.affines[block].zero, Ints);
      const Words centering = Form::kFoldsZero ? Words(Form::kOffset - zero) * 0x01010101 : Words{};
      ONNXQ_NO_UNROLL
      for (int run = 0; run < kBlock; run += Strips::kRun) {
        Strips::for_each_step(codes, stride, [=](int step, int plane, Words w) ONNXQ_INLINE_LAMBDA {
          out[step * kTileVectors + plane] = w + centering;
        });
        codes += Strips::kRunBytes;
        out += Strips::kRun / 4 * kTileVectors;
      }
    }
  }

  template <int kHeight>
  static ONNXQ_INLINE void start_sums(const Block* a, int run,
                                      Ints (&sums)[kHeight][kTileVectors]) {
    ONNXQ_UNROLL
    for (int row = 0; row < kHeight; ++row) {
      const Ints start = Form::kOffset == 0 ? Ints{} : broadcast(a[row].starts + run);
      ONNXQ_UNROLL
      for (int v = 0; v < kTileVectors; ++v) sums[row][v] = start;
    }
  }

  template <int kHeight>
  static ONNXQ_INLINE void multiply_run(const Words* w, const Block* a, int run,
                                        Ints (&sums)[kHeight][kTileVectors]) {
    w += run * kRunSteps * kTileVectors;
    ONNXQ_UNROLL
    for (int step = 0; step < kRunSteps; ++step, w += kTileVectors) {
      ONNXQ_UNROLL
      for (int row = 0; row < kHeight; ++row) {
        const Ints quad = load_quad(a[row].codes + run * kRun + 4 * step);
        ONNXQ_UNROLL
        for (int v = 0; v < kTileVectors; ++v) sums[row][v] = dot(sums[row][v], w[v], quad);
      }
    }
  }

  template <int kHeight>
  static ONNXQ_INLINE void multiply_block(const Words* w, const Block* a,
                                          Ints (&products)[kHeight][kStrips]) {
    if constexpr (kNarrowSums) {
      // Runs are unrolled up to 32 elements, the usual block.
      ONNXQ_NO_UNROLL
      for (int first = 0; first < kBlock / kRun; first += Strips::kRun / kRun) {
        ONNXQ_UNROLL
        for (int run = 0; run < Strips::kRun / kRun; ++run) {
          Ints partial[kHeight][kTileVectors];
          start_sums(a, first + run, partial);
          multiply_run(w, a, first + run, partial);
          ONNXQ_UNROLL
          for (int i = 0; i < kHeight * kStrips; ++i) {
            const int row = i / kStrips, s = i % kStrips;
            products[row][s] += Strips::join_planes(&partial[row][s * kPlanes]);
          }
        }
      }
    } else {
      start_sums(a, 0, products);
      ONNXQ_NO_UNROLL
      for (int run = 0; run < kBlock / kRun; ++run) multiply_run(w, a, run, products);
    }
  }

  // The integer sums fill the registers, so the float sums stay in memory.
  template <int kHeight>
  static void multiply(const Panel& panel, const void* tile, Lookahead ahead, float* sums) {
    const Block* a = static_cast<const Block*>(tile);
    const Words* w = static_cast<const Words*>(panel.weights);
    const Affine* const end = panel.affines + panel.blocks;
    for (const Affine* affine = panel.affines; affine != end; ++affine, a += kHeight) {
      prefetch(ahead.address, kStrips * kLanes * kBlock * kBits / 8);
      ahead.address += ahead.bytes_per_block;

      Ints products[kHeight][kStrips] = {};
      multiply_block(w, a, products);
      w += kBlock / 4 * kTileVectors;
      Affine affines[kStrips];
      ONNXQ_UNROLL
      for (int s = 0; s < kStrips; ++s) {
        affines[s] = Strips::as_multiplied(affine[s * kMostChunkBlocks]);
        if (Form::kOffset != 0) affines[s].zero -= Form::kOffset;
      }
      ONNXQ_UNROLL
      for (int row = 0; row < kHeight; ++row) {
        const Floats step = splat(a[row].step), negated_sum = splat(a[row].negated_sum);
        ONNXQ_UNROLL
        for (int s = 0; s < kStrips; ++s) {
          float* total = sums + row * kSpan + s * kLanes;
          const Floats product = to_floats(products[row][s]);
          const Floats centered =
              Form::kFoldsZero ? product : multiply_add(affines[s].zero, negated_sum, product);
          store(total, multiply_add(centered, affines[s].scale * step, load<Floats>(total)));
        }
      }
      reread_memory();
    }
  }
};

// Widths share whatever code they can. Once widened, 2 and 3 bits are 4. Five bits are 6, but for
// narrow sums and the usual block. Where sums are wide, their panel is multiplied as one of 4 is.
template <int kBits, int kBlock>
struct Int8Kernels {
  static constexpr int kPanelBits = kBits <= 4                                     ? 4
                                    : kBits == 5 && !(kNarrowSums && kBlock == 32) ? 6
                                                                                   : kBits;
  using Panels = Int8Panels<kPanelBits, kBlock>;
  using Multiplier = Int8Panels<(PanelForm<kPanelBits>::kFoldsZero ? 4 : kPanelBits), kBlock>;

  static constexpr int kRows = kTileRows, kStrips = Panels::kStrips;
  static constexpr int kDepth = smaller(kChunk, kPanelBytes / (kTileVectors * kLanes));
  static constexpr auto pack = pack_rounded<kPanelBits, kBlock>;
  static constexpr auto unpack = Panels::unpack;
  template <int kHeight>
  static constexpr Stream stream =
      Int8Strips<widened_bits(kBits), kBlock>::template stream<kHeight>;
  template <int kHeight>
  static constexpr Multiply multiply = Multiplier::template multiply<kHeight>;
};

template <int kBits, int kBlock>
constexpr Product kInt8Product =
    product_of<Int8Kernels<kBits, kBlock>>(sizeof(RoundedBlock<kBlock>));

template <int kBits>
Product int8_product(int block_size) {
  if (block_size == 16) return kInt8Product<kBits, 16>;
  if (block_size == 32) return kInt8Product<kBits, 32>;
  return block_size == 64 ? kInt8Product<kBits, 64> : kInt8Product<kBits, 128>;
}

}  // namespace
}  // namespace onnxq::cpu

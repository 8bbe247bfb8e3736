// compute=float. A is not rounded, and W is turned into floats on its way to the multiplier.
//
// Both methods sum a * (code - zero) over a run of 16, in order, and add that times the scale to
// the total. So a row gets the same bits whatever rows come with it.
#pragma once

#include "product.h"

namespace onnxq::cpu {
namespace {

// The parts that do not depend on the width of a code. A tile is float[run][row][kRun], and the
// panel is Floats[element][strip].
struct FloatTiles {
  static constexpr int kRun = 16;  // the shortest block
  static constexpr int kRows = kMostTileRows;
  static constexpr bool kTakesAnyWidth = false;
  static constexpr int kStrips = kTileVectors;
  static constexpr int kDepth = kPanelBytes / (kStrips * sizeof(Floats));

  static void pack(const float* values, int blocks, int block_size, int row, int rows, void* tile) {
    float* packed = static_cast<float*>(tile) + row * kRun;
    for (int first = 0; first < blocks * block_size; first += kRun) {
      memcpy(packed + first * rows, values + first, kRun * sizeof(float));
    }
  }

  template <int kHeight>
  static void multiply(const Panel& panel, const void* tile, Lookahead ahead, float* sums) {
    const float* a = static_cast<const float*>(tile);
    const Floats* w = static_cast<const Floats*>(panel.weights);
    const int runs = panel.block_size / kRun;
    const int64_t bytes_per_run = ahead.bytes_per_block / runs;
    for (const Affine* affine = panel.affines; affine != panel.affines + panel.blocks; ++affine) {
      for (int run = 0; run < runs; ++run, a += kHeight * kRun) {
        prefetch(ahead.address, kStrips * kLanes * kRun);
        ahead.address += bytes_per_run;
        Floats partial[kHeight][kStrips] = {};
        _Pragma("GCC unroll 4") for (int i = 0; i < kRun; ++i, w += kStrips) {
          ONNXQ_UNROLL
          for (int row = 0; row < kHeight; ++row) {
            const Floats value = splat(a[row * kRun + i]);
            ONNXQ_UNROLL
            for (int s = 0; s < kStrips; ++s)
              partial[row][s] = multiply_add(w[s], value, partial[row][s]);
          }
        }
        ONNXQ_UNROLL
        for (int s = 0; s < kStrips; ++s) {
          const Floats scale = affine[s * kMostChunkBlocks].scale;
          ONNXQ_UNROLL
          for (int row = 0; row < kHeight; ++row) {
            float* total = sums + row * kSpan + s * kLanes;
            store(total, multiply_add(partial[row][s], scale, load<Floats>(total)));
          }
        }
        reread_memory();
      }
    }
  }
};

template <int kBits>
struct FloatKernels : FloatTiles {
  static constexpr int kRunBytes = kRun * kBits / 8;

  // Calls use(i, code - zero) for each element of a run of a strip.
  template <class Use>
  static ONNXQ_INLINE void for_each_element(const uint8_t* codes, int64_t stride, Floats zero,
                                            Use use) {
    Words words[4];
    load_transposed(codes, stride, words);
    ONNXQ_UNROLL
    for (int i = 0; i < kRun; ++i) {
      const Words bytes = kBits == 8 ? words[i / 4] : nibbles(words[i / 8], i % 2);
      use(i, to_floats(byte_of_lanes(bytes, i * kBits / 8 % 4)) - zero);
    }
  }

  template <int kHeight>
  static void stream(const StripChunk& chunk, const void* tile, uintptr_t ahead, float* sums) {
    const float* a = static_cast<const float*>(tile);
    const uint8_t* codes = chunk.codes.bytes;
    for (int block = 0; block < chunk.blocks; ++block) {
      const Affine affine = chunk.affines[block];
      for (int run = 0; run < chunk.block_size; run += kRun) {
        prefetch(ahead, kLanes * kRunBytes);
        Floats partial[kHeight] = {};
        for_each_element(codes, chunk.codes.stride, affine.zero,
                         [&](int i, Floats w) ONNXQ_INLINE_LAMBDA {
                           ONNXQ_UNROLL
                           for (int row = 0; row < kHeight; ++row) {
                             partial[row] = multiply_add(w, splat(a[row * kRun + i]), partial[row]);
                           }
                         });
        ONNXQ_UNROLL
        for (int row = 0; row < kHeight; ++row) {
          float* total = sums + row * kSpan;
          store(total, multiply_add(partial[row], affine.scale, load<Floats>(total)));
        }
        ahead += kLanes * kRunBytes;
        codes += kRunBytes;
        a += kHeight * kRun;
      }
    }
  }

  static void unpack(const StripChunk& chunk, int strip, void* panel, float*) {
    Floats* out = static_cast<Floats*>(panel) + strip;
    const uint8_t* codes = chunk.codes.bytes;
    for (int block = 0; block < chunk.blocks; ++block) {
      for (int run = 0; run < chunk.block_size; run += kRun) {
        for_each_element(codes, chunk.codes.stride, chunk.affines[block].zero,
                         [=](int i, Floats w) ONNXQ_INLINE_LAMBDA { out[i * kStrips] = w; });
        codes += kRunBytes;
        out += kRun * kStrips;
      }
    }
  }
};

template <int kBits>
Product float_product(int block_size) {
  return product_of<FloatKernels<kBits>>(block_size * sizeof(float));
}

}  // namespace
}  // namespace onnxq::cpu

// compute=int8. Each block of A is rounded to int8, and its product with a block of W is
//   (sum(code * a) - zero * sum(a)) * (scale * step).
// The bracket is an exact integer, so a row's result is the same whatever rows come with it.
#pragma once

#include "product.h"

namespace onnxq::cpu {
namespace {

// Added to code - zero, so that 4-bit codes stay unsigned.
constexpr int kCodeOffset = 16;

template <int kBlock>
struct RoundedBlock {
  int8_t codes[kBlock];
  float step;
  float negated_sum;
  int32_t offset_sum;  // times kCodeOffset
};

// The absolute maximum is taken on the bits, where NaN is largest and so reaches the step.
template <int kBlock>
ONNXQ_INLINE float step_of_block(const float* values) {
  Ints largest{};
  ONNXQ_UNROLL
  for (int i = 0; i < kBlock; i += kLanes) {
    largest = larger(largest, load<Ints>(values + i) & 0x7FFFFFFF);
  }
  return reinterpret<float>(largest_lane(largest)) / 127.0f;
}

template <int kBits, int kBlock>
ONNXQ_INLINE void round_block(const float* values, RoundedBlock<kBlock>& block) {
  // Adding 1.5 * 2^23 rounds to nearest even and leaves the integer in the low bits.
  const Floats shift = splat(12582912.0f);
  const Floats divisor = splat(block.step == 0.0f ? 1.0f : block.step);
  Ints sum{};
  for (int first = 0; first < kBlock; first += 16) {
    Ints codes[16 / kLanes];
    ONNXQ_UNROLL
    for (int i = 0; i < 16 / kLanes; ++i) {
      // The clamp acts only if the step is subnormal or not finite.
      const Floats scaled = load<Floats>(values + first + i * kLanes) / divisor;
      const Ints code =
          reinterpret<Ints>(reinterpret<Words>(scaled + shift) - reinterpret<Words>(shift));
      codes[i] = smaller(larger(code, Ints{} - 127), Ints{} + 127);
      sum += codes[i];
    }
    const Bytes16 b = narrow_to_bytes(codes);
    // A word of 4-bit codes unpacks to its even elements and then its odd ones.
    const Bytes16 in_nibble_order = {b[0], b[2],  b[4],  b[6],  b[1], b[3],  b[5],  b[7],
                                     b[8], b[10], b[12], b[14], b[9], b[11], b[13], b[15]};
    store(block.codes + first, kBits == 4 ? in_nibble_order : b);
  }
  const int32_t negated = -reduce_lanes<Ints4>(sum, [](Ints4 a, Ints4 b) { return a + b; });
  block.negated_sum = negated;
  block.offset_sum = negated * kCodeOffset;
}

template <int kBits, int kBlock>
struct Int8Kernels {
  using Block = RoundedBlock<kBlock>;

  // Where sums are narrow, an 8-bit code is multiplied as two planes: its low and high nibbles.
  static constexpr int kPlanes = kBits == 8 && kNarrowSums ? 2 : 1;
  static constexpr bool kRecentered = kBits == 8 && kSignedCodes;
  // Where sums are wide, a panel holds code - zero + kCodeOffset. What must then be taken off is
  // the same in every lane, and the sums start from it, which spares a multiply-add a block.
  static constexpr bool kCenteredPanel = kBits == 4 && !kNarrowSums;
  static constexpr int kRows = kTileRows;
  static constexpr int kStrips = kTileVectors / kPlanes;
  static constexpr int kDepth = smaller(kChunk, kPanelBytes / (kTileVectors * kLanes));
  // A step multiplies four elements of K, and a run is as many as narrow sums can hold.
  static constexpr int kRun = smaller(kBlock, 32);
  static constexpr int kRunSteps = kRun / 4;
  static constexpr int kRunBytes = kRun * kBits / 8;
  static constexpr int kBlockBytes = kBlock * kBits / 8;

  static void pack(const float* values, int blocks, int, int row, int rows, void* tile) {
    Block* packed = static_cast<Block*>(tile) + row;
    // Two loops, so that the divisions of one block need not wait for its reduction.
    for (int b = 0; b < blocks; ++b) {
      packed[b * rows].step = step_of_block<kBlock>(values + b * kBlock);
    }
    for (int b = 0; b < blocks; ++b) round_block<kBits>(values + b * kBlock, packed[b * rows]);
  }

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

  // The panel is Words[step][strip][plane].
  static void unpack(const StripChunk& chunk, int strip, void* panel) {
    Words* out = static_cast<Words*>(panel) + strip * kPlanes;
    const uint8_t* codes = chunk.codes.bytes;
    const int64_t stride = chunk.codes.stride;
    for (int block = 0; block < chunk.blocks; ++block) {
      const Ints zero = __builtin_convertvector(chunk.affines[block].zero, Ints);
      const Words centering = kCenteredPanel ? Words(kCodeOffset - zero) * 0x01010101 : Words{};
      ONNXQ_NO_UNROLL
      for (int run = 0; run < kBlock; run += kRun) {
        for_each_step(codes, stride, [=](int step, int plane, Words w) ONNXQ_INLINE_LAMBDA {
          out[step * kTileVectors + plane] = w + centering;
        });
        codes += kRunBytes;
        out += kRunSteps * kTileVectors;
      }
    }
  }

  template <int kHeight>
  static ONNXQ_INLINE void multiply_run(const Words* w, const Block* a, int run,
                                        Ints (&partial)[kHeight][kTileVectors]) {
    ONNXQ_UNROLL
    for (int step = 0; step < kRunSteps; ++step, w += kTileVectors) {
      ONNXQ_UNROLL
      for (int row = 0; row < kHeight; ++row) {
        const Ints quad = load_quad(a[row].codes + run + 4 * step);
        ONNXQ_UNROLL
        for (int v = 0; v < kTileVectors; ++v) partial[row][v] = dot(partial[row][v], w[v], quad);
      }
    }
  }

  // The integer sums fill the registers, so the float sums stay in memory.
  template <int kHeight>
  static void multiply(const Panel& panel, const void* tile, Lookahead ahead, float* sums) {
    const Block* a = static_cast<const Block*>(tile);
    const Words* w = static_cast<const Words*>(panel.weights);
    const Affine* const end = panel.affines + panel.blocks;
    for (const Affine* affine = panel.affines; affine != end; ++affine, a += kHeight) {
      prefetch(ahead.address, kStrips * kLanes * kBlockBytes);
      ahead.address += ahead.bytes_per_block;

      Ints products[kHeight][kStrips];
      ONNXQ_UNROLL
      for (int i = 0; i < kHeight * kStrips; ++i) {
        products[i / kStrips][i % kStrips] =
            Ints{} + (kCenteredPanel ? a[i / kStrips].offset_sum : 0);
      }
      ONNXQ_NO_UNROLL
      for (int run = 0; run < kBlock; run += kRun, w += kRunSteps * kTileVectors) {
        if constexpr (kNarrowSums) {
          Ints partial[kHeight][kTileVectors] = {};
          multiply_run(w, a, run, partial);
          ONNXQ_UNROLL
          for (int row = 0; row < kHeight; ++row) {
            ONNXQ_UNROLL
            for (int s = 0; s < kStrips; ++s)
              products[row][s] += join_planes(&partial[row][s * kPlanes]);
          }
        } else {
          multiply_run(w, a, run, products);
        }
      }
      Affine affines[kStrips];
      ONNXQ_UNROLL
      for (int s = 0; s < kStrips; ++s) affines[s] = as_multiplied(affine[s * kMostChunkBlocks]);
      ONNXQ_UNROLL
      for (int row = 0; row < kHeight; ++row) {
        const Floats step = splat(a[row].step), negated_sum = splat(a[row].negated_sum);
        ONNXQ_UNROLL
        for (int s = 0; s < kStrips; ++s) {
          float* total = sums + row * kSpan + s * kLanes;
          const Floats product = to_floats(products[row][s]);
          const Floats centered =
              kCenteredPanel ? product : multiply_add(affines[s].zero, negated_sum, product);
          store(total, multiply_add(centered, affines[s].scale * step, load<Floats>(total)));
        }
      }
      reread_memory();
    }
  }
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

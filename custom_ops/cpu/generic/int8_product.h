// compute=int8. Each block of A is rounded to int8, and its product with a block of W is
//   (sum(code * a) - zero * sum(a)) * scale * step.
// The bracket is an exact integer. Every method multiplies it from left to right, and adds the
// blocks in the order of K, so a row gets the same bits whatever rows come with it.
#pragma once

#include "int8_strips.h"

namespace onnxq::cpu {
namespace {

// What runs tiles of A against a panel, which is Words[step][strip][plane]. It has two forms:
// 8-bit codes as they are, and narrower ones centered (see kCodeOffset).
template <bool kCentered, int kBlock>
struct Int8Panels {
  using Block = RoundedBlock<kBlock>;
  using Strips = Int8Strips<kCentered ? 4 : 8, kBlock>;
  static constexpr int kPlanes = Strips::kPlanes, kStrips = kTileVectors / kPlanes;
  static constexpr int kRun = Strips::kRun, kRunSteps = Strips::kRunSteps;

  // Each of many tiles has at most a line to fetch, and a lone tile a whole block of the strips.
  static ONNXQ_INLINE void prefetch_share(Lookahead ahead) {
    constexpr int kUsual = kStrips * kLanes * kBlock / (kCentered ? 2 : 1);
    prefetch(ahead.address);
    if (ahead.bytes_per_block <= kCacheLine) return;
    prefetch(ahead.address + kCacheLine, kUsual - kCacheLine);
    if (kCentered && ahead.bytes_per_block > kUsual) prefetch(ahead.address + kUsual, kUsual / 2);
  }

  template <int kHeight>
  static ONNXQ_INLINE void start_sums(const Block* a, int run,
                                      Ints (&sums)[kHeight][kTileVectors]) {
    ONNXQ_UNROLL
    for (int row = 0; row < kHeight; ++row) {
      const Ints start = kCentered ? Ints{} + a[row].starts[run] : Ints{};
      ONNXQ_UNROLL
      for (int v = 0; v < kTileVectors; ++v) sums[row][v] = start;
    }
  }

  template <int kHeight>
  static ONNXQ_INLINE void multiply_run(const Words* w, const Block* a, int run,
                                        Ints (&sums)[kHeight][kTileVectors]) {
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

  // Likewise, two rows by two steps at a time. An odd row out is paired with itself.
  template <int kHeight, class Sums>
  static ONNXQ_INLINE void multiply_matrices(const Words* w, const Block* a, int run,
                                             Sums (&sums)[kHeight][kTileVectors]) {
    constexpr int kPairs = (kHeight + 1) / 2;
    const auto second = [](int pair) { return smaller(2 * pair + 1, kHeight - 1); };
    Sums squares[kPairs][kTileVectors][2];
    ONNXQ_UNROLL
    for (int i = 0; i < kPairs * kTileVectors; ++i) {
      const int pair = i / kTileVectors, v = i % kTileVectors;
      squares[pair][v][0] = sums[2 * pair][v];
      squares[pair][v][1] = sums[second(pair)][v];
      transpose_halves(squares[pair][v][0], squares[pair][v][1]);
    }
    ONNXQ_UNROLL
    for (int step = 0; step < kRunSteps; step += 2, w += 2 * kTileVectors) {
      const int first = run * kRun + 4 * step;
      ONNXQ_UNROLL
      for (int i = 0; i < 2 * kTileVectors; ++i) {
        ONNXQ_UNROLL
        for (int pair = 0; pair < kPairs; ++pair) {
          Sums& square = squares[pair][i % kTileVectors][i / kTileVectors];
          square =
              dot_matrices(square, w[i], a[2 * pair].codes + first, a[second(pair)].codes + first);
        }
      }
    }
    ONNXQ_UNROLL
    for (int i = 0; i < kPairs * kTileVectors; ++i) {
      const int pair = i / kTileVectors, v = i % kTileVectors;
      transpose_halves(squares[pair][v][0], squares[pair][v][1]);
      sums[second(pair)][v] = squares[pair][v][1];
      sums[2 * pair][v] = squares[pair][v][0];
    }
  }

  // The integer sums fill the registers, so the float sums stay in memory.
  template <int kHeight>
  static void multiply(const Panel& panel, const void* tile, Lookahead ahead, float* sums) {
    const Block* a = static_cast<const Block*>(tile);
    const Words* w = static_cast<const Words*>(panel.weights);
    const Affine* const end = panel.affines + panel.blocks;
    for (const Affine* affine = panel.affines; affine != end; ++affine, a += kHeight) {
      prefetch_share(ahead);
      ahead.address += ahead.bytes_per_block;

      Ints products[kHeight][kStrips] = {};
      if constexpr (!kNarrowSums) start_sums(a, 0, products);
      ONNXQ_NO_UNROLL
      for (int run = 0; run < kBlock / kRun; ++run, w += kRunSteps * kTileVectors) {
        if constexpr (kNarrowSums) {
          Ints partial[kHeight][kTileVectors];
          start_sums(a, run, partial);
          multiply_run(w, a, run, partial);
          ONNXQ_UNROLL
          for (int row = 0; row < kHeight; ++row) {
            ONNXQ_UNROLL
            for (int s = 0; s < kStrips; ++s)
              products[row][s] += Strips::join_planes(&partial[row][s * kPlanes]);
          }
        } else if constexpr (kMatrixDots) {
          multiply_matrices(w, a, run, products);
        } else {
          multiply_run(w, a, run, products);
        }
      }
      Affine affines[kStrips];
      ONNXQ_UNROLL
      for (int s = 0; s < kStrips; ++s) {
        affines[s] = Strips::as_multiplied(affine[s * kMostChunkBlocks]);
      }
      ONNXQ_UNROLL
      for (int row = 0; row < kHeight; ++row) {
        const Floats step = splat(a[row].step), negated_sum = splat(a[row].negated_sum);
        ONNXQ_UNROLL
        for (int s = 0; s < kStrips; ++s) {
          float* total = sums + row * kSpan + s * kLanes;
          const Floats product = to_floats(products[row][s]);
          const Floats centered =
              kCentered ? product : multiply_add(affines[s].zero, negated_sum, product);
          store(total, multiply_add(centered * affines[s].scale, step, load<Floats>(total)));
        }
      }
      reread_memory();
    }
  }

  template <int kHeight>
  static void multiply_checked(const Panel& panel, const void* tile, Lookahead ahead, float* sums) {
    check_and_multiply(multiply<kHeight>, kHeight, panel, static_cast<const Block*>(tile), ahead,
                       sums);
  }

  // The blocks between two that fail the check of checks_sums go to `usual` together.
  static ONNXQ_ONE_COPY void check_and_multiply(Multiply usual, int height, const Panel& panel,
                                                const Block* a, Lookahead ahead, float* sums) {
    // Below 32,767 by more than the rounding of the floats that are compared.
    constexpr float kLargestSum = 32760;
    const auto part = [&](int first, int end) -> Panel {
      return {static_cast<const Words*>(panel.weights) + first * kBlock / 4 * kTileVectors,
              panel.affines + first, nullptr, end - first, kBlock};
    };
    const auto from = [&](int block) -> Lookahead {
      return {ahead.address + block * ahead.bytes_per_block, ahead.bytes_per_block};
    };
    for (int first = 0, end = 0; first < panel.blocks; first = ++end) {
      while (end < panel.blocks &&
             a[end * height].energy * panel.energies[end] <= kLargestSum * kLargestSum) {
        ++end;
      }
      if (end > first) usual(part(first, end), a + first * height, from(first), sums);
      if (end == panel.blocks) break;
      prefetch_share(from(end));
      for (int row = 0; row < height; ++row) {
        multiply_widely(part(end, end + 1), a[end * height + row], sums + row * kSpan);
      }
    }
  }

  // One block of one row, whose narrow sums might not fit. It widens every step, to the same
  // result.
  static ONNXQ_INLINE void multiply_widely(const Panel& panel, const Block& a, float* sums) {
    const Words* w = static_cast<const Words*>(panel.weights);
    Ints products[kStrips] = {};
    ONNXQ_NO_UNROLL
    for (int run = 0; run < kBlock; run += kRun) {
      ONNXQ_UNROLL
      for (int step = 0; step < kRunSteps; ++step, w += kStrips) {
        const Ints quad = load_quad(a.codes + run + 4 * step);
        ONNXQ_UNROLL
        for (int s = 0; s < kStrips; ++s) products[s] += widen_sums(dot(Ints{}, w[s], quad), 1);
      }
    }
    ONNXQ_UNROLL
    for (int s = 0; s < kStrips; ++s) {
      const Floats centered = to_floats(products[s]) + a.negated_sum * kCodeOffset;
      const Floats term = centered * panel.affines[s * kMostChunkBlocks].scale;
      store(sums + s * kLanes, multiply_add(term, splat(a.step), load<Floats>(sums + s * kLanes)));
    }
  }
};

// Widths below 8 bits share their `multiply`.
template <int kBits, int kBlock>
struct Int8Kernels {
  using Panels = Int8Panels<(kBits < 8), kBlock>;
  using Strips = Int8Strips<kBits, kBlock>;

  static constexpr int kRows = kTileRows, kStrips = Panels::kStrips;
  static constexpr int kDepth = smaller(kChunk, kPanelBytes / (kTileVectors * kLanes));
  static constexpr bool kTakesAnyWidth = true;
  // Widened widths differ only in whether their sums are checked.
  static constexpr int kPackedAs = checks_sums(kBits) ? 6 : is_widened(kBits) ? 3 : kBits;
  static constexpr auto pack = pack_rounded<kPackedAs, kBlock>;
  template <int kHeight>
  static constexpr Stream stream = Strips::template stream<kHeight>;

  template <int kHeight>
  static constexpr Multiply choose_multiply() {
    if constexpr (checks_sums(kBits)) return Panels::template multiply_checked<kHeight>;
    return Panels::template multiply<kHeight>;
  }
  template <int kHeight>
  static constexpr Multiply multiply = choose_multiply<kHeight>();

  // Turns two steps of four columns into the first two columns' eight codes, and the last two's.
  template <class Vector>
  static ONNXQ_INLINE void pair_steps(Vector* run) {
    ONNXQ_UNROLL
    for (int step = 0; step < Strips::kRunSteps; step += 2) {
      Vector &first = run[step * kTileVectors], &second = run[(step + 1) * kTileVectors];
      const Vector a = first, b = second;
      first = Vector{a[0], b[0], a[1], b[1]};
      second = Vector{a[2], b[2], a[3], b[3]};
    }
  }

  static void unpack(const StripChunk& chunk, int strip, void* panel, float* energies) {
    Words* out = static_cast<Words*>(panel) + strip * Strips::kPlanes;
    const uint8_t* codes = chunk.codes.bytes;
    const int64_t stride = chunk.codes.stride;
    Words lane_energies[kDepth / kBlock];
    for (int block = 0; block < chunk.blocks; ++block) {
      const Ints zero = __builtin_convertvector(chunk.affines[block].zero, Ints);
      const Words centering = kBits < 8 ? Words(kCodeOffset - zero) * 0x01010101 : Words{};
      UnsignedShorts largest{};
      ONNXQ_NO_UNROLL
      for (int run = 0; run < kBlock; run += Strips::kRun) {
        // With d = code - zero, `dot` adds up (d + 64)(d - 64), two to a step.
        constexpr uint16_t kMissing = Strips::kRunSteps * 2 * kCodeOffset * kCodeOffset % 65536;
        Ints squares = Ints(UnsignedShorts{} + kMissing);
        Strips::template for_each_step<Strips::kRunSteps>(
            Strips::run_loader(codes, stride),
            [&](int step, int plane, Words w) ONNXQ_INLINE_LAMBDA {
              out[step * kTileVectors + plane] = w += centering;
              if (checks_sums(kBits)) squares = dot(squares, w, Ints(w ^ 0x80808080));
            });
        if constexpr (kMatrixDots) pair_steps(out);
        largest = larger(largest, UnsignedShorts(squares));
        codes += Strips::kRunBytes;
        out += Strips::kRunSteps * kTileVectors;
      }
      if (checks_sums(kBits)) lane_energies[block] = Words(largest);
    }
    // Apart from the loop above, which would wait for each reduction.
    for (int block = 0; checks_sums(kBits) && block < chunk.blocks; ++block) {
      const Words halves = lane_energies[block];
      const float energy = largest_lane(Ints(larger(halves >> 16, halves & 0xFFFF)));
      energies[block] = strip == 0 ? energy : larger(energy, energies[block]);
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

// A shortcut for decoding with compute=int8.
//
// With very few rows of A, gathering a strip's codes, scales and zeros from many rows of W costs
// more than multiplying them. Here a strip is read as it lies, row after row, in stretches. A lane
// takes a piece of a stretch (row_pieces.h), and a row may end at any lane. A is laid out to match:
// repeated until it ends where a stretch does.
//
// That gives one term for each block, in the order of memory. Only these are transposed, to be
// added in the order of K, as every other method adds them.
#pragma once

#include "row_pieces.h"
#include "row_zeros.h"

namespace onnxq::cpu {
namespace {

// How far ahead each run is prefetched. A block's codes are 8 or more times the size of its scale.
constexpr int kCodeLead = 2048, kScaleLead = kCodeLead / 4, kZeroLead = kCodeLead / 16;

// Consecutive rows of W, and where their sums go.
struct RowRun {
  const uint8_t *codes, *scales, *zeros;
  float* sums;
};

// With one row of A, two runs of W take turns: a core reads two long runs of memory faster than
// one, since each gets a hardware prefetcher. With more, multiplying is the limit.
constexpr int runs_at_once(int64_t m) { return m == 1 ? 2 : 1; }

// After how many vectors of kLanes a row of `count` things starts in the first lane again.
int64_t period_of(int64_t count) { return count / smaller<int64_t>(count & -count, kLanes); }

// What goes with kLanes consecutive blocks of W. It is the same in every strip.
struct BlockGroup {
  Floats negated_sums[kMostStreamedRows];
  ZeroPlaces zeros;
  const RoundedStretch* stretches;  // [piece of a block][row of A]
  const BlockGroup* next;
};

// A, as the shortcut reads it. With no pieces to a block, it is empty.
struct RowLayout {
  RowLayout(int64_t m, int64_t row_blocks, int block_pieces)
      : rows(block_pieces > 0 ? m : 0),
        blocks(row_blocks),
        group_count(block_pieces > 0 ? period_of(blocks) : 0),
        stretch_period(block_pieces > 0 ? period_of(blocks * block_pieces) : 0),
        stretch_count(stretch_period + larger(block_pieces - 1, 0)) {}

  const int64_t rows, blocks, group_count, stretch_period;
  const int64_t stretch_count;  // some repeat, so that each group's are consecutive
  const Scratch for_groups{group_count * sizeof(BlockGroup) + rows * blocks * sizeof(float)};
  const Scratch for_stretches{stretch_count * rows * sizeof(RoundedStretch)};
  BlockGroup* const groups = reinterpret_cast<BlockGroup*>(for_groups.data);
  float* const steps = reinterpret_cast<float*>(groups + group_count);  // [block][row]
  RoundedStretch* const stretches = reinterpret_cast<RoundedStretch*>(for_stretches.data);
};

// Writes the sums of one strip of each run. `terms` is [run][row of A][column][block].
template <int kHeight>
void add_terms(const float* terms, const RowLayout& a, const RowRun* runs, int column) {
  constexpr int kChains = runs_at_once(kHeight) * kHeight;
  const int64_t blocks = a.blocks;
  const float* const steps = a.steps;
  Floats totals[kChains] = {};
  const auto add_blocks = [&](int64_t first, int count) ONNXQ_INLINE_LAMBDA {
    ONNXQ_UNROLL
    for (int chain = 0; chain < kChains; ++chain) {
      const float* own = terms + chain * kLanes * blocks + first;
      Words four[4];
      load_transposed(reinterpret_cast<const uint8_t*>(own), blocks * sizeof(float), four);
      ONNXQ_UNROLL
      for (int i = 0; i < 4; ++i) {
        if (i == count) break;
        const Floats step = splat(steps[(first + i) * kHeight + chain % kHeight]);
        totals[chain] = multiply_add(Floats(four[i]), step, totals[chain]);
      }
    }
  };
  int64_t block = 0;
  for (; block + 4 <= blocks; block += 4) add_blocks(block, 4);
  if (block < blocks) add_blocks(block, blocks - block);
  ONNXQ_UNROLL
  for (int chain = 0; chain < kChains; ++chain) {
    store(runs[chain / kHeight].sums + chain % kHeight * kSpan + column, totals[chain]);
  }
}

template <int kBits, int kBlock, class Lanes = LaneNumbers>
struct RowKernels;

template <int kBits, int kBlock, int... kLane>
struct RowKernels<kBits, kBlock, std::integer_sequence<int, kLane...>> {
  using Pieces = RowPieces<kBits>;
  using Block = RoundedBlock<kBlock>;
  static constexpr int kPiece = Pieces::kCodes, kBlockPieces = kBlock / kPiece;
  static constexpr int kStretchBytes = kLanes * Pieces::kBytes;

  // From a tile, which is [block][row].
  static void lay_out(const OnnxqWeight& w, const void* tile, const RowLayout& a) {
    const auto* blocks = static_cast<const Block*>(tile);
    const int rows = a.rows;
    ONNXQ_NO_UNROLL
    for (int64_t i = 0; i < a.blocks * rows; ++i) a.steps[i] = blocks[i].step;
    for (int row = 0; row < rows; ++row) {
      uint64_t piece = 0;
      for (int64_t i = 0; i < a.stretch_count; ++i) {
        fill_stretch(blocks + row, rows, piece, a.blocks * kBlockPieces,
                     a.stretches[i * rows + row]);
      }
    }
    for (int64_t i = 0, block = 0, stretch = 0; i < a.group_count; ++i) {
      BlockGroup& group = a.groups[i];
      group.zeros = place_zeros<kBits>(a.blocks, block, w.zeros);
      group.stretches = a.stretches + stretch * rows;
      group.next = i + 1 < a.group_count ? &group + 1 : a.groups;
      ONNXQ_NO_UNROLL
      for (int lane = 0; lane < kLanes; ++lane, block = block + 1 == a.blocks ? 0 : block + 1) {
        for (int row = 0; row < rows; ++row) {
          group.negated_sums[row][lane] = blocks[block * rows + row].negated_sum;
        }
      }
      stretch = uint32_t(stretch + kBlockPieces) % uint32_t(a.stretch_period);
    }
  }

  // Sets the sums of `count` rows of each run, which must be whole strips. `terms` has room for a
  // strip of each run and row of A, and a vector more.
  template <int kHeight>
  static void stream(const RowRun* given, int count, int scale_bytes, const RowLayout& a,
                     float* terms) {
    constexpr int kRuns = runs_at_once(kHeight);
    RowRun runs[kRuns];
    ONNXQ_UNROLL
    for (int run = 0; run < kRuns; ++run) {
      runs[run] = given[run];
      if (!runs[run].zeros) runs[run].zeros = kMiddleZero<kBits>;
    }
    const int64_t blocks = a.blocks;
    for (int column = 0; column < count; column += kLanes) {
      const BlockGroup* group = a.groups;
      for (float *out = terms, *end = terms + kLanes * blocks; out != end; out += kLanes) {
        Ints products[kRuns][kBlockPieces][kHeight];
        _Pragma("GCC unroll 2") for (int i = 0; i < kBlockPieces; ++i) {
          ONNXQ_UNROLL
          for (int run = 0; run < kRuns; ++run) {
            prefetch<kSecondLevel>(address_of(runs[run].codes) + kCodeLead, kStretchBytes);
            Pieces::multiply(runs[run].codes, group->stretches + i * kHeight, products[run][i]);
            runs[run].codes += kStretchBytes;
            if (kRuns > 1) reread_memory();
          }
        }
        ONNXQ_UNROLL
        for (int run = 0; run < kRuns; ++run) {
          const Affine affine = take_affine(runs[run], scale_bytes, group->zeros);
          ONNXQ_UNROLL
          for (int row = 0; row < kHeight; ++row) {
            const Floats product = to_floats(join_pieces<kBlockPieces>(products[run], row));
            store(out + (run * kHeight + row) * kLanes * blocks,
                  multiply_add(affine.zero, group->negated_sums[row], product) * affine.scale);
          }
        }
        group = group->next;
      }
      add_terms<kHeight>(terms, a, given, column);
    }
  }

 private:
  // Moves `piece` on to the next stretch's first.
  static ONNXQ_INLINE void fill_stretch(const Block* blocks, int stride, uint64_t& piece,
                                        uint64_t pieces, RoundedStretch& stretch) {
    uint8_t codes[kLanes * kPiece];
    ONNXQ_UNROLL
    for (int i = 0; i < kLanes; ++i, piece = piece + 1 == pieces ? 0 : piece + 1) {
      const Block& block = blocks[piece / kBlockPieces * stride];
      memcpy(codes + i * kPiece, block.codes + piece % kBlockPieces * kPiece, kPiece);
    }
    ONNXQ_UNROLL
    for (int quad = 0; quad < kPiece / 4; quad += 4) {
      Words quads[4];
      ONNXQ_UNROLL
      for (int i = 0; i < 4; ++i) {
        quads[i] = load_quarters(codes + i * (kLanes / 4) * kPiece + 4 * quad, kPiece);
      }
      Pieces::arrange(quads);
      ONNXQ_UNROLL
      for (int i = 0; i < 4; ++i) stretch.quads[quad + i] = Ints(quads[i]);
    }
  }

  // Where a piece of two stretches is, in their products side by side.
  static constexpr int lane_of_two(int piece) {
    return piece / kLanes * kLanes + lane_of_piece(piece % kLanes);
  }

  // From the products of kCount stretches, the sums of every kCount pieces in order.
  template <int kCount, int kHeight>
  static ONNXQ_INLINE Ints join_pieces(const Ints (*products)[kHeight], int row) {
    if constexpr (kCount == 1) {
      return pick_lanes<lane_of_piece(kLane)...>(products[0][row], Ints{});
    } else if constexpr (kCount == 2) {
      const Ints a = products[0][row], b = products[1][row];
      return pick_lanes<lane_of_two(2 * kLane)...>(a, b) +
             pick_lanes<lane_of_two(2 * kLane + 1)...>(a, b);
    } else {
      const Ints a = join_pieces<kCount / 2>(products, row);
      const Ints b = join_pieces<kCount / 2>(products + kCount / 2, row);
      return pick_lanes<2 * kLane...>(a, b) + pick_lanes<2 * kLane + 1 ...>(a, b);
    }
  }

  // Those of the next kLanes blocks, which the run then moves past.
  static ONNXQ_INLINE Affine take_affine(RowRun& w, int scale_bytes, const ZeroPlaces& places) {
    prefetch<kSecondLevel>(address_of(w.scales) + kScaleLead);
    const Floats scale =
        scale_bytes == 2 ? floats_from_halves(load<Halves>(w.scales)) : load<Floats>(w.scales);
    w.scales += kLanes * scale_bytes;
    prefetch<kSecondLevel>(address_of(w.zeros) + kZeroLead);
    return {scale, take_zeros<kBits>(places, w.zeros)};
  }
};

struct RowProduct {
  int block_pieces = 0;  // none if the shortcut does not apply
  void (*lay_out)(const OnnxqWeight& w, const void* tile, const RowLayout& a) = nullptr;
  void (*stream)(const RowRun* runs, int count, int scale_bytes, const RowLayout& a,
                 float* terms) = nullptr;
};

template <int kBits, int kBlock>
RowProduct row_product_of(const OnnxqQuantMatMul& op) {
  // Four lanes gather a strip at no extra cost, so there would be nothing to gain.
  if constexpr (kLanes > 4) {
    using Kernels = RowKernels<kBits, kBlock>;
    constexpr decltype(RowProduct::stream) kStreams[kMostStreamedRows] = {
        Kernels::template stream<1>, Kernels::template stream<2>, Kernels::template stream<3>,
        Kernels::template stream<4>};
    return {Kernels::kBlockPieces, Kernels::lay_out, kStreams[op.m - 1]};
  }
  return {};
}

RowProduct row_product(const OnnxqQuantMatMul& op) {
  const int block_size = op.weight.block_size;
  if (op.compute != ONNXQ_COMPUTE_INT8 || block_size < 32) return {};
  if (blocks_per_row(op.weight) < kFewestRowBlocks) return {};
  return with_any_code_width(op.weight.bits, [&](auto width) {
    constexpr int kBits = decltype(width)::kBits;
    if (block_size == 32) return row_product_of<kBits, 32>(op);
    return block_size == 64 ? row_product_of<kBits, 64>(op) : row_product_of<kBits, 128>(op);
  });
}

}  // namespace
}  // namespace onnxq::cpu

// A shortcut for decoding with 4-bit weights and compute=int8.
//
// With very few rows of A, gathering a strip's codes, scales and zeros from many rows of W costs
// more than multiplying them. Here the lanes run along one row of W instead, which takes only
// plain loads. A row is covered by long stretches of four vectors of codes, then by short ones of
// one vector. Any blocks that remain go the usual way.
#pragma once

#include <utility>

#include "int8_product.h"

namespace onnxq::cpu {
namespace {

// The elements in a quarter of a vector of codes.
constexpr int kPiece = 32;

// A stretch of one row of A, in the lanes where its codes will be.
struct RoundedStretch {
  Ints quads[kPiece / 4];
  Floats step, negated_sum;
};

// A long stretch is transposed to give each lane a piece; a short one leaves a piece in four lanes.
template <int kBlock, int kVectors, class Lanes = std::make_integer_sequence<int, kLanes>>
struct Stretch;

template <int kBlock, int kVectors, int... kLane>
struct Stretch<kBlock, kVectors, std::integer_sequence<int, kLane...>> {
  static constexpr int kBytes = kVectors * sizeof(Words), kBlocks = 2 * kBytes / kBlock;

  static constexpr int first_element(int lane) {
    return kVectors == 1 ? 8 * lane : kPiece * (lane % 4 * (kLanes / 4) + lane / 4);
  }

  static constexpr int block_in_lane(int lane) { return first_element(lane) / kBlock; }

  // The blocks of this row of A are `stride` apart.
  static void regroup(const RoundedBlock<kBlock>* blocks, int stride, RoundedStretch& out) {
    uint8_t pieces[kLanes * kPiece] = {};
    (memcpy(pieces + kLane * kPiece,
            blocks[block_in_lane(kLane) * stride].codes + first_element(kLane) % kBlock,
            8 * kVectors),
     ...);
    Ints sum{};
    ONNXQ_UNROLL
    for (int first = 0; first < 2 * kVectors; first += 4) {
      Words quads[4];
      load_transposed(pieces + 4 * first, kPiece, quads);
      ONNXQ_UNROLL
      for (int i = 0; i < 4; ++i) {
        out.quads[first + i] = Ints(quads[i]);
        sum = dot(sum, Words{} + 0x01010101, Ints(quads[i]));
      }
    }
    out.step = Floats{blocks[block_in_lane(kLane) * stride].step...};
    out.negated_sum = to_floats(widen_sums(sum, -1));
  }

  static ONNXQ_INLINE Floats load_scales(const uint8_t* scales, bool are_halves) {
    const Floats in_order = are_halves ? floats_from_halves(load_start<Halves, 2 * kBlocks>(scales))
                                       : load_start<Floats, 4 * kBlocks>(scales);
    return Floats{in_order[block_in_lane(kLane)]...};
  }

  static ONNXQ_INLINE Floats load_zeros(const uint8_t* zeros) {
    static_assert(kBlocks % 2 == 0, "a stretch's zeros must be whole bytes");
    constexpr int kWordBytes = smaller(kBlocks / 2, 4);
    const Words words = {load_start<uint32_t, kWordBytes>(zeros + block_in_lane(kLane) / 8 * 4)...};
    return to_floats((words >> Words{block_in_lane(kLane) % 8 * 4 ...}) & 15);
  }

  template <int kHeight>
  static ONNXQ_INLINE void multiply(const uint8_t* codes, const Affine& affine,
                                    const RoundedStretch* a, Floats (&totals)[kHeight]) {
    Words words[4];
    ONNXQ_UNROLL
    for (int i = 0; i < kVectors; ++i) words[i] = load<Words>(codes + i * sizeof(Words));
    if (kVectors == 4) transpose_quarters(words);
    Ints products[kHeight] = {};
    ONNXQ_UNROLL
    for (int step = 0; step < 2 * kVectors; ++step) {
      const Words w = nibbles(words[step / 2], step % 2);
      ONNXQ_UNROLL
      for (int row = 0; row < kHeight; ++row)
        products[row] = dot(products[row], w, a[row].quads[step]);
    }
    ONNXQ_UNROLL
    for (int row = 0; row < kHeight; ++row) {
      totals[row] = add_block(totals[row], widen_sums(products[row], 1), affine, a[row].step,
                              a[row].negated_sum);
    }
  }
};

// How many stretches of each kind cover a row.
struct Cover {
  int64_t longs = 0, shorts = 0;
};

// The rows of W that a task takes. With one row of A there are two runs of them, far apart: a core
// reads two long runs of memory faster than one, since each gets a hardware prefetcher. With more
// rows of A, multiplying is the limit and the registers are full.
struct RowRuns {
  WeightRows first;
  int64_t gap;  // in rows, to the second run
  int paired;   // the rows in the second run, which is no longer than the first
};

template <int kBlock>
struct RowKernels {
  using Long = Stretch<kBlock, 4>;
  using Short = Stretch<kBlock, 1>;
  static constexpr bool kHasShorts = kBlock == kPiece;

  // From a tile, [block][row], to [stretch][row].
  static void regroup(const void* tile, int rows, Cover cover, RoundedStretch* out) {
    const auto* blocks = static_cast<const RoundedBlock<kBlock>*>(tile);
    for (int64_t i = 0; i < cover.longs; ++i, blocks += Long::kBlocks * rows) {
      for (int row = 0; row < rows; ++row) Long::regroup(blocks + row, rows, *out++);
    }
    if constexpr (kHasShorts) {
      for (int64_t i = 0; i < cover.shorts; ++i, blocks += Short::kBlocks * rows) {
        for (int row = 0; row < rows; ++row) Short::regroup(blocks + row, rows, *out++);
      }
    }
  }

  // Multiplies kRuns rows of W, `gap` apart, which take turns a stretch at a time. The second
  // run's sums go where those of a second row of A would.
  template <int kHeight, int kRuns, bool kDefaultFormat>
  static ONNXQ_INLINE void multiply_rows(const WeightRows& w, int64_t first, int64_t gap,
                                         Cover cover, const RoundedStretch* a, float* sums) {
    constexpr int kLead = kLeadBytes / kRuns;
    const bool has_half_scales = kDefaultFormat || w.has_half_scales;
    const bool has_zeros = kDefaultFormat || w.zeros.bytes;
    const uint8_t* codes = w.codes.bytes + first * w.codes.stride;
    const uint8_t* scales = w.scales.bytes + first * w.scales.stride;
    const uint8_t* zeros = w.zeros.bytes + first * w.zeros.stride;
    const int64_t code_gap = gap * w.codes.stride, scale_gap = gap * w.scales.stride,
                  zero_gap = gap * w.zeros.stride;
    Floats totals[kRuns][kHeight] = {};
    const auto multiply = [&](auto kind, int64_t count) __attribute__((always_inline)) {
      using Kind = decltype(kind);
      for (const RoundedStretch* end = a + count * kHeight; a != end; a += kHeight) {
        ONNXQ_UNROLL
        for (int run = 0; run < kRuns; ++run) {
          prefetch(address_of(codes) + run * code_gap + kLead, Kind::kBytes);
          prefetch(address_of(scales) + run * scale_gap + kLead / 4);
          const Affine affine = {Kind::load_scales(scales + run * scale_gap, has_half_scales),
                                 has_zeros ? Kind::load_zeros(zeros + run * zero_gap) : splat(8)};
          Kind::multiply(codes + run * code_gap, affine, a, totals[run]);
          if (kRuns > 1) reread_memory();
        }
        codes += Kind::kBytes;
        scales += Kind::kBlocks * (has_half_scales ? 2 : 4);
        if (has_zeros) zeros += Kind::kBlocks / 2;
      }
    };
    multiply(Long{}, cover.longs);
    if constexpr (kHasShorts) multiply(Short{}, cover.shorts);
    ONNXQ_UNROLL
    for (int run = 0; run < kRuns; ++run) {
      if (!kHasShorts) prefetch(address_of(codes) + run * code_gap + kLead, Long::kBytes);
      if (has_zeros) prefetch(address_of(zeros) + run * zero_gap + kLead / 8);
      ONNXQ_UNROLL
      for (int row = 0; row < kHeight; ++row) {
        sums[(row + run) * kSpan + first] = sum_of_lanes(totals[run][row]);
      }
    }
  }

  template <int kHeight, bool kDefaultFormat>
  static ONNXQ_INLINE void multiply_all(const RowRuns runs, Cover cover, const RoundedStretch* a,
                                        float* sums) {
    int row = 0;
    if constexpr (kHeight == 1) {
      for (; row < runs.paired; ++row)
        multiply_rows<1, 2, kDefaultFormat>(runs.first, row, runs.gap, cover, a, sums);
    }
    for (; row < runs.first.count; ++row)
      multiply_rows<kHeight, 1, kDefaultFormat>(runs.first, row, 0, cover, a, sums);
  }

  // Unlike the other kernels this sets the sums, so it must run first.
  template <int kHeight>
  static void stream(const RowRuns& runs, Cover cover, const RoundedStretch* a, float* sums) {
    if (kBlock == 32 && runs.first.has_half_scales && runs.first.zeros.bytes) {
      multiply_all<kHeight, true>(runs, cover, a, sums);  // the default gets loops without branches
    } else {
      multiply_all<kHeight, false>(runs, cover, a, sums);
    }
  }
};

struct RowProduct {
  int64_t blocks = 0;  // at the start of each row; none if the shortcut does not apply
  Cover cover;
  void (*regroup)(const void* tile, int rows, Cover cover, RoundedStretch* out) = nullptr;
  void (*stream)(const RowRuns& runs, Cover cover, const RoundedStretch* a, float* sums) = nullptr;
};

template <int kBlock>
RowProduct row_product_of(const OnnxqMatMul& op) {
  // Four lanes gather a strip at no extra cost, so there would be nothing to gain.
  if constexpr (kLanes > 4) {
    using Kernels = RowKernels<kBlock>;
    constexpr decltype(RowProduct::stream) kStreams[kMostStreamedRows] = {
        Kernels::template stream<1>, Kernels::template stream<2>, Kernels::template stream<3>,
        Kernels::template stream<4>};
    constexpr int kLong = Kernels::Long::kBlocks, kShort = Kernels::Short::kBlocks;
    const int64_t blocks = blocks_per_row(op.weight);
    Cover cover = {blocks / kLong};
    if constexpr (Kernels::kHasShorts) cover.shorts = blocks % kLong / kShort;
    return {cover.longs * kLong + cover.shorts * kShort, cover, Kernels::regroup,
            kStreams[op.m - 1]};
  }
  return {};
}

RowProduct row_product(const OnnxqMatMul& op) {
  const int block_size = op.weight.block_size;
  if (op.compute != ONNXQ_COMPUTE_INT8 || op.weight.bits != 4 || block_size < kPiece) return {};
  if (block_size == 32) return row_product_of<32>(op);
  return block_size == 64 ? row_product_of<64>(op) : row_product_of<128>(op);
}

}  // namespace
}  // namespace onnxq::cpu

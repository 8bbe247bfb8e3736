// A shortcut for decoding with compute=int8.
//
// With very few rows of A, gathering a strip's codes, scales and zeros from many rows of W costs
// more than multiplying them. Here W is read as it lies, row after row without a pause, in
// stretches. A lane takes a piece of a stretch (row_pieces.h), and a row may end at any lane. A is
// laid out to match: repeated until it ends where a stretch does.
#pragma once

#include <utility>

#include "row_pieces.h"

namespace onnxq::cpu {
namespace {

// How far ahead each run is prefetched. A block's codes are 8 or more times the size of its scale.
constexpr int kCodeLead = 4096, kScaleLead = kCodeLead / 4, kZeroLead = kCodeLead / 16;
// Codes then move on to the first-level cache, this far ahead.
constexpr int kNearLead = 512;

// Consecutive rows of W, with no gap after a row's zeros, and where their sums go.
struct RowRun {
  const uint8_t *codes, *scales, *zeros;
  float* sums;
};

struct RowShape {
  int64_t pieces;  // in a row; at least kLanes, so that a stretch ends no more than one
  int block_size, scale_bytes;
};

// With one row of A, two runs of W take turns: a core reads two long runs of memory faster than
// one, since each gets a hardware prefetcher. With more, multiplying is the limit.
constexpr int runs_at_once(int64_t m) { return m == 1 ? 2 : 1; }

using LaneNumbers = std::make_integer_sequence<int, kLanes>;

// What depends on the size of a block: the layout of A, and each lane's scale and zero.
template <int kBits, int kBlock, class Lanes = LaneNumbers>
struct RowBlocks;

template <int kBits, int kBlock, int... kLane>
struct RowBlocks<kBits, kBlock, std::integer_sequence<int, kLane...>> {
  using Pieces = RowPieces<kBits>;
  static constexpr int kPiece = Pieces::kCodes, kBlockPieces = kBlock / kPiece;
  static constexpr int kZeroBits = Pieces::kZeroBits;
  static constexpr int kBlocks = kLanes / kBlockPieces, kZeroBytes = kBlocks * kZeroBits / 8;

  static constexpr int block_in_lane(int lane) { return piece_in_lane(lane) / kBlockPieces; }

  // From a tile, [block][row], to [stretch][row].
  static void regroup(const void* tile, int rows, int64_t pieces, RoundedStretch* out) {
    const auto* blocks = static_cast<const RoundedBlock<kBlock>*>(tile);
    int64_t first = 0;
    do {
      for (int row = 0; row < rows; ++row) *out++ = stretch_at(blocks + row, rows, first, pieces);
      first = wrapped(first + kLanes, pieces);
    } while (first != 0);
  }

  static ONNXQ_INLINE uint64_t wrapped(int64_t piece, int64_t pieces) {
    return piece < pieces ? piece : piece - pieces;
  }

  static ONNXQ_INLINE RoundedStretch stretch_at(const RoundedBlock<kBlock>* blocks, int stride,
                                                int64_t first, int64_t pieces) {
    uint8_t codes[kLanes * kPiece];
    float steps[kLanes];
    ONNXQ_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) {
      const uint64_t piece = wrapped(first + piece_in_lane(lane), pieces);
      const RoundedBlock<kBlock>& block = blocks[piece / kBlockPieces * stride];
      ONNXQ_UNROLL
      for (int i = 0; i < kPiece; i += 16) {
        const auto sixteen = load<Bytes16>(block.codes + piece % kBlockPieces * kPiece + i);
        store(codes + lane * kPiece + i, Pieces::in_order(sixteen));
      }
      steps[lane] = block.step;
    }
    RoundedStretch stretch;
    Ints sum{};
    ONNXQ_UNROLL
    for (int quad = 0; quad < kPiece / 4; quad += 4) {
      Words quads[4];
      load_transposed(codes + 4 * quad, kPiece, quads);
      ONNXQ_UNROLL
      for (int i = 0; i < 4; ++i) {
        stretch.quads[quad + i] = Ints(quads[i]);
        sum = dot(sum, Words{} + 0x01010101, Ints(quads[i]));
      }
    }
    stretch.step = load<Floats>(steps);
    stretch.negated_sum = to_floats(widen_sums(sum, -1));
    return stretch;
  }

  static ONNXQ_INLINE Floats load_scales(const uint8_t* scales, int scale_bytes) {
    const Floats in_order = scale_bytes == 2
                                ? floats_from_halves(load_start<Halves, 2 * kBlocks>(scales))
                                : load_start<Floats, 4 * kBlocks>(scales);
    return Floats{in_order[block_in_lane(kLane)]...};
  }

  static ONNXQ_INLINE Floats load_zeros(const uint8_t* zeros) {
    static_assert(kZeroBytes >= 1);
    if constexpr (kZeroBytes > 8) {
      const Floats in_order = to_floats(load_widened(zeros));
      return Floats{in_order[block_in_lane(kLane)]...};
    } else {
      const Words words = kZeroBytes == 8
                              ? Words(Longs{} + load<uint64_t>(zeros))
                              : Words{} + load_start<uint32_t, smaller(kZeroBytes, 4)>(zeros);
      const Words shifts = {block_in_lane(kLane) * kZeroBits % 32 ...};
      return to_floats((words >> shifts) & ((1 << kZeroBits) - 1));
    }
  }

  // Those of the stretch that the run is at, which then moves past them.
  static ONNXQ_INLINE Affine take_affine(RowRun& w, int scale_bytes, bool has_zeros) {
    Affine affine;
    affine.scale = load_scales(w.scales, scale_bytes);
    affine.zero = has_zeros ? load_zeros(w.zeros) : splat(middle_code(kBits));
    w.scales += kBlocks * scale_bytes;
    if (has_zeros) w.zeros += kZeroBytes;
    return affine;
  }
};

// One loop serves every size of block, since a copy for each takes long to compile.
template <int kBits, class Lanes = LaneNumbers>
struct RowKernels;

template <int kBits, int... kLane>
struct RowKernels<kBits, std::integer_sequence<int, kLane...>> {
  static constexpr int kStretchBytes = kLanes * RowPieces<kBits>::kBytes;

  static ONNXQ_INLINE Affine take_affine(RowRun& w, RowShape shape, bool has_zeros) {
    const int bytes = shape.scale_bytes;
    if (shape.block_size == 32) return RowBlocks<kBits, 32>::take_affine(w, bytes, has_zeros);
    if (shape.block_size == 64) return RowBlocks<kBits, 64>::take_affine(w, bytes, has_zeros);
    return RowBlocks<kBits, 128>::take_affine(w, bytes, has_zeros);
  }

  // What each lane's piece adds to the sum of its row. The run moves on to its next stretch.
  template <int kHeight>
  static ONNXQ_INLINE void multiply(RowRun& w, RowShape shape, bool has_zeros,
                                    const RoundedStretch* a, Floats (&terms)[kHeight]) {
    Ints products[kHeight];
    RowPieces<kBits>::multiply(w.codes, a, products);
    w.codes += kStretchBytes;
    const Affine affine = take_affine(w, shape, has_zeros);
    ONNXQ_UNROLL
    for (int row = 0; row < kHeight; ++row) {
      const Floats centered =
          multiply_add(affine.zero, a[row].negated_sum, to_floats(products[row]));
      terms[row] = centered * (affine.scale * a[row].step);
    }
  }

  // Sets the sums of `count` rows of each run, which must end where a stretch does.
  template <int kHeight>
  static void stream(const RowRun* runs, int count, RowShape shape, const RoundedStretch* a) {
    // What a default rewrite writes gets loops without branches on the format. At 5 and 6 bits, the
    // branches show only with one row.
    constexpr bool kUsualZeros = kBits < 8, kIsWideRow = (kBits == 5 || kBits == 6) && kHeight == 1;
    const bool has_zeros = runs[0].zeros,
               is_usual = shape.scale_bytes == 2 && has_zeros == kUsualZeros;
    if ((kIsWideRow || !is_widened(kBits)) && is_usual && shape.block_size == 32) {
      stream_as<kHeight>(runs, count, {shape.pieces, 32, 2}, kUsualZeros, a);
    } else if (kIsWideRow && is_usual && shape.block_size == 64) {
      stream_as<kHeight>(runs, count, {shape.pieces, 64, 2}, kUsualZeros, a);
    } else {
      stream_as<kHeight>(runs, count, shape, has_zeros, a);
    }
  }

  template <int kHeight>
  static ONNXQ_INLINE void stream_as(const RowRun* given, int count, RowShape shape, bool has_zeros,
                                     const RoundedStretch* start) {
    constexpr int kRuns = runs_at_once(kHeight);
    RowRun runs[kRuns];
    ONNXQ_UNROLL
    for (int run = 0; run < kRuns; ++run) runs[run] = given[run];
    Floats totals[kRuns][kHeight] = {};
    const RoundedStretch* a = start;
    int64_t left = shape.pieces;  // of the row in hand
    for (int column = 0; column < count;) {
      ONNXQ_UNROLL
      for (int run = 0; run < kRuns; ++run) {
        RowRun& w = runs[run];
        prefetch<kSecondLevel>(address_of(w.codes) + kCodeLead, kStretchBytes);
        prefetch(address_of(w.codes) + kNearLead, kStretchBytes);
        prefetch<kSecondLevel>(address_of(w.scales) + kScaleLead);
        if (has_zeros) prefetch<kSecondLevel>(address_of(w.zeros) + kZeroLead);
        Floats terms[kHeight];
        multiply(w, shape, has_zeros, a, terms);
        ONNXQ_UNROLL
        for (int row = 0; row < kHeight; ++row) {
          Floats& total = totals[run][row];
          if (left > kLanes) {
            total += terms[row];
            continue;
          }
          const Ints in_row = Ints{piece_in_lane(kLane)...} < static_cast<int32_t>(left);
          w.sums[row * kSpan + column] = sum_of_lanes(in_row ? total + terms[row] : total);
          total = in_row ? Floats{} : terms[row];
        }
        if (kRuns > 1) reread_memory();
      }
      left -= kLanes;
      a = left == 0 ? start : a + kHeight;
      if (left <= 0) {
        left += shape.pieces;
        ++column;
      }
    }
  }
};

struct RowProduct {
  RowShape shape = {};
  int64_t stretches = 0;  // in the layout of A; none if the shortcut does not apply
  void (*regroup)(const void* tile, int rows, int64_t pieces, RoundedStretch* out) = nullptr;
  void (*stream)(const RowRun* runs, int count, RowShape shape, const RoundedStretch* a) = nullptr;
};

template <int kBits, int kBlock>
RowProduct row_product_of(const OnnxqQuantMatMul& op) {
  // Four lanes gather a strip at no extra cost, so there would be nothing to gain.
  if constexpr (kLanes > 4) {
    using Kernels = RowKernels<kBits>;
    constexpr decltype(RowProduct::stream) kStreams[kMostStreamedRows] = {
        Kernels::template stream<1>, Kernels::template stream<2>, Kernels::template stream<3>,
        Kernels::template stream<4>};
    const int64_t pieces = code_bytes_per_row(op.weight) / RowPieces<kBits>::kBytes;
    if (pieces < kLanes) return {};
    const int64_t common_factor = smaller<int64_t>(pieces & -pieces, kLanes);
    return {{pieces, kBlock, type_bytes(op.weight.scale_type)},
            pieces / common_factor,
            RowBlocks<kBits, kBlock>::regroup,
            kStreams[op.m - 1]};
  }
  return {};
}

RowProduct row_product(const OnnxqQuantMatMul& op) {
  const int block_size = op.weight.block_size;
  if (op.compute != ONNXQ_COMPUTE_INT8 || block_size < 32) return {};
  return with_any_code_width(op.weight.bits, [&](auto width) {
    constexpr int kBits = decltype(width)::kBits;
    if (block_size == 32) return row_product_of<kBits, 32>(op);
    return block_size == 64 ? row_product_of<kBits, 64>(op) : row_product_of<kBits, 128>(op);
  });
}

// Copies pairs of rows that each hold an odd number of 4-bit zeros, without the unused nibbles.
void close_up_zeros(const uint8_t* zeros, int rows, int64_t row_bytes, uint8_t* out) {
  for (; rows > 0; rows -= 2, zeros += 2 * row_bytes, out += 2 * row_bytes - 1) {
    const uint8_t* second = zeros + row_bytes;
    memcpy(out, zeros, row_bytes - 1);
    out[row_bytes - 1] = (second[-1] & 15) | second[0] << 4;
    for (int64_t i = 1; i < row_bytes; ++i)
      out[row_bytes - 1 + i] = second[i - 1] >> 4 | second[i] << 4;
  }
}

}  // namespace
}  // namespace onnxq::cpu

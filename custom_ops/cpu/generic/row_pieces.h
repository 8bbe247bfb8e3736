// How int8_rows.h multiplies a stretch of W. Each lane takes a piece: some consecutive codes of one
// block.
#pragma once

#include <utility>

#include "int8_strips.h"

namespace onnxq::cpu {
namespace {

using LaneNumbers = std::make_integer_sequence<int, kLanes>;

// A stretch of one row of A, in the lanes where its codes will be.
struct RoundedStretch {
  Ints quads[8];
};

// A stretch is loaded as four vectors, and these are transposed within their quarters.
constexpr int lane_of_piece(int piece) { return piece % (kLanes / 4) * 4 + piece / (kLanes / 4); }

// Codes of 4 or 8 bits. The two kinds of piece have the same members.
template <int kBits>
struct PlainPieces {
  static constexpr int kBytes = kQuarterBytes, kCodes = kBytes * 8 / kBits;

  // From a piece in each quarter to the order in which they are multiplied.
  static ONNXQ_INLINE void arrange(Words (&words)[4]) { transpose_quarters(words); }

  // Each piece's product with each row of A.
  template <int kHeight>
  static ONNXQ_INLINE void multiply(const uint8_t* codes, const RoundedStretch* a,
                                    Ints (&products)[kHeight]) {
    ONNXQ_UNROLL
    for (int row = 0; row < kHeight; ++row) products[row] = Ints{};
    const auto load_words = [codes](int, Words(&words)[4]) ONNXQ_INLINE_LAMBDA {
      ONNXQ_UNROLL
      for (int i = 0; i < 4; ++i) words[i] = load<Words>(codes + i * sizeof(Words));
      arrange(words);
    };
    const auto quad = [a](int row, int step) ONNXQ_INLINE_LAMBDA { return a[row].quads[step]; };
    Int8Strips<kBits, 32>::template multiply_steps<kCodes / 4>(load_words, quad, products);
  }
};

// Codes of 2, 3, 5 or 6 bits. Widening them is what takes the time, so they are only half
// transposed: a piece has two lanes, which are added at the end.
template <int kBits, class Lanes = LaneNumbers>
struct PairedPieces;

template <int kBits, int... kLane>
struct PairedPieces<kBits, std::integer_sequence<int, kLane...>> {
  static constexpr int kCodes = 32, kBytes = kCodes * kBits / 8;

  // Vectors 0 and 1 get the pieces of the first two, and 2 and 3 those of the last two.
  static ONNXQ_INLINE void arrange(Words (&words)[4]) {
    ONNXQ_UNROLL
    for (int i = 0; i < 4; i += 2) {
      const Ints first = Ints(words[i]), second = Ints(words[i + 1]);
      words[i] = Words(pick_lanes<source_of(kLane, word_of(0, kLane))...>(first, second));
      words[i + 1] = Words(pick_lanes<source_of(kLane, word_of(1, kLane))...>(first, second));
    }
  }

  template <int kHeight>
  static ONNXQ_INLINE void multiply(const uint8_t* codes, const RoundedStretch* a,
                                    Ints (&products)[kHeight]) {
    Ints wide[2][kHeight] = {};
    ONNXQ_UNROLL
    for (int i = 0; i < 4; i += 2) {
      Ints narrow[kHeight] = {};
      ONNXQ_UNROLL
      for (int step = 0; step < 4; step += 2) {
        Words words[4] = {};
        words[0] = load_half(codes, i, step / 2);
        words[1] = load_half(codes, i + 1, step / 2);
        arrange(words);
        const Words bytes[2] = {CodePairs<kBits>::widen(words[0], Ints{word_of(0, kLane)...}),
                                CodePairs<kBits>::widen(words[1], Ints{word_of(1, kLane)...})};
        ONNXQ_UNROLL
        for (int row = 0; row < kHeight; ++row) {
          narrow[row] = dot(narrow[row], bytes[0], a[row].quads[2 * step + i]);
          narrow[row] = dot(narrow[row], bytes[1], a[row].quads[2 * step + i + 1]);
          if ((step + 2) % safe_steps(kBits, 4) != 0) continue;
          wide[i / 2][row] += widen_sums(narrow[row], 1);
          narrow[row] = Ints{};
        }
      }
    }
    ONNXQ_UNROLL
    for (int row = 0; row < kHeight; ++row) {
      products[row] =
          pick_lanes<source_of(kLane, kLane % 2 * 2)...>(wide[0][row], wide[1][row]) +
          pick_lanes<source_of(kLane, kLane % 2 * 2 + 1)...>(wide[0][row], wide[1][row]);
    }
  }

 private:
  // Which of its piece's four words a lane holds. At 5 and 6 bits, a side's words all shift one
  // way.
  static constexpr int word_of(int side, int lane) {
    return kBits == 6 ? side + lane % 2 * 2 : 2 * side + lane % 2;
  }

  // For pick_lanes: that word of the lane's own quarter, in the first vector or the second.
  static constexpr int source_of(int lane, int word) {
    return lane % 4 / 2 * kLanes + lane / 4 * 4 + word;
  }

  // The first or second 16 codes of the pieces that vector i has.
  static ONNXQ_INLINE Words load_half(const uint8_t* codes, int i, int half) {
    // The second half's load ends where the piece does, so that it reads nothing past W. With two
    // quarters to a vector, at 5 bits one plain load holds the same half of two pieces.
    constexpr int kStride = kLanes == 8 && kBits == 5 ? kQuarterBytes : kBytes;
    constexpr int kDrift = kBytes - kStride;
    const int start = half * larger(kBytes - kQuarterBytes + kDrift, 0);
    const uint8_t* first = codes + i * (kLanes / 4) * kBytes + start;
    const Words quarters = kDrift > 0 ? load<Words>(first) : load_quarters(first, kBytes);
    return CodePairs<kBits>::gather(quarters, half * kBytes / 2 - start, kDrift);
  }
};

template <int kBits, bool = is_widened(kBits)>
struct RowPieces : PlainPieces<kBits> {};
template <int kBits>
struct RowPieces<kBits, true> : PairedPieces<kBits> {};

}  // namespace
}  // namespace onnxq::cpu

// How int8_rows.h multiplies a stretch of W. Each lane takes a piece: some consecutive codes of one
// block. The two kinds of piece have the same members.
#pragma once

#include "int8_strips.h"

namespace onnxq::cpu {
namespace {

// A stretch of one row of A, in the lanes where its codes will be.
struct RoundedStretch {
  Ints quads[8];
  Floats step, negated_sum;
};

// A stretch is loaded as four vectors, which are transposed in this order. The two words of its
// zeros then alternate from lane to lane, as a broadcast leaves them.
constexpr int vector_in_lane(int lane) { return lane % 2 * 2 + lane % 4 / 2; }
constexpr int piece_in_lane(int lane) { return vector_in_lane(lane) * (kLanes / 4) + lane / 4; }

// Codes of 4 or 8 bits, which are multiplied as they lie.
template <int kBits>
struct PlainPieces {
  using Int8 = Int8Strips<kBits, 32>;
  static constexpr int kBytes = kQuarterBytes, kCodes = kBytes * 8 / kBits, kZeroBits = kBits;

  // From the order of a RoundedBlock to that in which `multiply` meets the codes.
  static ONNXQ_INLINE Bytes16 in_order(Bytes16 a) { return a; }

  template <int kHeight>
  static ONNXQ_INLINE void multiply(const uint8_t* codes, const RoundedStretch* a,
                                    Ints (&products)[kHeight]) {
    Words words[4];
    ONNXQ_UNROLL
    for (int i = 0; i < 4; ++i) words[i] = load<Words>(codes + vector_in_lane(i) * sizeof(Words));
    transpose_quarters(words);
    Ints planes[kHeight][Int8::kPlanes] = {};
    ONNXQ_UNROLL
    for (int i = 0; i < 4; ++i) {
      Int8::split_word(i, words[i], [&](int step, int plane, Words bytes) ONNXQ_INLINE_LAMBDA {
        ONNXQ_UNROLL
        for (int row = 0; row < kHeight; ++row) {
          planes[row][plane] = dot(planes[row][plane], bytes, a[row].quads[step]);
        }
      });
    }
    ONNXQ_UNROLL
    for (int row = 0; row < kHeight; ++row) products[row] = Int8::join_planes(planes[row]);
  }
};

// Codes of 2, 3, 5 or 6 bits, which straddle bytes.
//
// Two neighbouring codes always lie within two bytes, and codes eight apart start at the same bit
// of their bytes. So a shuffle gives word i the codes 2i and 2i + 1, and those eight further on.
// Once transposed, a vector has the same word of every piece, and fixed shifts widen all of it.
template <int kBits>
struct StreamPieces {
  static constexpr int kCodes = 32, kBytes = kCodes * kBits / 8;
  static constexpr int kZeroBits = 8;  // a task widens its zeros first

  static ONNXQ_INLINE Bytes16 in_order(Bytes16 a) {
    // Up to 4 bits, A's even elements come before the odd ones in every eight.
    constexpr int kPair = kBits <= 4 ? 1 : 2, kOdd = kBits <= 4 ? 4 : 1;
    Bytes16 ordered{};
    ONNXQ_UNROLL
    for (int i = 0; i < 16; ++i) ordered[i] = a[i / 4 * kPair + i % 2 * kOdd + i / 2 % 2 * 8];
    return ordered;
  }

  template <int kHeight>
  static ONNXQ_INLINE void multiply(const uint8_t* codes, const RoundedStretch* a,
                                    Ints (&products)[kHeight]) {
    // The steps whose products fit in narrow sums, at two of 127 * (2^bits - 1) a step.
    constexpr int kSafeSteps = kNarrowSums ? smaller(8, 128 >> kBits) : 8;
    Ints sums[kHeight] = {};
    ONNXQ_UNROLL
    for (int row = 0; row < kHeight; ++row) products[row] = Ints{};
    ONNXQ_UNROLL
    for (int half = 0; half < 2; ++half) {
      Words words[4];
      load_pairs(codes, half, words);
      ONNXQ_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int step = 4 * half + i;
        const Words bytes = widen_pairs(words[i], 2 * kBits * i % 8);
        ONNXQ_UNROLL
        for (int row = 0; row < kHeight; ++row) {
          sums[row] = dot(sums[row], bytes, a[row].quads[step]);
          if ((step + 1) % kSafeSteps != 0) continue;
          products[row] += widen_sums(sums[row], 1);
          sums[row] = Ints{};
        }
      }
    }
  }

 private:
  // The words of the first or second 16 codes of each piece.
  static ONNXQ_INLINE void load_pairs(const uint8_t* codes, int half, Words (&words)[4]) {
    // The second half's load ends where the piece does, so that it reads nothing past W. With two
    // quarters to a vector, at 5 bits one plain load holds the same half of two pieces.
    constexpr bool kIsOneLoad = kLanes == 8 && kBits == 5;
    constexpr int kStride = kIsOneLoad ? kQuarterBytes : kBytes;
    const int start = half * larger(kBytes - kQuarterBytes + kBytes - kStride, 0);
    UnsignedShorts selector;
    _Pragma("GCC unroll 32") for (int i = 0; i < 2 * kLanes; ++i) {
      const int first_code = 16 * half + i % 8 / 2 * 2 + i % 2 * 8;
      const int byte = first_code * kBits / 8 - start + i / 8 * (kBytes - kStride);
      selector[i] = byte * 0x0101 + 0x0100;
    }
    ONNXQ_UNROLL
    for (int i = 0; i < 4; ++i) {
      const uint8_t* first = codes + piece_in_lane(i) * kBytes + start;
      const Words quarters = kIsOneLoad ? load<Words>(first) : load_quarters(first, kBytes);
      words[i] = shuffle_bytes(quarters, Words(selector));
    }
    transpose_quarters(words);
  }

  // Each 16 bits hold two codes from bit `first` on, which get a byte each.
  static ONNXQ_INLINE Words widen_pairs(Words pairs, int first) {
    constexpr uint32_t kLow = 0x00010001 * ((1 << kBits) - 1);
    const int lift = 8 - kBits - first;
    return (pairs >> first & kLow) | ((lift < 0 ? pairs >> -lift : pairs << lift) & kLow << 8);
  }
};

template <int kBits, bool = is_widened(kBits)>
struct RowPieces : PlainPieces<kBits> {};
template <int kBits>
struct RowPieces<kBits, true> : StreamPieces<kBits> {};

}  // namespace
}  // namespace onnxq::cpu

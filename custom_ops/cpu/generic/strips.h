// Reading a weight in place. A strip is kLanes consecutive rows of W, one in each lane, so a lane
// is an output column and no sum ever crosses lanes. A strip is read a chunk of K at a time.
#pragma once

#include "widening.h"

namespace onnxq::cpu {
namespace {

// Elements of K in a chunk: a multiple of 8 blocks of any size, so its zeros start on a byte.
constexpr int kChunk = 1024;
constexpr int kMostChunkBlocks = kChunk / 16;
// Bytes that load_transposed reads from a row.
constexpr int kLoadBytes = 16;
// How far ahead to prefetch codes: what memory delivers in the time that it takes to answer.
constexpr int kLeadBytes = 3072;

// Reads 16 bytes from each of kLanes rows. Lane r of words[i] is word i of row r.
ONNXQ_INLINE void load_transposed(const uint8_t* first_row, int64_t stride, Words (&words)[4]) {
  ONNXQ_UNROLL
  for (int i = 0; i < 4; ++i) words[i] = load_quarters(first_row + i * stride, 4 * stride);
  transpose_quarters(words);
}

// The low (0) or high (1) nibble of every byte.
ONNXQ_INLINE Words nibbles(Words words, int half) { return (words >> (4 * half)) & 0x0F0F0F0F; }

// The codes, the scales or the zeros of a weight.
struct ByteMatrix {
  const uint8_t* bytes;
  int64_t rows, row_bytes;
};

struct Strip {
  const uint8_t* bytes;
  int64_t stride;
};

// Where a chunk is widened; or copied if it is at the very end of a matrix, to be read without
// leaving the buffer.
struct PaddedStrip {
  static constexpr int kStride = kChunk + kCacheLine;
  alignas(kCacheLine) uint8_t bytes[kLanes * kStride];
};

__attribute__((noinline)) Strip pad_strip(const ByteMatrix& matrix, int64_t first_row,
                                          int64_t offset, int64_t count, PaddedStrip& padded) {
  const int64_t stride = count + kLoadBytes;
  memset(padded.bytes, 0, kLanes * stride);
  for (int64_t row = first_row; row < smaller(first_row + kLanes, matrix.rows); ++row) {
    memcpy(padded.bytes + (row - first_row) * stride,
           matrix.bytes + row * matrix.row_bytes + offset, count);
  }
  return {padded.bytes, stride};
}

// `count` bytes of each row, from `offset`. Loads may stray up to `reach` bytes from there.
ONNXQ_INLINE Strip strip_of(const ByteMatrix& matrix, int64_t first_row, int64_t offset,
                            int64_t count, int64_t reach, PaddedStrip& padded) {
  const int64_t start = first_row * matrix.row_bytes + offset;
  if (start + (kLanes - 1) * matrix.row_bytes + reach > matrix.rows * matrix.row_bytes) {
    return pad_strip(matrix, first_row, offset, count, padded);
  }
  return {matrix.bytes + start, matrix.row_bytes};
}

// A block's scale and zero in each row of a strip.
struct Affine {
  Floats scale, zero;
};

// The decoders fill whole groups of blocks, so `affines` has room for a whole chunk.
ONNXQ_INLINE void decode_scales(Strip scales, OnnxqType type, int blocks, Affine* affines) {
  Words words[4];
  if (type == ONNXQ_FLOAT32) {
    for (int block = 0; block < blocks; block += 4) {
      load_transposed(scales.bytes + 4 * block, scales.stride, words);
      ONNXQ_UNROLL
      for (int i = 0; i < 4; ++i) affines[block + i].scale = reinterpret<Floats>(words[i]);
    }
    return;
  }
  for (int block = 0; block < blocks; block += 8) {
    load_transposed(scales.bytes + 2 * block, scales.stride, words);
    ONNXQ_UNROLL
    for (int i = 0; i < 8; ++i) {
      const Words half = i % 2 ? words[i / 2] >> 16 : words[i / 2];
      affines[block + i].scale = floats_from_halves(__builtin_convertvector(half, Halves));
    }
  }
}

template <int kBits>
ONNXQ_INLINE void decode_zeros(Strip zeros, int blocks, Affine* affines) {
  constexpr int kPerLoad = 8 * kLoadBytes / widened_bits(kBits);
  for (int block = 0; block < blocks; block += kPerLoad) {
    Words words[4];
    load_transposed(zeros.bytes + block * kBits / 8, zeros.stride, words);
    _Pragma("GCC unroll 32") for (int i = 0; i < kPerLoad; ++i) {
      if (i % 4 == 0 && block + i >= blocks) break;
      const int word = i * kBits / 32, shift = i * kBits % 32;
      Words zero = words[word] >> shift;
      if (shift + kBits > 32) zero |= words[word + 1] << (32 - shift);
      affines[block + i].zero = to_floats(zero & ((1 << kBits) - 1));
    }
  }
}

// One chunk of one strip, ready to multiply.
struct StripChunk {
  Strip codes;
  const Affine* affines;
  int blocks, block_size;
};

class WeightReader {
 public:
  explicit WeightReader(const OnnxqWeight& weight)
      : weight_(weight),
        block_bytes_(code_bytes_per_block(weight)),
        scale_bytes_(type_bytes(weight.scale_type)),
        codes_{weight.codes, weight.n, code_bytes_per_row(weight)},
        scales_{static_cast<const uint8_t*>(weight.scales), weight.n,
                blocks_per_row(weight) * scale_bytes_},
        zeros_{weight.zeros, weight.n, zero_bytes_per_row(weight)} {}

  void read_affines(int64_t first_row, int64_t first_block, int blocks, Affine* affines,
                    PaddedStrip& padded) const {
    const auto strip = [&](const ByteMatrix& matrix, int64_t offset, int64_t count) {
      // Loads of the zeros of a widened weight overlap, so the last may start at any byte.
      const int64_t reach = widen_ ? count + kLoadBytes - 1 : round_up(count, kLoadBytes);
      return strip_of(matrix, first_row, offset, count, reach, padded);
    };
    decode_scales(strip(scales_, first_block * scale_bytes_, blocks * scale_bytes_),
                  weight_.scale_type, blocks, affines);
    if (!weight_.zeros) {
      const Floats middle = splat(middle_code(weight_.bits));
      for (int block = 0; block < blocks; ++block) affines[block].zero = middle;
      return;
    }
    const int bits = weight_.bits;
    const Strip zeros = strip(zeros_, packed_bytes(first_block, bits), packed_bytes(blocks, bits));
    with_any_code_width(
        bits, [&](auto width) { decode_zeros<decltype(width)::kBits>(zeros, blocks, affines); });
  }

  Strip stored_codes(int64_t first_row, int64_t first_block, int blocks,
                     PaddedStrip& padded) const {
    const int64_t count = blocks * block_bytes_;
    // Kernels may load at every 16th element, which may be less than a load from the end.
    const int64_t reach = count + kLoadBytes - packed_bytes(16, weight_.bits);
    return strip_of(codes_, first_row, first_block * block_bytes_, count, reach, padded);
  }

  // With 4 or 8 bits each.
  Strip widened_codes(int64_t first_row, int64_t first_block, int blocks,
                      PaddedStrip& padded) const {
    if (!widen_) return stored_codes(first_row, first_block, blocks, padded);
    const int64_t bytes = packed_bytes(blocks * weight_.block_size, widened_bits(weight_.bits));
    // An odd number of cache lines, so that the rows spread over the cache's sets.
    const int64_t stride = (ceil_div(bytes, kCacheLine) | 1) * kCacheLine;
    const int rows = larger<int64_t>(smaller<int64_t>(kLanes, codes_.rows - first_row), 0);
    if (rows < kLanes) memset(padded.bytes, 0, kLanes * stride);
    if (rows > 0) {
      widen_({codes_.bytes + first_row * codes_.row_bytes + first_block * block_bytes_,
              codes_.row_bytes, codes_.bytes + codes_.rows * codes_.row_bytes, rows},
             bytes, padded.bytes, stride);
    }
    return {padded.bytes, stride};
  }

  // Rows are read side by side, which no hardware prefetcher follows well. But `rows` rows from
  // `first_row` are one run of memory, so while we work through them we fetch a later run, in
  // order. This prefetches the scales and zeros that fall to the given blocks, and returns where
  // the caller should start on their codes.
  uintptr_t look_ahead(int64_t first_row, int rows, int64_t first_block, int blocks) const {
    const int64_t row = first_row + rows + rows_of_lead_;
    const auto address = [row](const ByteMatrix& matrix, int64_t offset) {
      return address_of(matrix.bytes) + row * matrix.row_bytes + offset;
    };
    const int64_t done = first_block * rows, due = blocks * rows;
    prefetch(address(scales_, done * scale_bytes_), due * scale_bytes_);
    if (weight_.zeros) {
      prefetch(address(zeros_, packed_bytes(done, weight_.bits)), packed_bytes(due, weight_.bits));
    }
    return address(codes_, done * block_bytes_);
  }

  int block_bytes() const { return block_bytes_; }

 private:
  const OnnxqWeight weight_;
  const int block_bytes_, scale_bytes_;
  const ByteMatrix codes_, scales_, zeros_;
  const Widen widen_ = code_widener(weight_.bits);
  const int64_t rows_of_lead_ = ceil_div(kLeadBytes, codes_.row_bytes);
};

}  // namespace
}  // namespace onnxq::cpu

// A shortcut for decoding with compute=int8 and 2, 3, 5 or 6 bits.
//
// With very few rows of A, widening such codes to bytes takes longer than memory does to deliver
// them. Here a shuffle gives each code the two bytes that hold it, and a mask leaves code *
// 2^shift. The code stays where it is: A is spread to int16, times 2^(7 - shift), to make up for
// it. Lanes run along a row of W, and the width is only a shuffle and a mask, so one kernel serves
// all four.
#pragma once

#include <stddef.h>

#include "elements.h"
#include "product.h"
#include "rounded_blocks.h"

namespace onnxq::cpu {
namespace {

// Codes that are summed as integers: the shortest block that the shortcut takes.
constexpr int kUnit = 32, kUnitVectors = kUnit / (2 * kLanes);
// Rows of W that are multiplied side by side.
constexpr int rows_at_once(int m) { return m <= 2 ? 2 : 1; }

bool suits_int16_rows(const OnnxqMatMul& op) {
  return kFastPairs && op.compute == ONNXQ_COMPUTE_INT8 && code_widener(op.weight.bits) &&
         op.weight.block_size >= kUnit && code_bytes_per_row(op.weight) >= kQuarterBytes;
}

// A template, so that a layer without kFastPairs need not compile it.
template <class Sums = Ints>
class Int16Rows {
 public:
  // `tile` is A as RoundedBlock[block][row].
  Int16Rows(const OnnxqMatMul& op, const uint8_t* tile, int block_bytes) : w_(op.weight), m_(op.m) {
    int16_t lifts[kUnit];
    for (int i = 0; i < kUnit; ++i) {
      // Up to 4 bits, A's even elements come before the odd ones in every eight.
      const int element = i / 8 % 2 * 8 + (w_.bits > 4 ? i % 8 : i % 4 * 2 + i % 8 / 4);
      const int byte = element * w_.bits / 8, shift = element * w_.bits % 8;
      selector_[i % (2 * kLanes)] = byte | (byte + 1) << 8;
      mask_[i % (2 * kLanes)] = ((1 << w_.bits) - 1) << shift;
      lifts[i] = 1 << (7 - shift);
    }
    memset(steps_, 0, 2 * m_ * padded_blocks_ * sizeof(float));
    for (int64_t block = 0; block < blocks_; ++block) {
      for (int row = 0; row < m_; ++row, tile += block_bytes) {
        spread_block(reinterpret_cast<const int8_t*>(tile), lifts, block, row);
      }
    }
    // Loads reach a little past a row, so the last is read from a copy.
    memcpy(last_row_, w_.codes + (w_.n - 1) * row_bytes_, row_bytes_);
    memset(last_row_ + row_bytes_, 0, kQuarterBytes);
  }

  // Sets sums[row * kSpan + column] for `count` rows of W from `first`.
  void multiply(int64_t first, int count, float* sums) const {
    constexpr decltype(&Int16Rows::multiply) kKernels[kMostStreamedRows] = {
        &Int16Rows::multiply_rows<1>, &Int16Rows::multiply_rows<2>, &Int16Rows::multiply_rows<3>,
        &Int16Rows::multiply_rows<4>};
    (this->*kKernels[m_ - 1])(first, count, sums);
  }

 private:
  void spread_block(const int8_t* __restrict codes, const int16_t* __restrict lifts, int64_t block,
                    int row) {
    using Block = RoundedBlock<kUnit>;
    static_assert(offsetof(Block, step) == kUnit && offsetof(Block, negated_sum) == kUnit + 4);
    steps_[row * padded_blocks_ + block] = load<float>(codes + w_.block_size) / 128;
    negated_sums_[row * padded_blocks_ + block] = load<float>(codes + w_.block_size + 4) * 128;
    for (int64_t unit = block << block_shift_; unit < (block + 1) << block_shift_; ++unit) {
      int16_t* __restrict out = a_ + (unit * m_ + row) * kUnit;
      ONNXQ_NO_UNROLL
      for (int i = 0; i < kUnit; ++i) out[i] = codes[i] * lifts[i];
      codes += kUnit;
    }
  }

  // Some rows' scales as floats and zeros as bytes, without gaps, and with room for a vector more.
  void read_affines(int64_t first, int count, float* scales, uint8_t* zeros) const {
    const int64_t size = count * blocks_, scale_bytes = type_bytes(w_.scale_type);
    prefetch<kSecondLevel>(address_of(w_.scales) + (first + count) * blocks_ * scale_bytes,
                           size * scale_bytes);
    read_floats(w_.scales, w_.scale_type, first * blocks_, size, scales);
    store(scales + size, Floats{});
    store(zeros + size, Words{});
    if (!w_.zeros) return void(memset(zeros, middle_code(w_.bits), size));
    const int64_t bytes = zero_bytes_per_row(w_);
    const PackedRows packed = {w_.zeros + first * bytes, bytes, w_.zeros + w_.n * bytes, count};
    prefetch<kSecondLevel>(address_of(packed.first) + count * bytes, count * bytes);
    with_any_code_width(w_.bits, [&](auto width) {
      widen_rows<decltype(width)::kBits, 8>(packed, blocks_, zeros, blocks_);
    });
  }

  // For one row of W, sets factors[block] to scale * step, and returns what the zeros take off.
  ONNXQ_INLINE Floats start_row(const float* scales, const uint8_t* zeros, int row,
                                float* factors) const {
    const float* steps = steps_ + row * padded_blocks_;
    const float* negated_sums = negated_sums_ + row * padded_blocks_;
    Floats total{};
    ONNXQ_NO_UNROLL
    for (int64_t i = 0; i < blocks_; i += kLanes) {
      // The next row's scales, which may be anything, are left out.
      const Ints in_row = lane_numbers() < static_cast<int32_t>(blocks_ - i);
      const Floats factor = Floats(load<Ints>(scales + i) & in_row) * load<Floats>(steps + i);
      store(factors + i, factor);
      const Floats taken = to_floats(load_widened(zeros + i)) * load<Floats>(negated_sums + i);
      total = multiply_add(taken, factor, total);
    }
    return total;
  }

  template <int kHeight>
  void multiply_rows(int64_t first, int count, float* sums) const {
    constexpr int kRows = rows_at_once(kHeight);
    const int64_t size = count * blocks_ + kLanes, factor_count = kRows * kHeight * padded_blocks_;
    const Scratch memory((factor_count + size) * sizeof(float) + size + sizeof(Words));
    float* const factors = reinterpret_cast<float*>(memory.data);
    float* const scales = factors + factor_count;
    uint8_t* const zeros = reinterpret_cast<uint8_t*>(scales + size);
    read_affines(first, count, scales, zeros);

    for (int start = 0; start < count; start += kRows) {
      const uint8_t* codes[kRows];
      Floats totals[kRows][kHeight];
      ONNXQ_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const int column = smaller(start + r, count - 1);
        codes[r] =
            first + column == w_.n - 1 ? last_row_ : w_.codes + (first + column) * row_bytes_;
        ONNXQ_UNROLL
        for (int row = 0; row < kHeight; ++row) {
          totals[r][row] = start_row(scales + column * blocks_, zeros + column * blocks_, row,
                                     factors + (r * kHeight + row) * padded_blocks_);
        }
      }
      add_products(codes, factors, totals);
      ONNXQ_UNROLL
      for (int i = 0; i < kRows * kHeight; ++i) {
        sums[i % kHeight * kSpan + start + i / kHeight] =
            sum_of_lanes(totals[i / kHeight][i % kHeight]);
      }
    }
  }

  template <int kRows, int kHeight>
  ONNXQ_INLINE void add_products(const uint8_t* (&codes)[kRows], const float* factors,
                                 Floats (&totals)[kRows][kHeight]) const {
    const Words selector = Words(selector_), mask = Words(mask_);
    const int64_t sixteen = 2 * w_.bits, units = blocks_ << block_shift_, stride = padded_blocks_;
    const Ints* a = reinterpret_cast<const Ints*>(a_);
    // The rows are neighbours, so together they move through one run of memory.
    uintptr_t ahead = address_of(codes[0]) + kRows * row_bytes_;
    for (int64_t unit = 0, shift = block_shift_; unit < units; ++unit) {
      prefetch<kSecondLevel>(ahead + kLeadBytes);
      prefetch(ahead);
      ahead += kRows * 2 * sixteen;
      ONNXQ_UNROLL
      for (int r = 0; r < kRows; ++r) {
        Sums products[kHeight] = {};
        ONNXQ_UNROLL
        for (int v = 0; v < kUnitVectors; ++v) {
          const Words stream = load_quarter_pairs<Words>(codes[r] + v * sixteen, sixteen);
          const Ints shifted = Ints(shuffle_bytes(stream, selector) & mask);
          ONNXQ_UNROLL
          for (int row = 0; row < kHeight; ++row) {
            products[row] = dot_pairs(products[row], shifted, a[row * kUnitVectors + v]);
          }
        }
        codes[r] += 2 * sixteen;
        ONNXQ_UNROLL
        for (int row = 0; row < kHeight; ++row) {
          const Floats factor = splat(factors[(r * kHeight + row) * stride + (unit >> shift)]);
          totals[r][row] = multiply_add(to_floats(products[row]), factor, totals[r][row]);
        }
      }
      a += kHeight * kUnitVectors;
    }
  }

  const OnnxqWeight w_;
  const int m_, block_shift_ = __builtin_ctz(w_.block_size / kUnit);
  const int64_t blocks_ = blocks_per_row(w_), padded_blocks_ = round_up(blocks_, kLanes);
  const int64_t row_bytes_ = code_bytes_per_row(w_), a_size_ = m_ * blocks_ * w_.block_size;
  const Scratch memory_{a_size_ * sizeof(int16_t) + 2 * m_ * padded_blocks_ * sizeof(float) +
                        row_bytes_ + kQuarterBytes};
  int16_t* const a_ = reinterpret_cast<int16_t*>(memory_.data);  // [unit][row][kUnit]
  // Each is [row][block], and undoes the 2^7 of the integers.
  float* const steps_ = reinterpret_cast<float*>(a_ + a_size_);
  float* const negated_sums_ = steps_ + m_ * padded_blocks_;
  uint8_t* const last_row_ = reinterpret_cast<uint8_t*>(negated_sums_ + m_ * padded_blocks_);
  UnsignedShorts selector_{}, mask_{};
};

}  // namespace
}  // namespace onnxq::cpu

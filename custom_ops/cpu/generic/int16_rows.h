// A shortcut for one row of A, with compute=int8 and 2, 3, 5 or 6 bits.
//
// Widening such codes to bytes takes longer than memory does to deliver them. Here a shuffle gives
// each code the two bytes that hold it, and a mask leaves code * 2^shift. The code stays where it
// is: A is spread to int16, times 2^(7 - shift), to make up for it. Lanes run along a row of W, and
// the width is only a shuffle and a mask, so one kernel serves all four.
#pragma once

#include <stddef.h>

#include "elements.h"
#include "int8_rows.h"

namespace onnxq::cpu {
namespace {

// Codes that are summed as integers: the shortest block that the shortcut takes.
constexpr int kUnit = 32, kUnitVectors = kUnit / (2 * kLanes);

bool suits_int16_rows(const OnnxqQuantMatMul& op) {
  return kFastPairs && op.m == 1 && op.compute == ONNXQ_COMPUTE_INT8 &&
         is_widened(op.weight.bits) && op.weight.block_size >= kUnit &&
         code_bytes_per_row(op.weight) >= kQuarterBytes;
}

// A template, so that a layer without kFastPairs need not compile it.
template <class Sums = Ints>
class Int16Rows {
 public:
  static constexpr int kRuns = runs_at_once(1);

  // `a` is RoundedBlock[block].
  Int16Rows(const OnnxqWeight& weight, const uint8_t* a, int block_bytes) : w_(weight) {
    int16_t lifts[kUnit];
    ONNXQ_NO_UNROLL
    for (int i = 0; i < kUnit; ++i) {
      // Up to 4 bits, A's even elements come before the odd ones in every eight.
      const int element = i / 8 % 2 * 8 + (w_.bits > 4 ? i % 8 : i % 4 * 2 + i % 8 / 4);
      const int byte = element * w_.bits / 8, shift = element * w_.bits % 8;
      selector_[i] = byte | (byte + 1) << 8;
      mask_[i] = ((1 << w_.bits) - 1) << shift;
      lifts[i] = 1 << (7 - shift);
    }
    memset(steps_, 0, 2 * padded_blocks_ * sizeof(float));
    for (int64_t block = 0; block < blocks_; ++block, a += block_bytes) {
      spread_block(reinterpret_cast<const int8_t*>(a), lifts, block);
    }
    // Loads reach a little past a row, so the last is read from a copy.
    memcpy(last_row_, w_.codes + (w_.n - 1) * row_bytes_, row_bytes_);
    memset(last_row_ + row_bytes_, 0, kQuarterBytes);
  }

  // Sets sums[run * kSpan + i] for `count` rows of W from first + run * distance.
  void multiply(int64_t first, int64_t distance, int count, float* sums) const {
    const int64_t size = count * blocks_ + sizeof(Words);  // of a run's scales, and of its zeros
    const Scratch memory(kRuns * ((padded_blocks_ + size) * sizeof(float) + size));
    float* const factors = reinterpret_cast<float*>(memory.data);
    float* const scales = factors + kRuns * padded_blocks_;
    uint8_t* const zeros = reinterpret_cast<uint8_t*>(scales + kRuns * size);
    for (int run = 0; run < kRuns; ++run) {
      read_affines(first + run * distance, count, scales + run * size, zeros + run * size);
    }
    for (int column = 0; column < count; ++column) {
      const uint8_t* codes[kRuns];
      Floats totals[kRuns];
      ONNXQ_UNROLL
      for (int run = 0; run < kRuns; ++run) {
        const int64_t row = first + run * distance + column, affine = run * size + column * blocks_;
        codes[run] = row == w_.n - 1 ? last_row_ : w_.codes + row * row_bytes_;
        totals[run] = start_row(scales + affine, zeros + affine, factors + run * padded_blocks_);
      }
      add_products(codes, factors, totals);
      ONNXQ_UNROLL
      for (int run = 0; run < kRuns; ++run) sums[run * kSpan + column] = sum_of_lanes(totals[run]);
    }
  }

 private:
  void spread_block(const int8_t* __restrict codes, const int16_t* __restrict lifts,
                    int64_t block) {
    using Block = RoundedBlock<kUnit>;
    static_assert(offsetof(Block, step) == kUnit && offsetof(Block, negated_sum) == kUnit + 4);
    steps_[block] = load<float>(codes + w_.block_size) / 128;
    negated_sums_[block] = load<float>(codes + w_.block_size + 4) * 128;
    for (int first = 0; first < w_.block_size; first += kUnit) {
      int16_t* __restrict out = a_ + block * w_.block_size + first;
      ONNXQ_NO_UNROLL
      for (int i = 0; i < kUnit; ++i) out[i] = codes[first + i] * lifts[i];
    }
  }

  // Some rows' scales as floats and zeros as bytes, without gaps, and with room for a vector more.
  // Those of the next task are prefetched.
  ONNXQ_ONE_COPY void read_affines(int64_t first, int count, float* scales, uint8_t* zeros) const {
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
      constexpr int kBits = decltype(width)::kBits;
      if constexpr (is_widened(kBits)) widen_rows<kBits, 8>(packed, blocks_, zeros, blocks_);
    });
  }

  // For one row of W, sets factors[block] to scale * step, and returns what the zeros take off.
  ONNXQ_INLINE Floats start_row(const float* scales, const uint8_t* zeros, float* factors) const {
    const float *steps = steps_, *negated_sums = negated_sums_;
    Floats total{};
    Ints left = static_cast<int32_t>(blocks_) - lane_numbers();
    ONNXQ_NO_UNROLL
    for (int64_t i = 0, end = blocks_; i < end; i += kLanes, left -= kLanes) {
      // The next row's scales, which may be anything, are left out.
      const Floats factor = Floats(load<Ints>(scales + i) & (left > 0)) * load<Floats>(steps + i);
      store(factors + i, factor);
      const Floats taken = to_floats(load_widened(zeros + i)) * load<Floats>(negated_sums + i);
      total = multiply_add(taken, factor, total);
    }
    return total;
  }

  ONNXQ_INLINE void add_products(const uint8_t* (&codes)[kRuns], const float* factors,
                                 Floats (&totals)[kRuns]) const {
    const Words selector = load<Words>(selector_), mask = load<Words>(mask_);
    const int64_t sixteen = 2 * w_.bits, units = blocks_ << block_shift_, stride = padded_blocks_;
    const Ints* a = reinterpret_cast<const Ints*>(a_);
    for (int64_t unit = 0, shift = block_shift_; unit < units; ++unit, a += kUnitVectors) {
      ONNXQ_UNROLL
      for (int run = 0; run < kRuns; ++run) {
        prefetch<kSecondLevel>(address_of(codes[run]) + kCodeLead);
        Sums products{};
        ONNXQ_UNROLL
        for (int v = 0; v < kUnitVectors; ++v) {
          const Sums stream = load_quarter_pairs<Sums>(codes[run] + v * sixteen, sixteen);
          products = dot_pairs(products, Ints(shuffle_bytes(Words(stream), selector) & mask), a[v]);
        }
        codes[run] += 2 * sixteen;
        const Floats factor = splat(factors[run * stride + (unit >> shift)]);
        totals[run] = multiply_add(to_floats(products), factor, totals[run]);
      }
    }
  }

  const OnnxqWeight w_;
  const int block_shift_ = __builtin_ctz(w_.block_size / kUnit);
  const int64_t blocks_ = blocks_per_row(w_), padded_blocks_ = round_up(blocks_, kLanes);
  const int64_t row_bytes_ = code_bytes_per_row(w_), padded_k_ = blocks_ * w_.block_size;
  const Scratch memory_{padded_k_ * sizeof(int16_t) + 2 * padded_blocks_ * sizeof(float) +
                        row_bytes_ + kQuarterBytes};
  int16_t* const a_ = reinterpret_cast<int16_t*>(memory_.data);
  // A step undoes the 2^7 of the integers, and so a sum has it too.
  float* const steps_ = reinterpret_cast<float*>(a_ + padded_k_);
  float* const negated_sums_ = steps_ + padded_blocks_;
  uint8_t* const last_row_ = reinterpret_cast<uint8_t*>(negated_sums_ + padded_blocks_);
  uint16_t selector_[kUnit], mask_[kUnit];
};

}  // namespace
}  // namespace onnxq::cpu

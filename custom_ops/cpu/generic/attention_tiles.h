// The operands of tiled attention: floats, or pairs of 16-bit integers.
//
// x86 multiplies such pairs twice as fast as floats. They serve where the cache is narrower than
// float32, and so has about as many bits itself, and where the node allows them. Each query, key
// and value, and each tile of a query's weights, is rounded with a step of its own. So no token's
// result depends on a token that it does not see.
#pragma once

#include "attention_share.h"
#include "strips.h"

namespace onnxq::cpu {
namespace {

// The keys, or the elements of a value, that are multiplied at once.
constexpr int kBroadcasts = kRegisters > 16 ? 8 : 6;

// The largest integers, such that no sum of products leaves int32. A query's limit is on the sum
// of its magnitudes.
constexpr int kKeyLevels = 8191, kQueryLevels = 262000, kValueLevels = 4095, kWeightLevels = 8192;
static_assert(int64_t{kKeyLevels} * (kQueryLevels + kLargestHead / 2) <= INT32_MAX);
static_assert(int64_t{kValueLevels} * kWeightLevels * kSlotTile <= INT32_MAX);
// Steps are at least this, so that their reciprocals are finite.
constexpr float kSmallestStep = 1e-37f;

bool uses_pairs(const OnnxqAttention& op) {
  return kFastPairs &&
         (op.cache != ONNXQ_CACHE_SAME || op.type != ONNXQ_FLOAT32 || op.compute_int16);
}

// Adding 1.5 * 2^23 rounds to nearest even and leaves the integer in the low bits.
ONNXQ_INLINE Ints round_to_pairs(Floats low, Floats high, Floats low_factor, Floats high_factor) {
  const Floats shift = splat(12582912.0f);
  const Words lows = reinterpret<Words>(multiply_add(low, low_factor, shift));
  return Ints((lows & 0xFFFF) | reinterpret<Words>(multiply_add(high, high_factor, shift)) << 16);
}

// Takes whole vectors of rows, and whole fours of columns. The strides are in floats.
void transpose(const float* from, int from_stride, int rows, int columns, float* to,
               int to_stride) {
  for (int row = 0; row < rows; row += kLanes) {
    for (int column = 0; column < columns; column += 4) {
      Words words[4];
      load_transposed(reinterpret_cast<const uint8_t*>(from + row * from_stride + column),
                      from_stride * sizeof(float), words);
      ONNXQ_UNROLL
      for (int i = 0; i < 4; ++i) store(to + (column + i) * to_stride + row, words[i]);
    }
  }
}

// Element i of a head is paired with element i + half_of(size).
ONNXQ_INLINE int half_of(int size) { return (size + 1) / 2; }

// Rounds one vector of queries in place, and returns their steps. Their elements are `stride`
// vectors apart, and zeros follow them.
Floats round_queries(Floats* queries, int stride, int size) {
  Floats sum{}, largest{};
  for (int i = 0; i < size; ++i) {
    const Floats magnitude = larger(queries[i * stride], -queries[i * stride]);
    sum += magnitude;
    largest = larger(largest, magnitude);
  }
  // The sum comes last, so that its NaN is kept.
  const Floats least = larger(largest / INT16_MAX, splat(kSmallestStep));
  const Floats step = larger(least, sum / kQueryLevels), factor = 1 / step;
  for (int i = 0, half = half_of(size); i < half; ++i) {
    Floats& low = queries[i * stride];
    low = Floats(round_to_pairs(low, queries[(i + half) * stride], factor, factor));
  }
  return step;
}

// Keys or values, in rows of four-byte operands.
struct Tile {
  const float* operands;
  const float* steps;  // of pairs: one for each slot
};

// Turns runs of the cache's rows into tiles.
class TileReader {
 public:
  // The products run over whole groups of rows and of elements, and so read some padding.
  TileReader(const OnnxqAttention& op, const Cache& cache, int fewest_rows)
      : op_(op),
        cache_(cache),
        rows_(smaller<int64_t>(larger<int64_t>(op.total, fewest_rows), kSlotTile) + kBroadcasts) {
    memset(scratch_.data, 0, bytes_);
  }

  // An odd number of cache lines, so that a column of values spreads over the cache's sets.
  int stride() const { return stride_; }
  // Room for `fewest_rows`, between one tile and the next.
  float* spare_rows() const { return rows(0); }

  Tile keys(const uint8_t* stored, int count) {
    if (!pairs_) return {read(stored, count, rows(1)), key_steps_};
    const float* floats = read(stored, count, rows(0));
    find_steps(floats, count, kKeyLevels, key_steps_);
    const int half = half_of(size_), stride = stride_;
    float* out = rows(1);
    for (int row = 0; row < count; ++row, floats += stride, out += stride) {
      const Floats factor = splat(factors_[row]);
      for (int i = 0; i < half; i += kLanes) {
        const Floats low = load<Floats>(floats + i), high = load<Floats>(floats + i + half);
        store(out + i, round_to_pairs(low, high, factor, factor));
      }
    }
    return {rows(1), key_steps_};
  }

  // A row of pairs holds two slots.
  Tile values(const uint8_t* stored, int count) {
    if (!pairs_) return {read(stored, count, rows(2)), value_steps_};
    const float* floats = read(stored, count, rows(0));
    find_steps(floats, count, kValueLevels, value_steps_);
    const int size = size_, stride = stride_;
    float* out = rows(2);
    for (int row = 0; row < count; row += 2, floats += 2 * stride, out += stride) {
      const Floats low_factor = splat(factors_[row]), high_factor = splat(factors_[row + 1]);
      for (int i = 0; i < size; i += kLanes) {
        const Floats low = load<Floats>(floats + i), high = load<Floats>(floats + i + stride);
        store(out + i, round_to_pairs(low, high, low_factor, high_factor));
      }
    }
    return {rows(2), value_steps_};
  }

 private:
  float* rows(int index) const {
    return reinterpret_cast<float*>(scratch_.data) + index * rows_ * stride_;
  }

  const float* read(const uint8_t* stored, int count, float* floats) const {
    read_rows(op_, cache_, stored, count, floats, stride_);
    return floats;
  }

  // Each row's step, and in factors_ its reciprocal. A step is NaN unless the row is finite: the
  // maximum is taken on the bits, where NaN is largest.
  void find_steps(const float* floats, int count, int levels, float* steps) {
    int32_t magnitudes[kSlotTile] = {};
    for (int row = 0; row < count; ++row, floats += stride_) {
      Ints largest{};
      for (int i = 0; i < size_; i += kLanes) {
        largest = larger(largest, load<Ints>(floats + i) & INT32_MAX);
      }
      magnitudes[row] = largest_lane(largest);
    }
    for (int row = 0; row < count; row += kLanes) {
      const Floats magnitude = load<Floats>(magnitudes + row);
      const Floats finite_step = larger(magnitude / splat(levels), splat(kSmallestStep));
      const Floats step = magnitude <= __FLT_MAX__ ? finite_step : splat(NAN);
      store(steps + row, step);
      store(factors_ + row, 1 / step);
    }
  }

  const OnnxqAttention& op_;
  const Cache& cache_;
  const int rows_;
  const bool pairs_ = uses_pairs(op_);
  const int size_ = op_.head_size;
  const int stride_ = (ceil_div(size_, kCacheLine / 4) | 1) * (kCacheLine / 4);
  const size_t bytes_ = 3 * rows_ * stride_ * sizeof(float);
  const Scratch scratch_{bytes_};
  float key_steps_[kSlotTile + kBroadcasts] = {}, value_steps_[kSlotTile], factors_[kSlotTile];
};

}  // namespace
}  // namespace onnxq::cpu

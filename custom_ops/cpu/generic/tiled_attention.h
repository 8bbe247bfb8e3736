// Attention for many queries, whose speed is that of the multipliers.
//
// Each lane is a query. Keys and values are then only ever broadcast, so they need no transposing
// and heads may have any size; and the softmax never crosses lanes.
#pragma once

#include "attention_share.h"
#include "strips.h"

namespace onnxq::cpu {
namespace {

// The sums in registers are kBroadcasts keys, or elements of a value, by one band of queries.
constexpr int kBandVectors = 3, kBroadcasts = kRegisters / 4;
constexpr int kBandQueries = kBandVectors * kLanes;
// Enough to repay turning a tile of the cache into floats.
constexpr int kMostTiledQueries = 96;

// Adds scalars[r * across + i * along] * vectors[i][v] to sums[r][v], for each i below `depth`.
template <int kVectors>
ONNXQ_INLINE void add_outer_products(const float* scalars, int64_t across, int64_t along,
                                     const Floats* vectors, int depth,
                                     Floats (&sums)[kBroadcasts][kVectors]) {
  _Pragma("GCC unroll 2") for (; depth > 0; --depth, scalars += along, vectors += kVectors) {
    ONNXQ_UNROLL
    for (int r = 0; r < kBroadcasts; ++r) {
      const Floats scalar = splat(scalars[r * across]);
      ONNXQ_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[r][v] = multiply_add(scalar, vectors[v], sums[r][v]);
    }
  }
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

// Up to kBandQueries neighbouring queries. Its matrices are Floats[element][vector].
struct Band {
  int first_query, queries, vectors;
  Slots any, all;  // what some of its queries see, and what each of them does
  Floats *query, *sums;
  Ints first[kBandVectors], end[kBandVectors];
  Floats largest[kBandVectors], total[kBandVectors];
};

class TiledAttention {
 public:
  explicit TiledAttention(const Share& share) : share_(share) {
    // The products run over whole groups of broadcasts, and so read some padding.
    memset(scratch_.data, 0, scratch_bytes_);
    for (int i = 0; i < band_count_; ++i) start_band(i);
    // Queries on their way in, and results on their way out, lie where the tile will.
    static_assert(kMostTiledQueries <= 2 * kSlotTile);
    share.read_queries(keys_, stride_);
    for (int i = 0; i < band_count_; ++i) {
      const Band& band = bands_[i];
      transpose(keys_ + band.first_query * stride_, stride_, band.queries, size_,
                reinterpret_cast<float*>(band.query), band.vectors * kLanes);
    }
  }

  void run() {
    for (Slots tile = share_.next_tile(share_.slots.first); tile.first < tile.end;
         tile = share_.next_tile(tile.end)) {
      const HeadRows rows = share_.cache.rows(share_.batch, share_.kv_head, tile.first);
      read_rows(share_.op, rows.keys, tile.end - tile.first, keys_, stride_);
      read_rows(share_.op, rows.values, tile.end - tile.first, values_, stride_);
      const int64_t bytes = (tile.end - tile.first) * share_.cache.row_bytes();
      next_keys_ = address_of(rows.keys) + bytes;
      next_values_ = address_of(rows.values) + bytes;
      for (int i = 0; i < band_count_; ++i) attend(bands_[i], tile);
    }
    for (int i = 0; i < band_count_; ++i) deliver(bands_[i]);
  }

 private:
  void start_band(int index) {
    Band& band = bands_[index];
    band = {};
    band.first_query = index * kBandQueries;
    band.queries = smaller(kBandQueries, share_.queries - band.first_query);
    band.vectors = ceil_div(band.queries, kLanes);
    band.query = reinterpret_cast<Floats*>(values_ + tile_floats_) + 2 * index * band_vectors_;
    band.sums = band.query + band_vectors_;
    const Slots earliest = share_.visible(band.first_query);
    Slots latest = earliest;
    for (int i = 0; i < band.queries; ++i) {
      latest = share_.visible(band.first_query + i);
      band.first[i / kLanes][i % kLanes] = latest.first;
      band.end[i / kLanes][i % kLanes] = latest.end;
    }
    band.any = {earliest.first, latest.end};
    band.all = {latest.first, earliest.end};
    for (Floats& largest : band.largest) largest = splat(kLowestScore);
  }

  void attend(Band& band, Slots tile) {
    const Slots seen = {larger(tile.first, band.any.first), smaller(tile.end, band.any.end)};
    if (seen.first >= seen.end) return;
    const int64_t skipped = (seen.first - tile.first) * stride_;
    static_assert(kBandVectors == 3);
    if (band.vectors == 1) attend<1>(band, seen, skipped);
    if (band.vectors == 2) attend<2>(band, seen, skipped);
    if (band.vectors == 3) attend<3>(band, seen, skipped);
  }

  template <int kVectors>
  ONNXQ_INLINE void attend(Band& band, Slots slots, int64_t skipped) {
    const int count = slots.end - slots.first;
    Floats shrink[kVectors];
    score<kVectors>(band, keys_ + skipped, count);
    adjust_scores(band, slots);
    weigh<kVectors>(band, count, shrink);
    add_values<kVectors>(band, values_ + skipped, count, shrink);
  }

  // The next tile arrives little by little, while this one is scored.
  ONNXQ_INLINE void prefetch_more() {
    prefetch(next_keys_, prefetch_step_);
    prefetch(next_values_, prefetch_step_);
    next_keys_ += prefetch_step_;
    next_values_ += prefetch_step_;
  }

  template <int kVectors>
  __attribute__((noinline)) void score(const Band& band, const float* keys, int count) {
    const int64_t stride = stride_, size = size_;
    for (int key = 0; key < count; key += kBroadcasts) {
      Floats sums[kBroadcasts][kVectors] = {};
      prefetch_more();
      add_outer_products(keys + key * stride, stride, 1, band.query, size, sums);
      ONNXQ_UNROLL
      for (int r = 0; r < kBroadcasts; ++r) {
        ONNXQ_UNROLL
        for (int v = 0; v < kVectors; ++v) scores_[(key + r) * kVectors + v] = sums[r][v];
      }
    }
  }

  __attribute__((noinline)) void adjust_scores(const Band& band, Slots slots) {
    const int count = slots.end - slots.first, vectors = band.vectors;
    if (share_.op.softcap > 0) cap_scores(scores_, count * vectors, share_.op.softcap);
    for (int query = 0; share_.op.bias && query < band.queries; ++query) {
      float buffer[kSlotTile];
      const float* bias = share_.bias(band.first_query + query, slots, buffer);
      float* column = reinterpret_cast<float*>(scores_) + query;
      for (int key = 0; key < count; ++key) column[key * vectors * kLanes] += bias[key];
    }
    if (slots.first >= band.all.first && slots.end <= band.all.end) return;
    for (int key = 0; key < count; ++key) {
      const Ints slot = Ints{} + static_cast<int32_t>(slots.first + key);
      for (int v = 0; v < vectors; ++v) {
        Floats& score = scores_[key * vectors + v];
        const Ints seen = (slot >= band.first[v]) & (slot < band.end[v]);
        score = seen ? score : splat(kHiddenScore);
      }
    }
  }

  // Turns the scores into weights. `shrink` is what the earlier sums must be multiplied by.
  template <int kVectors>
  ONNXQ_INLINE void weigh(Band& band, int count, Floats (&shrink)[kVectors]) {
    Floats largest[kVectors], total[kVectors] = {};
    ONNXQ_UNROLL
    for (int v = 0; v < kVectors; ++v) largest[v] = band.largest[v];
    for (const Floats* row = scores_; row != scores_ + count * kVectors; row += kVectors) {
      ONNXQ_UNROLL
      for (int v = 0; v < kVectors; ++v) largest[v] = larger(largest[v], row[v]);
    }
    for (Floats* row = scores_; row != scores_ + count * kVectors; row += kVectors) {
      ONNXQ_UNROLL
      for (int v = 0; v < kVectors; ++v) total[v] += row[v] = decay(row[v] - largest[v]);
    }
    ONNXQ_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      shrink[v] = decay(band.largest[v] - largest[v]);
      band.largest[v] = largest[v];
      band.total[v] = multiply_add(band.total[v], shrink[v], total[v]);
    }
  }

  template <int kVectors>
  __attribute__((noinline)) void add_values(Band& band, const float* values, int count,
                                            const Floats (&shrink)[kVectors]) {
    const int64_t stride = stride_, size = size_;
    for (int element = 0; element < size; element += kBroadcasts) {
      Floats sums[kBroadcasts][kVectors] = {};
      add_outer_products(values + element, 1, stride, scores_, count, sums);
      Floats* kept = band.sums + element * kVectors;
      ONNXQ_UNROLL
      for (int r = 0; r < kBroadcasts; ++r) {
        ONNXQ_UNROLL
        for (int v = 0; v < kVectors; ++v, ++kept)
          *kept = multiply_add(*kept, shrink[v], sums[r][v]);
      }
    }
  }

  void deliver(const Band& band) const {
    transpose(reinterpret_cast<const float*>(band.sums), band.vectors * kLanes, size_, band.queries,
              keys_, stride_);
    for (int query = 0; query < band.queries; ++query) {
      const int v = query / kLanes, lane = query % kLanes;
      share_.deliver(band.first_query + query, keys_ + query * stride_,
                     {band.largest[v][lane], band.total[v][lane]});
    }
  }

  const Share& share_;
  const int size_ = share_.op.head_size, band_count_ = ceil_div(share_.queries, kBandQueries);
  // An odd number of cache lines, so that a column of values spreads over the cache's sets.
  const int stride_ = (ceil_div(size_, kCacheLine / 4) | 1) * (kCacheLine / 4);
  const int tile_floats_ = (kSlotTile + kBroadcasts) * stride_;
  const int band_vectors_ = round_up(size_, larger(kBroadcasts, kLanes)) * kBandVectors;
  const size_t scratch_bytes_ =
      2 * (tile_floats_ * sizeof(float) + band_count_ * band_vectors_ * sizeof(Floats));
  const Scratch scratch_{scratch_bytes_};
  float* const keys_ = reinterpret_cast<float*>(scratch_.data);
  float* const values_ = keys_ + tile_floats_;
  const int64_t prefetch_step_ = ceil_div(kBroadcasts * share_.cache.row_bytes(), band_count_);
  uintptr_t next_keys_ = 0, next_values_ = 0;
  Band bands_[kMostTiledQueries / kBandQueries];
  Floats scores_[kSlotTile * kBandVectors];
};

}  // namespace
}  // namespace onnxq::cpu

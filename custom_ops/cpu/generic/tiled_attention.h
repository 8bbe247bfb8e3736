// Attention for many queries, whose speed is that of the multipliers.
//
// Each lane is a query. Keys and values are then only ever broadcast, so they need no transposing
// and heads may have any size; and the softmax never crosses lanes.
#pragma once

#include <type_traits>

#include "attention_tiles.h"

namespace onnxq::cpu {
namespace {

// The sums in registers are those of kBroadcasts operands with one band of queries.
constexpr int kBandVectors = kRegisters > 16 ? 3 : 2, kBandQueries = kBandVectors * kLanes;
// Enough to repay reading a tile.
constexpr int kMostTiledQueries = 192;

// Sets results[r][v] to the sum of scalars[r * across + i * along] * vectors[i][v], for i below
// `depth`.
template <bool kPairs, int kCount, int kVectors>
ONNXQ_INLINE void outer_products(const float* scalars, int64_t across, int64_t along,
                                 const Floats* vectors, int depth,
                                 Floats (&results)[kCount][kVectors]) {
  std::conditional_t<kPairs, Ints, Floats> sums[kCount][kVectors] = {};
  for (; depth > 0; --depth, scalars += along, vectors += kVectors) {
    ONNXQ_UNROLL
    for (int r = 0; r < kCount; ++r) {
      const Ints scalar = Ints{} + load<int32_t>(scalars + r * across);
      ONNXQ_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        if constexpr (kPairs) {
          sums[r][v] = dot_pairs(sums[r][v], scalar, Ints(vectors[v]));
        } else {
          sums[r][v] = multiply_add(Floats(scalar), vectors[v], sums[r][v]);
        }
      }
    }
  }
  ONNXQ_UNROLL
  for (int r = 0; r < kCount; ++r) {
    ONNXQ_UNROLL
    for (int v = 0; v < kVectors; ++v) results[r][v] = __builtin_convertvector(sums[r][v], Floats);
  }
}

// Up to kBandQueries neighbouring queries. Its matrices are Floats[element][vector].
struct Band {
  int first_query, queries, vectors;
  Slots any, all;  // what some of its queries see, and what each of them does
  Floats *query, *sums;
  Ints first[kBandVectors], end[kBandVectors];
  Floats step[kBandVectors], largest[kBandVectors], total[kBandVectors];
  float own_biases[kBandQueries];
};

// What a band's sums so far, and those of the tile in hand, are multiplied by to be added.
struct Blend {
  Floats earlier[kBandVectors], tile[kBandVectors];
};

template <bool kPairs>
class TiledAttention {
 public:
  explicit TiledAttention(const Share& share) : share_(share) {
    memset(scratch_.data, 0, scratch_bytes_);
    for (int i = 0; i < band_count_; ++i) start_band(i);
  }

  void run() {
    for (Slots tile = share_.next_tile(share_.slots.first); tile.first < tile.end;
         tile = share_.next_tile(tile.end)) {
      bool is_read = false;
      for (int i = 0; i < band_count_; ++i) {
        if (share_.op.bias && bias_hides(bands_[i], tile)) continue;
        if (!is_read) read(tile);
        is_read = true;
        attend(bands_[i], tile);
      }
    }
    for (int i = 0; i < band_count_; ++i) deliver(bands_[i]);
  }

 private:
  static constexpr int kPerOperand = kPairs ? 2 : 1;
  static_assert(kBandQueries <= kSlotTile, "a band passes through the reader's spare rows");

  void start_band(int index) {
    Band& band = bands_[index];
    band = {};
    band.first_query = index * kBandQueries;
    band.queries = smaller(kBandQueries, share_.queries - band.first_query);
    band.vectors = ceil_div(band.queries, kLanes);
    band.query = reinterpret_cast<Floats*>(scratch_.data) + 2 * index * band_vectors_;
    band.sums = band.query + band_vectors_;
    const Slots earliest = share_.visible(band.first_query);
    Slots latest = earliest;
    for (int i = 0; i < band.queries; ++i) {
      latest = share_.visible(band.first_query + i);
      band.first[i / kLanes][i % kLanes] = latest.first;
      band.end[i / kLanes][i % kLanes] = latest.end;
      band.own_biases[i] = share_.own_bias(band.first_query + i);
    }
    band.any = {earliest.first, latest.end};
    band.all = {latest.first, earliest.end};

    share_.read_queries(band.first_query, band.queries, reader_.spare_rows(), reader_.stride());
    transpose(reader_.spare_rows(), reader_.stride(), band.queries, size_,
              reinterpret_cast<float*>(band.query), band.vectors * kLanes);
    for (int v = 0; v < band.vectors; ++v) {
      band.largest[v] = splat(kLowestScore);
      if (kPairs) band.step[v] = round_queries(band.query + v, band.vectors, size_);
    }
  }

  bool bias_hides(const Band& band, Slots tile) const {
    for (int i = 0; i < band.queries; ++i) {
      const float largest = band.largest[i / kLanes][i % kLanes];
      const float level = larger(band.own_biases[i], largest);
      if (!share_.bias_hides(band.first_query + i, tile, level)) return false;
    }
    return true;
  }

  void read(Slots tile) {
    const HeadRows rows = share_.cache.rows(share_.batch, share_.kv_head, tile.first);
    const int count = tile.end - tile.first;
    keys_ = reader_.keys(rows.keys, count);
    values_ = reader_.values(rows.values, count);
    next_keys_ = address_of(rows.keys) + count * share_.cache.row_bytes();
    next_values_ = address_of(rows.values) + count * share_.cache.row_bytes();
  }

  void attend(Band& band, Slots tile) {
    const int64_t skipped =
        larger<int64_t>(band.any.first - tile.first, 0) / kPerOperand * kPerOperand;
    const Slots seen = {tile.first + skipped, smaller(tile.end, band.any.end)};
    if (seen.first >= seen.end) return;
    if (band.vectors == 1) attend<1>(band, seen, skipped);
    if (band.vectors == 2) attend<2>(band, seen, skipped);
    if constexpr (kBandVectors == 3) {
      if (band.vectors == 3) attend<3>(band, seen, skipped);
    }
  }

  template <int kVectors>
  ONNXQ_INLINE void attend(Band& band, Slots slots, int64_t skipped) {
    const int count = slots.end - slots.first;
    score<kVectors>(band, keys_.operands + skipped * reader_.stride(), count);
    adjust_scores(band, slots);
    const Blend blend = weigh<kVectors>(band, count);
    add_values<kVectors>(band, values_.operands + skipped / kPerOperand * reader_.stride(), count,
                         blend);
  }

  template <int kVectors>
  __attribute__((noinline)) void score(const Band& band, const float* keys, int count) {
    const int64_t stride = reader_.stride(), depth = ceil_div(size_, kPerOperand);
    for (int key = 0; key < count; key += kBroadcasts) {
      // The next tile arrives little by little, while this one is scored.
      prefetch(next_keys_, prefetch_step_);
      prefetch(next_values_, prefetch_step_);
      next_keys_ += prefetch_step_;
      next_values_ += prefetch_step_;
      Floats sums[kBroadcasts][kVectors];
      outer_products<kPairs>(keys + key * stride, stride, 1, band.query, depth, sums);
      ONNXQ_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Floats unit = kPairs ? band.step[v] * keys_.step : splat(1);
        ONNXQ_UNROLL
        for (int r = 0; r < kBroadcasts; ++r) scores_[(key + r) * kVectors + v] = sums[r][v] * unit;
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
    for (int v = 0; count % kPerOperand != 0 && v < vectors; ++v) {
      scores_[count * vectors + v] = splat(kHiddenScore);  // the rest of the last pair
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

  // Turns the scores into weights. They are relative to the tile's own largest, so that a tile
  // with little weight keeps all its bits.
  template <int kVectors>
  __attribute__((noinline)) Blend weigh(Band& band, int count) {
    Floats peak[kVectors], total[kVectors] = {};
    ONNXQ_UNROLL
    for (int v = 0; v < kVectors; ++v) peak[v] = splat(kLowestScore);
    const Floats* const end = scores_ + count * kVectors;
    for (const Floats* row = scores_; row != end; row += kVectors) {
      ONNXQ_UNROLL
      for (int v = 0; v < kVectors; ++v) peak[v] = larger(peak[v], row[v]);
    }
    Floats* weights = scores_;
    for (const Floats* row = scores_; row < end; row += kPerOperand * kVectors) {
      ONNXQ_UNROLL
      for (int v = 0; v < kVectors; ++v, ++weights) {
        const Floats first = decay(row[v] - peak[v]);
        if constexpr (kPairs) {
          const Floats second = decay(row[kVectors + v] - peak[v]);
          total[v] += first + second;
          *weights = Floats(round_to_pairs(first, second, splat(kWeightLevels)));
        } else {
          total[v] += * weights = first;
        }
      }
    }
    Blend blend;
    ONNXQ_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Floats largest = larger(band.largest[v], peak[v]), share = decay(peak[v] - largest);
      blend.earlier[v] = decay(band.largest[v] - largest);
      blend.tile[v] = kPairs ? share * (values_.step / kWeightLevels) : share;
      band.largest[v] = largest;
      band.total[v] = multiply_add(band.total[v], blend.earlier[v], total[v] * share);
    }
    return blend;
  }

  template <int kVectors>
  __attribute__((noinline)) void add_values(Band& band, const float* values, int count,
                                            const Blend& blend) {
    // Heads are mostly powers of two, which sixes reach only with a four or two at the end.
    const int fours = kBroadcasts == 6 && size_ % 8 == 0 ? (3 - size_ / 2 % 3) % 3 : 0;
    int element = 0;
    for (; element < size_ - 4 * fours; element += kBroadcasts) {
      add_elements<kBroadcasts, kVectors>(band, values, element, count, blend);
    }
    for (; kBroadcasts == 6 && element < size_; element += 4) {
      add_elements<4, kVectors>(band, values, element, count, blend);
    }
  }

  template <int kCount, int kVectors>
  ONNXQ_INLINE void add_elements(Band& band, const float* values, int first, int count,
                                 const Blend& blend) {
    Floats sums[kCount][kVectors];
    outer_products<kPairs>(values + first, 1, reader_.stride(), scores_,
                           ceil_div(count, kPerOperand), sums);
    Floats* kept = band.sums + first * kVectors;
    ONNXQ_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Floats earlier = blend.earlier[v], tile = blend.tile[v];
      ONNXQ_UNROLL
      for (int r = 0; r < kCount; ++r) {
        kept[r * kVectors + v] = multiply_add(sums[r][v], tile, kept[r * kVectors + v] * earlier);
      }
    }
  }

  void deliver(const Band& band) const {
    float* sums = reader_.spare_rows();
    for (int v = 0; !share_.partials && v < band.vectors; ++v) {
      const Floats total = band.total[v], factor = 1 / total;
      for (int i = 0; i < size_; ++i) {
        Floats& sum = band.sums[i * band.vectors + v];
        sum = total == 0 ? Floats{} : sum * factor;
      }
    }
    transpose(reinterpret_cast<const float*>(band.sums), band.vectors * kLanes, size_, band.queries,
              sums, reader_.stride());
    if (!share_.partials) {
      return share_.write_outputs(band.first_query, band.queries, sums, reader_.stride());
    }
    for (int query = 0; query < band.queries; ++query, sums += reader_.stride()) {
      const int v = query / kLanes, lane = query % kLanes;
      share_.deliver(band.first_query + query, sums, {band.largest[v][lane], band.total[v][lane]});
    }
  }

  const Share& share_;
  const TileReader reader_{share_.op, share_.cache, kBandQueries};
  const int size_ = share_.op.head_size, band_count_ = ceil_div(share_.queries, kBandQueries);
  const int band_vectors_ = (size_ + larger(kBroadcasts, kLanes)) * kBandVectors;
  const size_t scratch_bytes_ = 2 * band_count_ * band_vectors_ * sizeof(Floats);
  const Scratch scratch_{scratch_bytes_};
  const int64_t prefetch_step_ =
      share_.cache.in_place() ? 0 : ceil_div(kBroadcasts * share_.cache.row_bytes(), band_count_);
  Tile keys_ = {}, values_ = {};
  uintptr_t next_keys_ = 0, next_values_ = 0;
  Band bands_[kMostTiledQueries / kBandQueries];
  Floats scores_[(kSlotTile + kBroadcasts) * kBandVectors];
};

}  // namespace
}  // namespace onnxq::cpu

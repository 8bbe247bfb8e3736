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
    next_keys_ = address_of(rows.keys) + count * slot_bytes_;
    next_values_ = address_of(rows.values) + count * slot_bytes_;
    next_rows_ = smaller<int64_t>(share_.slots.end - tile.end, kSlotTile);
  }

  // The next tile arrives little by little, while this one is scored.
  ONNXQ_INLINE void prefetch_some_rows() {
    for (int row = 0; row < prefetched_rows_ && next_rows_ > 0; ++row, --next_rows_) {
      prefetch<kSecondLevel>(next_keys_, row_bytes_);
      prefetch<kSecondLevel>(next_values_, row_bytes_);
      next_keys_ += slot_bytes_;
      next_values_ += slot_bytes_;
    }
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
    score<kVectors>(band, keys_.operands + skipped * reader_.stride(), keys_.steps + skipped,
                    count);
    adjust_scores(band, slots);
    const Blend blend = weigh<kVectors>(band, values_.steps + skipped, count);
    add_values<kVectors>(band, values_.operands + skipped / kPerOperand * reader_.stride(), count,
                         blend);
  }

  template <int kVectors>
  __attribute__((noinline)) void score(const Band& band, const float* keys, const float* steps,
                                       int count) {
    const int64_t stride = reader_.stride(), depth = ceil_div(size_, kPerOperand);
    for (int key = 0; key < count; key += kBroadcasts) {
      prefetch_some_rows();
      Floats sums[kBroadcasts][kVectors];
      outer_products<kPairs>(keys + key * stride, stride, 1, band.query, depth, sums);
      ONNXQ_UNROLL
      for (int r = 0; r < kBroadcasts; ++r) {
        ONNXQ_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          const Floats unit = kPairs ? band.step[v] * steps[key + r] : splat(1);
          scores_[(key + r) * kVectors + v] = sums[r][v] * unit;
        }
      }
    }
  }

  void add_bias(const Band& band, Slots slots) {
    const int count = slots.end - slots.first, vectors = band.vectors;
    const int64_t* strides = share_.op.bias_strides;
    float buffer[kSlotTile];
    if (strides[2] == 0 && (strides[1] == 0 || share_.group() == 1)) {  // one row for all queries
      const float* bias = share_.bias(band.first_query, slots, buffer);
      for (int key = 0; key < count; ++key) {
        for (int v = 0; v < vectors; ++v) scores_[key * vectors + v] += bias[key];
      }
      return;
    }
    for (int query = 0; query < band.queries; ++query) {
      const float* bias = share_.bias(band.first_query + query, slots, buffer);
      float* column = reinterpret_cast<float*>(scores_) + query;
      for (int key = 0; key < count; ++key) column[key * vectors * kLanes] += bias[key];
    }
  }

  __attribute__((noinline)) void adjust_scores(const Band& band, Slots slots) {
    const int count = slots.end - slots.first, vectors = band.vectors;
    if (share_.op.softcap > 0) cap_scores(scores_, count * vectors, share_.op.softcap);
    if (share_.op.bias) add_bias(band, slots);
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
  // with little weight keeps all its bits. With pairs, each takes in its value's step.
  template <int kVectors>
  __attribute__((noinline)) Blend weigh(Band& band, const float* value_steps, int count) {
    Floats peak[kVectors], total[kVectors] = {};
    Ints heaviest[kVectors] = {};  // on the bits, so that a NaN is kept
    ONNXQ_UNROLL
    for (int v = 0; v < kVectors; ++v) peak[v] = splat(kLowestScore);
    for (int key = 0; key < count; ++key) {
      ONNXQ_UNROLL
      for (int v = 0; v < kVectors; ++v) peak[v] = larger(peak[v], scores_[key * kVectors + v]);
    }
    for (int key = 0; key < count; ++key) {
      ONNXQ_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        Floats weight = decay(scores_[key * kVectors + v] - peak[v]);
        total[v] += weight;
        if constexpr (kPairs) {
          weight *= value_steps[key];
          heaviest[v] = larger(heaviest[v], Ints(weight));
        }
        scores_[key * kVectors + v] = weight;
      }
    }
    Blend blend;
    Floats step[kVectors];
    ONNXQ_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Floats largest = larger(band.largest[v], peak[v]), share = decay(peak[v] - largest);
      step[v] = larger(splat(kSmallestStep), Floats(heaviest[v]) / kWeightLevels);
      blend.earlier[v] = decay(band.largest[v] - largest);
      blend.tile[v] = kPairs ? share * step[v] : share;
      band.largest[v] = largest;
      band.total[v] = multiply_add(band.total[v], blend.earlier[v], total[v] * share);
    }
    if constexpr (kPairs) round_weights(step, count);
    return blend;
  }

  // Each row of pairs takes the place of two rows of weights.
  template <int kVectors>
  ONNXQ_INLINE void round_weights(const Floats (&step)[kVectors], int count) {
    Floats factor[kVectors];
    ONNXQ_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      factor[v] = 1 / step[v];
      scores_[count * kVectors + v] = Floats{};  // the rest of an odd count's last pair
    }
    for (int pair = 0; 2 * pair < count; ++pair) {
      const Floats* weights = scores_ + 2 * pair * kVectors;
      ONNXQ_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        scores_[pair * kVectors + v] =
            Floats(round_to_pairs(weights[v], weights[kVectors + v], factor[v], factor[v]));
      }
    }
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
      Floats total = band.total[v];
      for (int i = v * kLanes; share_.op.sinks && i < smaller((v + 1) * kLanes, band.queries);
           ++i) {
        total[i % kLanes] += share_.sink_weight(band.first_query + i, band.largest[v][i % kLanes]);
      }
      const Floats factor = 1 / total;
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
  TileReader reader_{share_.op, share_.cache, kBandQueries};
  const int size_ = share_.op.head_size, band_count_ = ceil_div(share_.queries, kBandQueries);
  const int band_vectors_ = (size_ + larger(kBroadcasts, kLanes)) * kBandVectors;
  const size_t scratch_bytes_ = 2 * band_count_ * band_vectors_ * sizeof(Floats);
  const Scratch scratch_{scratch_bytes_};
  const int64_t row_bytes_ = share_.cache.row_bytes(), slot_bytes_ = share_.cache.slot_bytes();
  const int prefetched_rows_ = ceil_div(kBroadcasts, band_count_);
  Tile keys_ = {}, values_ = {};
  uintptr_t next_keys_ = 0, next_values_ = 0;
  int next_rows_ = 0;
  Band bands_[kMostTiledQueries / kBandQueries];
  Floats scores_[(kSlotTile + kBroadcasts) * kBandVectors];
};

}  // namespace
}  // namespace onnxq::cpu

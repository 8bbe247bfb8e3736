// Attention for very few queries, whose speed is that of reading the cache from memory.
//
// Lanes run along a head, and rows are multiplied as they are stored. Each is read from memory once
// for all the queries. The head's size must be a multiple of kLanes.
#pragma once

#include "attention_share.h"

namespace onnxq::cpu {
namespace {

constexpr int kMostStreamedQueries = 8;
// The sums in registers are this many queries, by four keys or four vectors of a value.
constexpr int kMostQueriesAtOnce = 3;

// Consecutive rows of keys or of values.
struct CacheRun {
  const uint8_t* rows;
  int64_t row_bytes;
  int count, size;
};

// The sums of the lanes of four vectors.
ONNXQ_INLINE Floats4 four_sums(const Floats (&vectors)[4]) {
  Words words[4];
  ONNXQ_UNROLL
  for (int i = 0; i < 4; ++i) words[i] = reinterpret<Words>(vectors[i]);
  transpose_quarters(words);
  const auto part = [&](int i) { return reinterpret<Floats>(words[i]); };
  return reduce_quarters<Floats4>((part(0) + part(1)) + (part(2) + part(3)),
                                  [](Floats4 a, Floats4 b) { return a + b; });
}

// Queries and sums are float[query][size], and scores and weights float[query][kSlotTile]. While it
// works, each kernel prefetches as many bytes from `ahead` as it reads.
template <class Format, int kQueries>
struct RowKernelsOf {
  static void score(const CacheRun keys, const float* queries, uintptr_t ahead, float* scores) {
    for (int key = 0; key < keys.count; key += 4, ahead += 4 * keys.row_bytes) {
      prefetch<kSecondLevel>(ahead, 4 * keys.row_bytes);
      const uint8_t* rows[4];
      ONNXQ_UNROLL
      for (int k = 0; k < 4; ++k) {
        rows[k] = keys.rows + smaller(key + k, keys.count - 1) * keys.row_bytes;
      }
      Floats sums[kQueries][4] = {};
      for (int64_t i = 0; i < keys.size; i += kLanes) {
        ONNXQ_UNROLL
        for (int k = 0; k < 4; ++k) {
          const Floats part = Format::read(rows[k], i);
          ONNXQ_UNROLL
          for (int q = 0; q < kQueries; ++q) {
            sums[q][k] = multiply_add(part, load<Floats>(queries + q * keys.size + i), sums[q][k]);
          }
        }
      }
      ONNXQ_UNROLL
      for (int q = 0; q < kQueries; ++q) store(scores + q * kSlotTile + key, four_sums(sums[q]));
    }
  }

  template <int kVectors>
  static ONNXQ_INLINE void add_columns(const CacheRun values, const float* weights, int64_t first,
                                       uintptr_t& ahead, float* sums) {
    constexpr int kBytes = kVectors * kLanes * Format::kElementBytes;
    Floats totals[kQueries][kVectors];
    ONNXQ_UNROLL
    for (int q = 0; q < kQueries; ++q) {
      ONNXQ_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        totals[q][v] = load<Floats>(sums + q * values.size + first + v * kLanes);
      }
    }
    const uint8_t* row = values.rows + first * Format::kElementBytes;
    for (int key = 0; key < values.count; ++key, row += values.row_bytes, ahead += kBytes) {
      prefetch<kSecondLevel>(ahead, kBytes);
      ONNXQ_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Floats part = Format::read(row, v * kLanes);
        ONNXQ_UNROLL
        for (int q = 0; q < kQueries; ++q) {
          totals[q][v] = multiply_add(part, splat(weights[q * kSlotTile + key]), totals[q][v]);
        }
      }
    }
    ONNXQ_UNROLL
    for (int q = 0; q < kQueries; ++q) {
      ONNXQ_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        store(sums + q * values.size + first + v * kLanes, totals[q][v]);
      }
    }
  }

  static void add_values(const CacheRun values, const float* weights, uintptr_t ahead,
                         float* sums) {
    int first = 0;
    for (; first + 4 * kLanes <= values.size; first += 4 * kLanes) {
      add_columns<4>(values, weights, first, ahead, sums);
    }
    for (; first < values.size; first += kLanes)
      add_columns<1>(values, weights, first, ahead, sums);
  }
};

using RowKernel = void (*)(CacheRun run, const float* factors, uintptr_t ahead, float* results);

// Entry i takes i + 1 queries.
struct HeadKernels {
  RowKernel score[kMostQueriesAtOnce], add_values[kMostQueriesAtOnce];
};

template <class Format>
constexpr HeadKernels kHeadKernels = {
    {RowKernelsOf<Format, 1>::score, RowKernelsOf<Format, 2>::score,
     RowKernelsOf<Format, 3>::score},
    {RowKernelsOf<Format, 1>::add_values, RowKernelsOf<Format, 2>::add_values,
     RowKernelsOf<Format, 3>::add_values}};

const HeadKernels& head_kernels(const OnnxqAttention& op) {
  if (op.cache == ONNXQ_CACHE_INT8) return kHeadKernels<Int8Rows>;
  if (cache_float_type(op) == ONNXQ_FLOAT32) return kHeadKernels<Float32Rows>;
  return cache_float_type(op) == ONNXQ_FLOAT16 ? kHeadKernels<Float16Rows>
                                               : kHeadKernels<Bfloat16Rows>;
}

class StreamedAttention {
 public:
  explicit StreamedAttention(const Share& share) : share_(share) {
    const HeadRows rows = share.cache.rows(share.batch, share.kv_head, share.slots.first);
    prefetch<kSecondLevel>(
        address_of(rows.keys),
        smaller<int64_t>(share.slots.end - share.slots.first, kSlotTile) * share.cache.row_bytes());
    memset(sums_, 0, share.queries * size_ * sizeof(float));
    share.read_queries(0, share.queries, queries_, size_);
    for (int query = 0; query < share.queries; ++query) {
      visible_[query] = share_.visible(query);
      tails_[query] = {kLowestScore, 0};
      own_biases_[query] = share_.own_bias(query);
    }
  }

  void run() {
    for (Slots tile = share_.next_tile(share_.slots.first); tile.first < tile.end;
         tile = share_.next_tile(tile.end)) {
      if (!share_.op.bias || !bias_hides(tile)) attend(tile);
    }
    for (int query = 0; query < share_.queries; ++query) {
      share_.deliver(query, sums_ + query * size_, tails_[query]);
    }
  }

 private:
  bool bias_hides(Slots tile) const {
    for (int query = 0; query < share_.queries; ++query) {
      const float level = larger(own_biases_[query], tails_[query].largest);
      if (!share_.bias_hides(query, tile, level)) return false;
    }
    return true;
  }

  void attend(Slots tile) {
    const int count = tile.end - tile.first;
    const int64_t row_bytes = share_.cache.row_bytes();
    const HeadRows rows = share_.cache.rows(share_.batch, share_.kv_head, tile.first);
    const CacheRun keys = {rows.keys, row_bytes, count, size_};
    const CacheRun values = {rows.values, row_bytes, count, size_};
    const bool scaled = share_.op.cache == ONNXQ_CACHE_INT8;
    float* scores = reinterpret_cast<float*>(scores_);

    for_queries(kernels_.score, keys, queries_, size_, address_of(rows.values), scores, kSlotTile);
    if (scaled) apply_scales(keys);
    for (int query = 0; query < share_.queries; ++query) weigh(query, tile);
    if (scaled) apply_scales(values);
    const uintptr_t next_keys =
        address_of(rows.keys) + (tile.end < share_.slots.end ? count * row_bytes : 0);
    for_queries(kernels_.add_values, values, scores, kSlotTile, next_keys, sums_, size_);
  }

  // In batches of nearly equal size: four queries go as two and two.
  void for_queries(const RowKernel* kernels, CacheRun run, const float* factors, int factor_stride,
                   uintptr_t ahead, float* results, int result_stride) const {
    for (int done = 0; done < share_.queries;) {
      const int left = share_.queries - done;
      const int now = left == 4 ? 2 : smaller(left, kMostQueriesAtOnce);
      kernels[now - 1](run, factors + done * factor_stride, ahead, results + done * result_stride);
      done += now;
    }
  }

  // An 8-bit row's scale applies to its score or to its weight, which is cheaper than to its codes.
  void apply_scales(CacheRun run) {
    uint32_t words[kSlotTile] = {};
    float scales[kSlotTile];
    for (int i = 0; i < run.count; ++i)
      words[i] = load<uint32_t>(run.rows + i * run.row_bytes + size_);
    for (int i = 0; i < kSlotTile; ++i) scales[i] = cache_scale(words[i]);
    for (int query = 0; query < share_.queries; ++query) {
      for (int v = 0; v * kLanes < run.count; ++v)
        scores_[query][v] *= load<Floats>(scales + v * kLanes);
    }
  }

  // Turns a query's scores into weights, and scales its earlier sums to match.
  void weigh(int query, Slots tile) {
    const int count = tile.end - tile.first, vectors = ceil_div(count, kLanes);
    Floats* scores = scores_[query];
    float* each = reinterpret_cast<float*>(scores);
    if (share_.op.softcap > 0) cap_scores(scores, vectors, share_.op.softcap);
    if (share_.op.bias) {
      float buffer[kSlotTile];
      const float* bias = share_.bias(query, tile, buffer);
      for (int i = 0; i < count; ++i) each[i] += bias[i];
    }
    const Slots visible = visible_[query];
    ONNXQ_NO_UNROLL
    for (int64_t slot = tile.first; slot < smaller(visible.first, tile.end); ++slot) {
      each[slot - tile.first] = kHiddenScore;
    }
    const int64_t end = larger<int64_t>(smaller(visible.end, tile.end) - tile.first, 0);
    ONNXQ_NO_UNROLL
    for (int64_t i = end; i < vectors * kLanes; ++i) each[i] = kHiddenScore;

    PartialTail& tail = tails_[query];
    Floats peaks = splat(tail.largest), total{};
    for (int v = 0; v < vectors; ++v) peaks = larger(peaks, scores[v]);
    const float largest = largest_lane(peaks);
    for (int v = 0; v < vectors; ++v) total += scores[v] = decay(scores[v] - largest);
    if (largest != tail.largest) {
      const float shrink = decay(tail.largest - largest);
      float* sums = sums_ + query * size_;
      for (int i = 0; i < size_; i += kLanes) store(sums + i, load<Floats>(sums + i) * shrink);
      tail = {largest, tail.total * shrink};
    }
    tail.total += sum_of_lanes(total);
  }

  const Share& share_;
  const int size_ = share_.op.head_size;
  const HeadKernels& kernels_ = head_kernels(share_.op);
  Slots visible_[kMostStreamedQueries];
  PartialTail tails_[kMostStreamedQueries];
  float own_biases_[kMostStreamedQueries];
  Floats scores_[kMostStreamedQueries][kSlotTile / kLanes] = {};
  alignas(kCacheLine) float queries_[kMostStreamedQueries * kLargestHead];
  alignas(kCacheLine) float sums_[kMostStreamedQueries * kLargestHead];
};

}  // namespace
}  // namespace onnxq::cpu

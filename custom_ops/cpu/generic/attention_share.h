// One task's share of attention: some queries of one KV head, against some of its slots.
//
// A KV head's queries are numbered token by token, and within a token head by head, so that the
// heads of a group are neighbours and read each key together.
#pragma once

#include "cache.h"
#include "softmax.h"

namespace onnxq::cpu {
namespace {

// The most slots that are scored before the softmax is brought up to date.
constexpr int kSlotTile = 64;

// A slot whose bias is this far under that of one that the query sees has a weight of exactly 0.
constexpr float kHidingBias = 30000;

// A query's result over some slots is head_size weighted sums, and then these.
struct PartialTail {
  float largest, total;
};

ONNXQ_INLINE int64_t partial_floats(const OnnxqAttention& op) {
  return op.head_size + sizeof(PartialTail) / sizeof(float);
}

struct Share {
  const OnnxqAttention& op;
  const Cache& cache;
  int64_t batch, kv_head, first_query;
  int queries;
  Slots slots = {};
  float* partials = nullptr;  // where the results go if other tasks have the remaining slots

  int group() const { return op.heads / op.kv_heads; }
  int64_t token(int query) const { return (first_query + query) / group(); }
  int64_t head(int query) const { return kv_head * group() + (first_query + query) % group(); }

  // What the row's length, causality and the window leave. Neither end falls from query to query.
  Slots visible(int query) const {
    const Slots fresh = new_slots(op, batch);
    if (!op.causal) return {0, fresh.end};
    const int64_t after = fresh.first + token(query) + 1, end = smaller(after, fresh.end);
    return {op.window > 0 ? smaller(larger<int64_t>(after - op.window, 0), end) : 0, end};
  }

  // A window moves the first slot from query to query. Tiles then end at fixed slots, or a query's
  // sums would be grouped by where its block of queries starts.
  int64_t tile_end(int64_t first) const {
    return smaller(first + kSlotTile - (op.window > 0 ? first % kSlotTile : 0), slots.end);
  }

  // The next consecutive slots from `first` on that the mask shows; empty if there are none.
  Slots next_tile(int64_t first) const {
    if (!op.mask) return {first, tile_end(first)};
    if (op.mask_bytes == 8) return next_shown<int64_t>(first);
    return op.mask_bytes == 4 ? next_shown<int32_t>(first) : next_shown<uint8_t>(first);
  }

  template <class Flag>
  Slots next_shown(int64_t first) const {
    const auto* flags = static_cast<const uint8_t*>(op.mask) + batch * op.total * sizeof(Flag);
    const auto shown = [flags](int64_t slot) { return load<Flag>(flags + slot * sizeof(Flag)); };
    while (first < slots.end && !shown(first)) ++first;
    const int64_t limit = tile_end(first);
    int64_t end = first;
    while (end < limit && shown(end)) ++end;
    return {first, end};
  }

  // Writes `count` queries from `first` on, times the scale, `stride` apart.
  void read_queries(int first, int count, float* values, int stride) const {
    const int size = op.head_size;
    const float scale = op.scale;
    if (group() == 1 && !op.cos && !op.query_gain) {  // rows that lie evenly, and need no more
      const int64_t start = (batch * op.tokens + token(first)) * op.query_stride + kv_head * size;
      read_floats(op.query, op.type, start, size, values, {count, stride, op.query_stride});
      for (; count > 0; --count, values += stride) {
        for (int i = 0; i < size; ++i) values[i] *= scale;
      }
      return;
    }
    for (int query = first; query < first + count;) {
      const TokenReader reader(op, batch, token(query));
      const int64_t end = (kv_head + 1) * group();
      for (int64_t h = head(query); h < end && query < first + count;
           ++h, ++query, values += stride) {
        reader.query(h, values);
        for (int i = 0; i < size; ++i) values[i] *= scale;
      }
    }
  }

  const float* bias(int query, Slots tile, float (&buffer)[kSlotTile]) const {
    const int64_t row = batch * op.bias_strides[0] + head(query) * op.bias_strides[1] +
                        token(query) * op.bias_strides[2];
    return view_floats(op.bias, op.type, row + tile.first, tile.end - tile.first, buffer);
  }

  // The bias of the query's own slot, which most biases leave visible. It lets the tiles before
  // that slot be skipped, when no score is known yet.
  float own_bias(int query) const {
    if (!op.bias) return kLowestScore;
    const int64_t own = new_slots(op, batch).first + token(query);
    if (own >= visible(query).end || !shows(own)) return kLowestScore;
    float buffer[kSlotTile];
    return *bias(query, {own, own + 1}, buffer);
  }

  bool shows(int64_t slot) const {
    if (!op.mask) return true;
    const auto* flag =
        static_cast<const uint8_t*>(op.mask) + (batch * op.total + slot) * op.mask_bytes;
    if (op.mask_bytes == 8) return load<int64_t>(flag) != 0;
    return op.mask_bytes == 4 ? load<int32_t>(flag) != 0 : *flag != 0;
  }

  // Whether a tile can add nothing to a query that sees a score or a bias of `level`. That is
  // relative, since a query whose every slot has the same huge negative bias sees them all.
  bool bias_hides(int query, Slots tile, float level) const {
    float buffer[kSlotTile];
    const float* values = bias(query, tile, buffer);
    const float limit = level - kHidingBias;
    if (!(values[0] < limit)) return false;
    int hidden = 0;
    for (int i = 0; i < tile.end - tile.first; ++i) hidden += values[i] < limit;
    return hidden == tile.end - tile.first;
  }

  // What a query's sink adds to the total of its weights, which are relative to `largest`. If that
  // overflows, the sink has all the weight, and the output is rightly 0.
  float sink_weight(int query, float largest) const {
    const float lead = load<float>(op.sinks + head(query)) - largest;
    return lead > 0 ? 1 / decay(-lead) : decay(lead);
  }

  // Overwrites `sums`.
  void deliver(int query, float* sums, PartialTail tail) const {
    const int size = op.head_size;
    if (partials) {
      float* partial = partials + query * partial_floats(op);
      memcpy(partial, sums, size * sizeof(float));
      return store(partial + size, tail);
    }
    if (op.sinks) tail.total += sink_weight(query, tail.largest);
    const float factor = 1 / tail.total;
    for (int i = 0; i < size; ++i) sums[i] = tail.total == 0 ? 0.0f : sums[i] * factor;
    write_outputs(query, 1, sums, 0);
  }

  // `count` finished queries from `first` on, `stride` apart.
  void write_outputs(int first, int count, const float* values, int stride) const {
    const int size = op.head_size, together = group() == 1 ? count : 1;
    for (int query = first; query < first + count; query += together, values += stride) {
      const int64_t token_index = batch * op.tokens + token(query);
      write_floats(values, size, op.output, op.type, (token_index * op.heads + head(query)) * size,
                   {together, stride, int64_t{op.heads} * size});
    }
  }
};

}  // namespace
}  // namespace onnxq::cpu

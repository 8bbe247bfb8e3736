// Attention: brings the cache up to date, and cuts the rest into tasks. The cut depends only on
// sizes and lengths, so the result does not depend on the threads.
#pragma once

#include "streamed_attention.h"
#include "tiled_attention.h"

namespace onnxq::cpu {
namespace {

// With few queries, the slots are divided too: into parts of about this many, until there are
// enough tasks. Shorter contexts than kFewestSplitSlots stay whole.
constexpr int64_t kSplitSlots = 384, kFewestSplitSlots = 48, kEnoughTasks = 32;
// With a cache, up to this many tokens get the very bits that a step for each would give, so that
// checking guessed tokens in one pass cannot change a text.
constexpr int64_t kMostGuessedTokens = 4;

class Attention {
 public:
  // For `tokens` of the op's new tokens, from `first_token` on.
  Attention(const OnnxqAttention& op, const Cache& cache, int64_t first_token, int64_t tokens)
      : op_(op),
        cache_(cache),
        first_query_(first_token * (op.heads / op.kv_heads)),
        head_queries_(tokens * (op.heads / op.kv_heads)) {}

  void run(const ThreadPool& pool) const {
    parallel_for(pool, units_ * parts_,
                 [this](int64_t task) { attend(task / parts_, task % parts_); });
    for (int64_t unit = 0; parts_ > 1 && unit < units_; ++unit) merge(unit);
  }

 private:
  // An even number, so that an odd number of KV heads loads two threads alike.
  int64_t count_parts() const {
    if (blocks_ > 1 || cache_.in_place() || units_ >= kEnoughTasks) return 1;
    int64_t longest = 0;
    for (int64_t unit = 0; unit < units_; unit += op_.kv_heads) {
      const Slots slots = whole_share(unit).slots;
      longest = larger(longest, slots.end - slots.first);
    }
    if (longest < kFewestSplitSlots) return 1;
    return round_up(smaller(ceil_div(longest, kSplitSlots), ceil_div(kEnoughTasks, units_)), 2);
  }

  // A head's last queries come first: under a causal mask they take longest.
  Share whole_share(int64_t unit) const {
    const int64_t head = unit / blocks_, first = (blocks_ - 1 - unit % blocks_) * kMostTiledQueries;
    const int queries = smaller<int64_t>(kMostTiledQueries, head_queries_ - first);
    Share share = {op_,    cache_, head / op_.kv_heads, head % op_.kv_heads, first_query_ + first,
                   queries};
    share.slots = {share.visible(0).first, share.visible(queries - 1).end};
    return share;
  }

  float* partials(int64_t unit, int64_t part) const {
    return reinterpret_cast<float*>(partials_.data) + (unit * parts_ + part) * part_floats_;
  }

  void attend(int64_t unit, int64_t part) const {
    Share share = whole_share(unit);
    if (parts_ > 1) {
      const int64_t first = share.slots.first, length = share.slots.end - first;
      share.slots = {first + length * part / parts_, first + length * (part + 1) / parts_};
      share.partials = partials(unit, part);
    }
    if (share.queries <= kMostStreamedQueries && op_.head_size % kLanes == 0 &&
        !cache_.in_place()) {
      StreamedAttention(share).run();
    } else if (uses_pairs(op_)) {
      TiledAttention<kFastPairs>(share).run();
    } else {
      TiledAttention<false>(share).run();
    }
  }

  void merge(int64_t unit) const {
    const Share share = whole_share(unit);
    const int size = op_.head_size;
    for (int query = 0; query < share.queries; ++query) {
      const auto partial = [&](int64_t part) {
        return partials(unit, part) + query * partial_floats(op_);
      };
      PartialTail all = {kLowestScore, 0};
      for (int64_t part = 0; part < parts_; ++part) {
        all.largest = larger(all.largest, load<PartialTail>(partial(part) + size).largest);
      }
      float sums[kLargestHead];
      memset(sums, 0, size * sizeof(float));
      for (int64_t part = 0; part < parts_; ++part) {
        const float* values = partial(part);
        const PartialTail tail = load<PartialTail>(values + size);
        const float shrink = decay(tail.largest - all.largest);
        for (int i = 0; i < size; ++i) sums[i] += values[i] * shrink;
        all.total += tail.total * shrink;
      }
      share.deliver(query, sums, all);
    }
  }

  const OnnxqAttention& op_;
  const Cache& cache_;
  const int64_t first_query_, head_queries_;
  // A unit is one block of the queries of one KV head.
  const int64_t blocks_ = ceil_div(head_queries_, kMostTiledQueries);
  const int64_t units_ = op_.batch * op_.kv_heads * blocks_;
  const int64_t parts_ = count_parts();
  // Whole cache lines, so that no two tasks write to one.
  const int64_t part_floats_ =
      parts_ > 1 ? round_up(head_queries_ * partial_floats(op_), kCacheLine / 4) : 0;
  const Scratch partials_{units_ * parts_ * part_floats_ * sizeof(float)};
};

void run_attention(const OnnxqAttention& op, const ThreadPool& pool) {
  const Cache cache(op);
  cache.update(pool);
  const bool one_by_one = op.present_slots > 0 && op.tokens <= kMostGuessedTokens;
  const int64_t together = one_by_one ? 1 : op.tokens;
  for (int64_t token = 0; token < op.tokens; token += together) {
    Attention(op, cache, token, together).run(pool);
  }
}

}  // namespace
}  // namespace onnxq::cpu

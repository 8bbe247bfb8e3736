// Attention: brings the cache up to date, and cuts the rest into tasks.
//
// A token's bits depend only on the slots that it sees, and on whether its pass is a step or a
// chunk of a prompt. The batch, the cache's room, the threads and the chunk's ends change none.
#pragma once

#include "streamed_attention.h"
#include "tiled_attention.h"

namespace onnxq::cpu {
namespace {

// In a step the slots are divided too: into parts of about this many, until one row of the batch
// has enough tasks. Shorter contexts than kFewestSplitSlots stay whole.
constexpr int64_t kSplitSlots = 384, kFewestSplitSlots = 48, kEnoughTasks = 32;
// A short prompt's queries go in smaller blocks, until there are this many.
constexpr int64_t kFewestBlocks = 8;

class Attention {
 public:
  Attention(const OnnxqAttention& op, const Cache& cache) : op_(op), cache_(cache) {}

  void run(const ThreadPool& pool) const {
    parallel_for(pool, units_ * most_parts_,
                 [this](int64_t task) { attend(task / most_parts_, task % most_parts_); });
    for (int64_t unit = 0; most_parts_ > 1 && unit < units_; ++unit) merge(unit);
  }

 private:
  int64_t choose_block_queries() const {
    if (op_.tokens <= kMostStepTokens) return kMostTiledQueries;
    const int64_t wanted = ceil_div(kFewestBlocks, op_.batch * op_.kv_heads);
    const int64_t even = round_up(ceil_div(pass_queries_, wanted), kBandQueries);
    return smaller<int64_t>(even, kMostTiledQueries);
  }

  // An even number, so that an odd number of KV heads loads two threads alike.
  int64_t count_parts(Slots slots) const {
    const int64_t length = slots.end - slots.first;
    if (!is_step_ || length < kFewestSplitSlots || op_.kv_heads >= kEnoughTasks) return 1;
    const int64_t enough = ceil_div(kEnoughTasks, op_.kv_heads);
    return round_up(smaller(ceil_div(length, kSplitSlots), enough), 2);
  }

  // A head's last queries come first: under a causal mask they take longest.
  Share whole_share(int64_t unit) const {
    const int64_t head = unit / head_blocks_, block = head_blocks_ - 1 - unit % head_blocks_;
    const int64_t pass = block / pass_blocks_, first = block % pass_blocks_ * block_queries_;
    const int queries = smaller(block_queries_, pass_queries_ - first);
    Share share = {
        op_,    cache_, head / op_.kv_heads, head % op_.kv_heads, pass * pass_queries_ + first,
        queries};
    share.slots = {share.visible(0).first, share.visible(queries - 1).end};
    return share;
  }

  int64_t count_most_parts() const {
    int64_t most = 1;
    for (int64_t row = 0; is_step_ && row < op_.batch; ++row) {
      // A row's first unit has its last token, which sees the most.
      const Share share = whole_share(row * op_.kv_heads * head_blocks_);
      most = larger(most, count_parts(share.slots));
    }
    return most;
  }

  float* partials(int64_t unit, int64_t part) const {
    return reinterpret_cast<float*>(partials_.data) + (unit * most_parts_ + part) * part_floats_;
  }

  void attend(int64_t unit, int64_t part) const {
    Share share = whole_share(unit);
    const int64_t parts = count_parts(share.slots);
    if (part >= parts) return;
    if (parts > 1) {
      const int64_t first = share.slots.first, length = share.slots.end - first;
      share.slots = {first + length * part / parts, first + length * (part + 1) / parts};
      share.partials = partials(unit, part);
    }
    if (op_.tokens <= kMostStepTokens && share.queries <= kMostStreamedQueries &&
        op_.head_size % kLanes == 0) {
      StreamedAttention(share).run();
    } else if (uses_pairs(op_)) {
      TiledAttention<kFastPairs>(share).run();
    } else {
      TiledAttention<false>(share).run();
    }
  }

  void merge(int64_t unit) const {
    const Share share = whole_share(unit);
    const int64_t parts = count_parts(share.slots);
    if (parts == 1) return;
    const int size = op_.head_size;
    for (int query = 0; query < share.queries; ++query) {
      const auto partial = [&](int64_t part) {
        return partials(unit, part) + query * partial_floats(op_);
      };
      PartialTail all = {kLowestScore, 0};
      for (int64_t part = 0; part < parts; ++part) {
        all.largest = larger(all.largest, load<PartialTail>(partial(part) + size).largest);
      }
      float sums[kLargestHead];
      memset(sums, 0, size * sizeof(float));
      for (int64_t part = 0; part < parts; ++part) {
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
  // A step's tokens each have a pass to themselves, so that checking guessed tokens in one run
  // gives the bits that a step for each would.
  const bool is_step_ = (op_.present_slots > 0 || op_.cross) && op_.tokens <= kMostStepTokens;
  const int64_t passes_ = is_step_ ? op_.tokens : 1;
  const int64_t pass_queries_ = op_.tokens / passes_ * (op_.heads / op_.kv_heads);
  // A unit is one block of the queries of one KV head.
  const int64_t block_queries_ = choose_block_queries();
  const int64_t pass_blocks_ = ceil_div(pass_queries_, block_queries_);
  const int64_t head_blocks_ = passes_ * pass_blocks_;
  const int64_t units_ = op_.batch * op_.kv_heads * head_blocks_;
  const int64_t most_parts_ = count_most_parts();
  // Whole cache lines, so that no two tasks write to one.
  const int64_t part_floats_ =
      round_up(smaller(pass_queries_, block_queries_) * partial_floats(op_), kCacheLine / 4);
  const Scratch partials_{most_parts_ > 1 ? units_ * most_parts_ * part_floats_ * sizeof(float)
                                          : 0};
};

void run_attention(const OnnxqAttention& op, const ThreadPool& pool) {
  const Cache cache(op);
  cache.update(pool);
  if (op.tokens > 0) Attention(op, cache).run(pool);
}

}  // namespace
}  // namespace onnxq::cpu

// Attention for one token, with its norms, RoPE and the append, in one kernel.
//
// A block takes one KV head and up to 16 of its query heads. Each warp streams tiles of keys of its
// own, and several blocks share a long context. Their parts meet in the shared memory of a cluster,
// or else in the workspace and a second kernel. The grid depends on the cache's room, not on how
// much of it is used, so a CUDA graph can replay it.
#include <algorithm>

#include "attention_heads.cuh"
#include "attention_warp.cuh"
#include "ptx_hopper.cuh"

namespace onnxq::cuda {
namespace {

constexpr int kMostClusterBlocks = 8, kMostSplits = 32, kMergeThreads = 128;

template <class S>
constexpr int kTileKeys = S::kBytes <= 256 ? 32 : 16;

// To start early, a block must fit beside one of the row GEMV's, which leaves 9,216 registers in
// each quarter of a multiprocessor.
template <class S>
constexpr int kMostWarps = S::kBytes <= 128 ? 8 : 4;

// A warp's keys and values. At the end, its sums take their place.
template <class S>
constexpr int kWarpBytes = 2 * kTileKeys<S> * S::kStride;

// Four elements of one query's output, over some of the keys.
struct Part {
  Quad sums;
  float top, total;

  __device__ __forceinline__ void add(const Part& other) {
    const float highest = fmaxf(top, other.top);
    const float own = fade(top, highest), theirs = fade(other.top, highest);
    *this = {sums * own + other.sums * theirs, highest, total * own + other.total * theirs};
  }
};

// On its way between blocks, a Part is two quads.
constexpr int kPartFloats = 2 * kQuad;

__device__ __forceinline__ Part load_part(const float* source) {
  const Floats<2> weights = load_aligned<2>(source + kQuad);
  return {load_aligned<kQuad>(source), weights.at[0], weights.at[1]};
}

struct Decoding {
  Attention job;
  int token;        // of the op's new ones
  int query_tiles;  // to a KV head
  int splits;
  int items;     // quads in the outputs of a tile of queries
  float* parts;  // [tile of queries, item, split], where there are splits but no clusters
};

// Which tile of queries that is.
struct QueryTile {
  uint32_t batch;
  int token, kv_head, first_head, heads;
  bool appends;

  __device__ __forceinline__ QueryTile(const Decoding& decoding, uint32_t index) {
    const Attention& job = decoding.job;
    const uint32_t head = index / decoding.query_tiles;
    const int skipped = index % decoding.query_tiles * kWarpQueries;
    batch = head / job.op.kv_heads;
    token = decoding.token;
    kv_head = head % job.op.kv_heads;
    first_head = kv_head * job.group + skipped;
    heads = lesser(job.group - skipped, kWarpQueries);
    appends = skipped == 0;
  }
};

template <class S>
__device__ __forceinline__ void write_item(const Attention& job, const QueryTile& tile, int item,
                                           const Part& whole) {
  constexpr int kQuads = S::kWidth / kQuad;
  const int head = tile.first_head + item / kQuads;
  const float factor = inverse_of_total(job.op, head, whole.top, whole.total);
  const int64_t row = (tile.batch * job.op.tokens + tile.token) * job.op.heads + head;
  write_attended<typename S::T>(job, row, item % kQuads * kQuad, whole.sums * factor);
}

// `count` parts, of which the ith is part_at(i). Always in that order, for the same bits each time.
template <class PartAt>
__device__ __forceinline__ Part add_parts(int count, PartAt part_at) {
  Part whole = part_at(0);
#pragma unroll 4
  for (int i = 1; i < count; ++i) whole.add(part_at(i));
  return whole;
}

// The previous kernel may still be running, so the length that this goes by is only a guess.
template <class S>
__device__ __forceinline__ void prefetch_first_tile(const Attention& job, const QueryTile& tile,
                                                    int skipped) {
  constexpr int kLineBytes = 128;
  const OnnxqAttention& op = job.op;
  const Extent guess = Extent::ending_at(op, op.last ? ptx::peek(op.last + tile.batch) : op.total);
  const int end = guess.start + tile.token + 1 - skipped, first = greater(end - kTileKeys<S>, 0);
  const int64_t bytes = (end - first) * job.keys.slot_stride;
  for (int offset = lane() * kLineBytes; offset < bytes; offset += kWarpSize * kLineBytes) {
    ptx::prefetch(job.keys.at(tile.batch, tile.kv_head, first) + offset);
    ptx::prefetch(job.values.at(tile.batch, tile.kv_head, first) + offset);
  }
}

// The warps take turns at the queries, and in the block that has the new slot at its key and value.
// Those go to the cache, and straight into the last rows of the first warp's tile.
template <class S>
__device__ __forceinline__ void place_new_heads(const Attention& job, const QueryTile& tile,
                                                int slot, bool has_new_slot, bool is_seen,
                                                uint32_t query_rows) {
  const OnnxqAttention& op = job.op;
  const int64_t position = rope_row(op, tile.batch, tile.token, slot);
  const int count = tile.heads + (has_new_slot ? 2 : 0);
#pragma unroll 1
  for (int i = uniform_warp(); i < count; i += blockDim.x / kWarpSize) {
    const bool is_query = i < tile.heads, is_key = i == tile.heads;
    const uint8_t* source = is_query
                                ? job.new_queries.at(tile.batch, tile.first_head + i, tile.token)
                            : is_key ? job.new_keys.at(tile.batch, tile.kv_head, tile.token)
                                     : job.new_values.at(tile.batch, tile.kv_head, tile.token);
    const float* gain = is_query ? op.query_gain : is_key ? op.key_gain : nullptr;
    Head<S> head = read_head<S>(op, source, gain, is_query || is_key, position);
    uint32_t row = query_rows + i * S::kStride;
    if (!is_query) {
      uint8_t* cached = is_key ? job.keys.at(tile.batch, tile.kv_head, slot)
                               : job.values.at(tile.batch, tile.kv_head, slot);
      head = write_head<S>(op, job.keys, tile.appends ? cached : nullptr, head);
      if (!is_seen || is_padding(op, tile.batch, slot)) head = {};
      row = (is_key ? kWarpBytes<S> / 2 : kWarpBytes<S>)-S::kStride;
    }
#pragma unroll
    for (int j = 0; j < S::kWidth / kWarpSize; ++j) {
      using T = typename S::T;
      ptx::store(shared_at(row + (lane() + j * kWarpSize) * sizeof(T)), narrow<T>(head.at[j]));
    }
  }
}

// A row of a warp's stash is a query's sums, then its top score and its total.
template <class S>
__device__ __forceinline__ float* stashed_row(int warp, int query) {
  constexpr int kFloats = S::kWidth + 8;  // which moves the next row to other banks
  static_assert(kWarpQueries * kFloats * sizeof(float) <= kWarpBytes<S>);
  return reinterpret_cast<float*>(shared_at(warp * kWarpBytes<S>)) + query * kFloats;
}

template <class S>
__device__ __forceinline__ void stash(const WarpAttention<S, kTileKeys<S>>& own, int warp,
                                      int queries) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (lane() / 4 + 8 * half >= queries) break;
    float* row = stashed_row<S>(warp, lane() / 4 + 8 * half);
#pragma unroll
    for (int i = 0; i < S::kWidth / 8; ++i) {
      const float* sums = own.sums[i].values + 2 * half;
      store_aligned(row + 8 * i + 2 * (lane() % 4), Floats<2>{{sums[0], sums[1]}});
    }
    if (lane() % 4 == 0)
      store_aligned(row + S::kWidth, Floats<2>{{own.top[half], own.total[half]}});
  }
}

template <class S>
__device__ __forceinline__ Part stashed_part(int warp, int item) {
  constexpr int kQuads = S::kWidth / kQuad;
  const float* row = stashed_row<S>(warp, item / kQuads);
  const Floats<2> weights = load_aligned<2>(row + S::kWidth);
  return {load_aligned<kQuad>(row + item % kQuads * kQuad), weights.at[0], weights.at[1]};
}

template <class S>
__global__ void __launch_bounds__(kMostWarps<S>* kWarpSize, 1)
    attend_once(const Decoding decoding) {
  using Warp = Team<true>;
  constexpr int kKeys = kTileKeys<S>;
  ptx::let_next_kernel_start();
  const Attention& job = decoding.job;
  const OnnxqAttention& op = job.op;
  const int warp = uniform_warp(), warps = blockDim.x / kWarpSize, splits = decoding.splits;
  const uint32_t index = blockIdx.x / splits, rank = blockIdx.x % splits;
  const QueryTile tile(decoding, index);
  const int skipped = (warp * splits + rank) * kKeys;  // the slots of newer tiles
  const uint32_t key_rows = warp * kWarpBytes<S>, value_rows = key_rows + kWarpBytes<S> / 2;
  const uint32_t query_rows = warps * kWarpBytes<S>;
  prefetch_first_tile<S>(job, tile, skipped);
#ifdef ONNXQ_CLUSTERS
  const bool in_cluster = splits > 1 && !decoding.parts;
  float* inbox = reinterpret_cast<float*>(shared_at(query_rows + kWarpQueries * S::kStride));
  if (in_cluster) ptx::sync_cluster();  // every block has started
#endif
  ptx::wait_for_previous_kernel();

  const Extent extent = Extent::of_row(op, tile.batch);
  // The newest tile ends with this slot: the token's own, or in cross-attention the last.
  const int slot = op.cross ? extent.end - 1 : extent.start + tile.token;
  const KeyWalk<kKeys> walk = {tile.batch, tile.kv_head, extent.first_seen(op, tile.token),
                               extent.last_seen(op, tile.token), warps * splits * kKeys};
  const KeyTile newest = walk.tile_at(op, slot + 1 - skipped - kKeys);
  if (walk.reaches(newest.first)) {
    const int old_rows = skipped == 0 && !op.cross ? kKeys - 1 : kKeys;
    walk.template request<S, Warp>(op, job.keys, newest, key_rows, old_rows);
    walk.template request<S, Warp>(op, job.values, newest, value_rows, old_rows);
  }
  place_new_heads<S>(job, tile, slot, rank == 0 && !op.cross, slot < extent.end, query_rows);
  __syncthreads();  // the new heads are in place

  // Rows past the last query hold garbage, which stays in those rows.
  const auto query = [&](int row) {
    return Query::of(op, extent, tile.batch, tile.first_head + lesser(row, tile.heads - 1),
                     tile.token);
  };
  const Query queries[2] = {query(lane() / 4), query(lane() / 4 + 8)};
  WarpAttention<S, kKeys> own;
  own.template attend<Warp>(job, walk, newest, queries, query_rows, key_rows, value_rows);
  __syncwarp();  // the tile is free; the lanes meet anyway
  stash<S>(own, warp, tile.heads);
  __syncthreads();  // every warp's sums are stashed

  const int items = tile.heads * (S::kWidth / kQuad);
  const int busy_warps =
      (slot - walk.oldest - static_cast<int>(rank) * kKeys) / (splits * kKeys) + 1;
  for (int item = threadIdx.x; item < items; item += blockDim.x) {
    const Part part =
        add_parts(lesser(warps, busy_warps), [&](int i) { return stashed_part<S>(i, item); });
    if (splits == 1) {
      write_item<S>(job, tile, item, part);
    } else if (decoding.parts) {
      float* to =
          decoding.parts + ((int64_t{index} * decoding.items + item) * splits + rank) * kPartFloats;
      store_aligned(to, part.sums);
      store_aligned(to + kQuad, Floats<2>{{part.top, part.total}});
    } else {
#ifdef ONNXQ_CLUSTERS
      // Block item % splits finishes it. That block's inbox is [its items][rank].
      float* to = inbox + (item / splits * splits + rank) * kPartFloats;
      const float* sums = part.sums.at;
      ptx::store_to_block(to, item % splits, {sums[0], sums[1], sums[2], sums[3]});
      ptx::store_to_block(to + kQuad, item % splits, {part.top, part.total, 0.0f, 0.0f});
#endif
    }
  }
#ifdef ONNXQ_CLUSTERS
  if (!in_cluster) return;
  ptx::sync_cluster();  // the inbox is full
  for (int item = threadIdx.x * splits + rank; item < items; item += blockDim.x * splits) {
    const float* parts = inbox + (item - rank) * kPartFloats;
    write_item<S>(job, tile, item,
                  add_parts(splits, [&](int i) { return load_part(parts + i * kPartFloats); }));
  }
#endif
}

template <class S>
__global__ void __launch_bounds__(kMergeThreads) merge_parts(const Decoding decoding) {
  const QueryTile tile(decoding, blockIdx.x);
  for (int item = threadIdx.x; item < tile.heads * (S::kWidth / kQuad); item += kMergeThreads) {
    const float* parts = decoding.parts + (int64_t{blockIdx.x} * decoding.items + item) *
                                              decoding.splits * kPartFloats;
    write_item<S>(decoding.job, tile, item, add_parts(decoding.splits, [&](int i) {
                    return load_part(parts + i * kPartFloats);
                  }));
  }
}

struct DecodePlan {
  int64_t tiles;
  int query_tiles, items, warps, splits, shared_bytes;
  bool in_cluster;

  size_t workspace_bytes() const {
    return splits == 1 || in_cluster ? 0 : tiles * items * splits * kPartFloats * sizeof(float);
  }
};

template <class S>
DecodePlan plan_decode(const OnnxqAttention& op) {
  const Card card = current_card();
  const int group = op.heads / op.kv_heads;
  DecodePlan plan;
  plan.query_tiles = static_cast<int>(ceil_div(group, kWarpQueries));
  plan.tiles = op.batch * op.kv_heads * plan.query_tiles;
  plan.items = std::min(group, kWarpQueries) * (S::kWidth / kQuad);
  const int inbox_bytes = card.has_clusters ? plan.items * kPartFloats * sizeof(float) : 0;
  const int fixed_bytes = kWarpQueries * S::kStride + inbox_bytes;
  plan.warps = std::min((card.shared_bytes_per_block - fixed_bytes) / kWarpBytes<S>, kMostWarps<S>);
  plan.shared_bytes = plan.warps * kWarpBytes<S> + fixed_bytes;

  // Until each warp has one tile, or each multiprocessor one block.
  const int64_t seen = op.window ? std::min(op.window, op.total) : op.total;
  const int most = card.has_clusters ? kMostClusterBlocks : kMostSplits;
  plan.splits = 1;
  while (plan.splits < most && plan.splits * plan.warps * kTileKeys<S> < seen &&
         2 * plan.splits * plan.tiles <= card.multiprocessors) {
    plan.splits *= 2;
  }
  plan.in_cluster = plan.splits > 1 && card.has_clusters;
  return plan;
}

}  // namespace

size_t decode_workspace_bytes(const OnnxqAttention& op) {
  size_t bytes = 0;
  with_head_shape(op,
                  [&](auto shape) { bytes = plan_decode<decltype(shape)>(op).workspace_bytes(); });
  return bytes;
}

void attend_token_by_token(const Attention& job, void* workspace, void* stream) {
  with_head_shape(job.op, [&](auto shape) {
    using S = decltype(shape);
    const DecodePlan plan = plan_decode<S>(job.op);
    float* const parts = plan.workspace_bytes() ? static_cast<float*>(workspace) : nullptr;
    for (int token = 0; token < job.op.tokens; ++token) {
      const Decoding decoding = {job, token, plan.query_tiles, plan.splits, plan.items, parts};
      launch("attention for one token", attend_once<S>,
             {plan.tiles * plan.splits, plan.warps * kWarpSize, plan.shared_bytes, 1,
              Start::kEarlyMakingRoom, plan.in_cluster ? plan.splits : 1},
             stream, decoding);
      if (!parts) continue;
      launch("the merge of attention", merge_parts<S>, {plan.tiles, kMergeThreads}, stream,
             decoding);
    }
  });
}

}  // namespace onnxq::cuda

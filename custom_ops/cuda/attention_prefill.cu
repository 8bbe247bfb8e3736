// Attention for many tokens. A block takes one KV head, and 16 queries for each of its warps.
//
// Queries are counted by token and then by head within the group, so a tile of keys serves all of
// the heads that share it. A block visits only the tiles that one of its queries can see.
#include <algorithm>

#include "attention_warp.cuh"

namespace onnxq::cuda {
namespace {

constexpr int kMostWarps = 4;

// Wide rows leave fewer registers for scores, and less shared memory.
template <class S>
constexpr int kTileKeys = S::kBytes <= 256           ? 64
                          : S::kWidth < kLargestHead ? 32
                                                     : 16;

template <class S>
__global__ void __launch_bounds__(kMostWarps* kWarpSize, S::kBytes <= 128 ? 3 : 1)
    attend_in_tiles(const Attention job) {
  using Block = Team<false>;
  constexpr int kKeys = kTileKeys<S>;
  constexpr uint32_t kKeyRows = 0, kValueRows = kKeys * S::kStride, kQueryRows = 2 * kValueRows;
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  const OnnxqAttention& op = job.op;
  // The last queries see the most, so they go first.
  const uint32_t heads = op.batch * op.kv_heads, block = gridDim.x - 1 - blockIdx.x;
  const uint32_t batch = block % heads / op.kv_heads, kv_head = block % op.kv_heads;
  const uint32_t group = job.group, count = blockDim.x / kWarpSize * kWarpQueries;
  const uint32_t first = block / heads * count, last = op.tokens * group - 1;
  // Queries past the last repeat it, and are never written.
  const auto token_of = [=](uint32_t i) { return lesser(first + i, last) / group; };
  const auto head_of = [=](uint32_t i) {
    return kv_head * group + lesser(first + i, last) % group;
  };

  request_rows<S, Block>(
      job.queries, op.head_size, kQueryRows, count,
      [=, rows = job.queries](int i) { return rows.at(batch, head_of(i), token_of(i)); });
  const Extent extent = Extent::of_row(op, batch);
  const KeyWalk<kKeys> walk = {batch, static_cast<int>(kv_head), extent.first_seen(op, token_of(0)),
                               extent.last_seen(op, token_of(count - 1)), kKeys};
  // This one is always visited, if only to wait for the queries.
  const KeyTile newest = walk.tile_at(op, greater(walk.newest, walk.oldest) + 1 - kKeys);
  walk.template request<S, Block>(op, job.keys, newest, kKeyRows);
  walk.template request<S, Block>(op, job.values, newest, kValueRows);

  const uint32_t warp_first = threadIdx.x / kWarpSize * kWarpQueries, own = warp_first + lane() / 4;
  const Query queries[2] = {Query::of(op, extent, batch, head_of(own), token_of(own)),
                            Query::of(op, extent, batch, head_of(own + 8), token_of(own + 8))};
  WarpAttention<S, kKeys> warp;
  warp.template attend<Block>(job, walk, newest, queries, kQueryRows + warp_first * S::kStride,
                              kKeyRows, kValueRows);

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const uint32_t query = own + 8 * half;
    if (first + query > last) break;
    const int64_t row = (batch * op.tokens + token_of(query)) * op.heads + head_of(query);
    const float factor = inverse_of_total(op, head_of(query), warp.top[half], warp.total[half]);
#pragma unroll
    for (int i = 0; i < S::kWidth / 8; ++i) {
      const float* sums = warp.sums[i].values + 2 * half;
      write_attended<typename S::T>(job, row, 8 * i + 2 * (lane() % 4),
                                    Floats<2>{{sums[0], sums[1]}} * factor);
    }
  }
}

}  // namespace

void attend_to_tokens(const Attention& job, void* stream) {
  const OnnxqAttention& op = job.op;
  const int64_t queries = op.tokens * job.group;
  if (queries > INT32_MAX) throw std::runtime_error("too many tokens for attention");
  with_head_shape(op, [&](auto shape) {
    using S = decltype(shape);
    const int spare_rows = current_card().shared_bytes_per_block / S::kStride - 2 * kTileKeys<S>;
    const int warps = std::min(spare_rows / kWarpQueries, kMostWarps);
    const Geometry geometry = {
        op.batch * op.kv_heads * ceil_div(queries, warps * kWarpQueries), warps * kWarpSize,
        (2 * kTileKeys<S> + warps * kWarpQueries) * S::kStride, 1, Start::kEarlyMakingRoom};
    launch("attention", attend_in_tiles<S>, geometry, stream, job);
  });
}

}  // namespace onnxq::cuda

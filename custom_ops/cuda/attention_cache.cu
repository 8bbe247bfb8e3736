// What comes before attention itself: the past's copy, and the new tokens' norm, RoPE and append.
#include <algorithm>

#include "attention_heads.cuh"

namespace onnxq::cuda {
namespace {

constexpr int kWarps = 8, kThreads = kWarps * kWarpSize;

struct CacheCopy {
  OnnxqAttention op;
  const void* past;
  void* present;
  int row_units, blocks_per_head;
};

template <class Unit>
__global__ void __launch_bounds__(kThreads) copy_cache(const CacheCopy copy) {
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  const OnnxqAttention& op = copy.op;
  const uint32_t head = blockIdx.x / copy.blocks_per_head, part = blockIdx.x % copy.blocks_per_head;
  const int64_t start = Extent::of_row(op, head / op.kv_heads).start;
  const Unit* past = static_cast<const Unit*>(copy.past) + head * op.past_slots * copy.row_units;
  Unit* present = static_cast<Unit*>(copy.present) + head * op.present_slots * copy.row_units;
  const int64_t own = part * kThreads + threadIdx.x, stride = copy.blocks_per_head * kThreads;
  for (int64_t i = own; i < start * copy.row_units; i += stride) {
    ptx::store(present + i, ptx::load<Unit>(past + i));
  }
  const int64_t unused = (start + op.tokens) * copy.row_units;
  for (int64_t i = unused + own; i < op.present_slots * copy.row_units; i += stride) {
    ptx::store(present + i, Unit{});
  }
}

void copy_half(const OnnxqAttention& op, const void* past, void* present, void* stream) {
  if (op.past_slots == 0 || past == present) return;
  const auto fits = [&](int bytes) {
    return cache_row_bytes(op) % bytes == 0 && is_aligned(past, bytes) &&
           is_aligned(present, bytes);
  };
  const int unit = fits(16) ? 16 : fits(4) ? 4 : 1, row_units = cache_row_bytes(op) / unit;
  const int64_t heads = op.batch * op.kv_heads;
  Geometry geometry = striding_geometry(heads * op.present_slots * row_units, kThreads, kThreads);
  const int blocks_per_head = static_cast<int>(ceil_div(geometry.blocks, heads));
  geometry.blocks = heads * blocks_per_head;
  geometry.start = Start::kEarlyMakingRoom;
  launch("the copy of the cache",
         unit == 16  ? copy_cache<uint4>
         : unit == 4 ? copy_cache<uint32_t>
                     : copy_cache<uint8_t>,
         geometry, stream, CacheCopy{op, past, present, row_units, blocks_per_head});
}

// A block takes a token, and its warps take turns at the heads that need writing.
template <class S>
__global__ void __launch_bounds__(kThreads, 1) write_new_heads(const Attention job) {
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  const OnnxqAttention& op = job.op;
  const uint32_t tokens = op.tokens, batch = blockIdx.x / tokens, token = blockIdx.x % tokens;
  const int slot = Extent::of_row(op, batch).start + token;
  const int64_t position = rope_row(op, batch, token, slot);
  const auto write = [&](const HeadRows& from, const HeadRows& to, int to_slot, int heads,
                         const float* gain, bool rotates) {
    if (to.start == from.start) return;
    for (int head = threadIdx.x / kWarpSize; head < heads; head += kWarps) {
      write_head<S>(op, to, to.at(batch, head, to_slot),
                    read_head<S>(op, from.at(batch, head, token), gain, rotates, position));
    }
  };
  write(job.new_queries, job.queries, token, op.heads, op.query_gain, true);
  write(job.new_keys, job.keys, slot, op.kv_heads, op.key_gain, true);
  write(job.new_values, job.values, slot, op.kv_heads, nullptr, false);
}

}  // namespace

void carry_over_cache(const Attention& job, void* stream) {
  copy_half(job.op, job.op.past_key, job.op.present_key, stream);
  copy_half(job.op, job.op.past_value, job.op.present_value, stream);
}

void prepare_heads(const Attention& job, void* stream) {
  if (job.queries.start == job.new_queries.start && job.keys.start == job.new_keys.start) return;
  const Geometry geometry = {job.op.batch * job.op.tokens, kThreads, 0, 1, Start::kEarlyMakingRoom};
  with_head_shape(job.op, [&](auto shape) {
    launch("the append to the cache", write_new_heads<decltype(shape)>, geometry, stream, job);
  });
}

}  // namespace onnxq::cuda

// Attention: the choice of kernels, and where their rows lie.
#include "attention.cuh"
#include "kernels.h"

namespace onnxq::cuda {
namespace {

HeadRows with_alignment(HeadRows rows, const OnnxqAttention& op) {
  const int element_bytes = rows.codes ? 1 : type_bytes(rows.type);
  const auto is_in_units = [&](int bytes) {
    return is_aligned(rows.start, bytes) && rows.slot_stride % bytes == 0 &&
           op.head_size * element_bytes % bytes == 0;
  };
  rows.whole_quads = is_in_units(kQuad * element_bytes);
  rows.whole_chunks = !rows.codes && rows.type == op.type && is_in_units(kChunkBytes);
  return rows;
}

// [batch, tokens, heads * head_size], with `stride` elements from token to token.
HeadRows rows_by_token(const OnnxqAttention& op, const void* start, int64_t stride) {
  const int64_t bytes = type_bytes(op.type);
  return with_alignment(
      {static_cast<uint8_t*>(const_cast<void*>(start)), op.tokens * stride * bytes,
       op.head_size * bytes, stride * bytes, op.type, false, false, false},
      op);
}

HeadRows rows_of_cache(const OnnxqAttention& op, void* start) {
  const int64_t row = cache_row_bytes(op), head = op.present_slots * row;
  return with_alignment({static_cast<uint8_t*>(start), op.kv_heads * head, head, row,
                         cache_float_type(op), op.cache == ONNXQ_CACHE_INT8, false, false},
                        op);
}

bool is_decode(const OnnxqAttention& op) { return op.tokens == 1 && op.present_slots > 0; }

// Queries that change go to the workspace, and so do such keys if there is no cache.
size_t query_bytes(const OnnxqAttention& op) {
  const int64_t bytes = op.batch * op.tokens * op.heads * op.head_size * type_bytes(op.type);
  return op.cos || op.query_gain ? round_up(bytes, kChunkBytes) : 0;
}

size_t key_bytes(const OnnxqAttention& op) {
  const int64_t bytes = op.batch * op.tokens * op.kv_heads * op.head_size * type_bytes(op.type);
  return op.present_slots == 0 && (op.cos || op.key_gain) ? bytes : 0;
}

Attention describe(const OnnxqAttention& op, void* workspace) {
  Attention job = {};
  job.op = op;
  job.queries = job.new_queries = rows_by_token(op, op.query, op.query_stride);
  job.keys = job.new_keys = rows_by_token(op, op.key, op.key_stride);
  job.values = job.new_values = rows_by_token(op, op.value, op.value_stride);
  job.group = op.heads / op.kv_heads;
  job.aligned_output = rows_by_token(op, op.output, int64_t{op.heads} * op.head_size).whole_quads;
  if (op.present_slots > 0) {
    job.keys = rows_of_cache(op, op.present_key);
    job.values = rows_of_cache(op, op.present_value);
  }
  if (is_decode(op)) return job;
  if (query_bytes(op)) job.queries = rows_by_token(op, workspace, int64_t{op.heads} * op.head_size);
  if (key_bytes(op)) {
    job.keys = rows_by_token(op, static_cast<uint8_t*>(workspace) + query_bytes(op),
                             int64_t{op.kv_heads} * op.head_size);
  }
  return job;
}

}  // namespace

size_t workspace_bytes(const OnnxqAttention& op) {
  return is_decode(op) ? decode_workspace_bytes(op) : query_bytes(op) + key_bytes(op);
}

void attention(const OnnxqAttention& op, const Launch& on) {
  const Attention job = describe(op, on.workspace);
  carry_over_cache(job, on.stream);
  if (is_decode(op)) {
    attend_to_one_token(job, on.workspace, on.stream);
  } else if (op.tokens > 0) {
    prepare_heads(job, on.stream);
    attend_to_tokens(job, on.stream);
  }
}

}  // namespace onnxq::cuda

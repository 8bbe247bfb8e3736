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

// [batch, kv_heads, slots, a row].
HeadRows rows_by_head(const OnnxqAttention& op, const void* start, int64_t slots) {
  const int64_t row = cache_row_bytes(op), head = slots * row;
  return with_alignment({static_cast<uint8_t*>(const_cast<void*>(start)), op.kv_heads * head, head,
                         row, cache_float_type(op), op.cache == ONNXQ_CACHE_INT8, false, false},
                        op);
}

// A few guessed tokens go one by one too, so that each gets the bits of a step. With `last`, the
// total is the cache's room, and so the plan is a step's.
bool is_decode(const OnnxqAttention& op) {
  if (op.tokens == 1) return op.present_slots > 0 || op.cross;
  return op.tokens > 1 && op.tokens <= kMostStepTokens && op.causal && op.last;
}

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
    job.keys = rows_by_head(op, op.present_key, op.present_slots);
    job.values = rows_by_head(op, op.present_value, op.present_slots);
  } else if (op.cross) {
    // With no slots nothing is read, but a blank copy still wants an address.
    job.keys = job.new_keys = rows_by_head(op, op.total ? op.past_key : op.query, op.total);
    job.values = job.new_values = rows_by_head(op, op.total ? op.past_value : op.query, op.total);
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
  if (op.present_slots > 0) carry_over_cache(job, on.stream);
  if (is_decode(op)) {
    attend_token_by_token(job, on.workspace, on.stream);
  } else if (op.tokens > 0) {
    prepare_heads(job, on.stream);
    attend_to_tokens(job, on.stream);
  }
}

}  // namespace onnxq::cuda

#include <algorithm>
#include <cmath>
#include <string>

#include "../common/cache_rows.h"
#include "checks.h"

namespace onnxq {
namespace {

void check_cache_half(const OnnxqAttention& op, const void* past, const void* present,
                      OnnxqDevice device) {
  const int bytes = op.cache == ONNXQ_CACHE_INT8 ? 1 : type_bytes(cache_float_type(op));
  check_pointer("a present", present, bytes, device);
  if (op.past_slots == 0) return;
  check_pointer("a past", past, bytes, device);
  require(past != present || op.past_slots == op.present_slots,
          "a past that is also the present has no room for the new tokens");
}

void check_cross_keys(const OnnxqAttention& op, OnnxqDevice device) {
  require(!op.key && !op.value && op.present_slots == 0 && op.cache == ONNXQ_CACHE_SAME,
          "cross-attention has no new keys or values, no present and no cache type");
  require(!op.causal && !op.last && !op.cos && !op.query_gain && !op.key_gain,
          "cross-attention has no causality, last, RoPE or norm");
  if (op.past_slots == 0) return;
  check_pointer("past_key", op.past_key, type_bytes(op.type), device);
  check_pointer("past_value", op.past_value, type_bytes(op.type), device);
}

void check_cache(const OnnxqAttention& op, OnnxqDevice device) {
  if (op.cross) return check_cross_keys(op, device);
  if (op.present_slots == 0) {
    require(op.past_slots == 0 && op.cache == ONNXQ_CACHE_SAME && !op.last,
            "a past, a cache type and last need a present");
    return;
  }
  require(op.present_slots == std::max(op.past_slots, op.total),
          "present_slots must be the larger of past_slots and total");
  check_cache_half(op, op.past_key, op.present_key, device);
  check_cache_half(op, op.past_value, op.present_value, device);
  if (op.last) check_pointer("last", op.last, sizeof *op.last, device);
}

void check_tokens(const OnnxqAttention& op, OnnxqDevice device) {
  const int bytes = type_bytes(op.type);
  check_pointer("query", op.query, bytes, device);
  if (!op.cross) {
    check_pointer("key", op.key, bytes, device);
    check_pointer("value", op.value, bytes, device);
  }
  check_pointer("the output", op.output, bytes, device);
  const int64_t kv_width = op.cross ? 0 : int64_t{op.kv_heads} * op.head_size;
  require(op.query_stride >= int64_t{op.heads} * op.head_size && op.key_stride >= kv_width &&
              op.value_stride >= kv_width,
          "a stride is less than the width of a token");
  check_size(op.batch * op.tokens, std::max({op.query_stride, op.key_stride, op.value_stride}));
  if (op.query_gain) check_pointer("query_gain", op.query_gain, sizeof(float), device);
  if (op.key_gain) check_pointer("key_gain", op.key_gain, sizeof(float), device);
  if (op.sinks) check_pointer("sinks", op.sinks, sizeof(float), device);
}

void check_mask_and_bias(const OnnxqAttention& op, OnnxqDevice device) {
  if (op.mask) {
    require(is_one_of(op.mask_bytes, {1, 4, 8}), "mask must be int64, int32 or bool");
    check_pointer("mask", op.mask, op.mask_bytes, device);
  }
  if (!op.bias) return;
  check_pointer("bias", op.bias, type_bytes(op.type), device);
  check_size(op.batch, op.bias_strides[0]);
  check_size(op.heads, op.bias_strides[1]);
  check_size(op.tokens, op.bias_strides[2]);
}

void check_rope(const OnnxqAttention& op, OnnxqDevice device) {
  if (!op.cos && !op.sin) {
    require(op.rotary_size == 0 && !op.positions, "positions and a rotary size need cos and sin");
    return;
  }
  check_pointer("cos", op.cos, type_bytes(op.type), device);
  check_pointer("sin", op.sin, type_bytes(op.type), device);
  require(op.rotary_size >= 2 && op.rotary_size <= op.head_size && op.rotary_size % 2 == 0,
          "rotary_size must be even, and from 2 to head_size");
  require(is_one_of(op.rope_per_token, {0, 1}), "rope_per_token must be 0 or 1");
  check_size(op.rope_rows, op.rotary_size);
  check_size(op.batch, op.rope_batch_stride);
  if (op.positions) {
    check_pointer("positions", op.positions, sizeof *op.positions, device);
  } else if (op.rope_per_token) {
    require((op.batch - 1) * op.rope_batch_stride + op.tokens <= op.rope_rows,
            "cos and sin have fewer rows than there are tokens");
  }
}

void check_position(const OnnxqAttention& op, int64_t position) {
  if (position >= 0 && position < op.rope_rows) return;
  throw std::invalid_argument("position " + std::to_string(position) + " is out of range for the " +
                              std::to_string(op.rope_rows) + " rows of cos and sin");
}

// The numbers inside tensors, which only the CPU can read without waiting.
void check_contents(const OnnxqAttention& op, int64_t row) {
  int64_t end = op.total;
  if (op.last) {
    const int64_t last = element_at<int32_t>(op.last, row);
    if (last < 0 || last >= op.total) {
      throw std::invalid_argument("last is " + std::to_string(last) + ", but the total length is " +
                                  std::to_string(op.total));
    }
    end = last + 1;
  }
  if (op.positions) {
    for (int64_t token = 0; token < op.tokens; ++token) {
      check_position(op, element_at<int64_t>(op.positions, row * op.rope_batch_stride + token));
    }
  } else if (op.cos && !op.rope_per_token && op.tokens > 0) {
    check_position(op, std::max(end, op.tokens) - 1);
  }
}

}  // namespace

void check_settings(const OnnxqAttention& op) {
  check_type(op.type);
  require(is_one_of(op.cache, {ONNXQ_CACHE_SAME, ONNXQ_CACHE_FLOAT16, ONNXQ_CACHE_INT8}),
          "cache is unknown");
  require(op.kv_heads >= 1 && op.heads >= 1 && op.heads % op.kv_heads == 0,
          "heads must be a multiple of kv_heads, and both positive");
  require(op.head_size >= 1 && op.head_size <= kLargestHead, "head_size must be from 1 to 256");
  require(is_one_of(op.causal, {0, 1}) && is_one_of(op.interleaved, {0, 1}),
          "causal and interleaved must be 0 or 1");
  require(is_one_of(op.cross, {0, 1}) && is_one_of(op.compute_int16, {0, 1}),
          "cross and compute_int16 must be 0 or 1");
  require(op.window >= 0, "window is negative");
  require(op.window == 0 || op.causal, "a window needs causal");
  require(std::isfinite(op.scale), "scale must be finite");
  require(std::isfinite(op.softcap) && op.softcap >= 0, "softcap must be finite, and not negative");
  check_epsilon(op.epsilon);
}

void check_lengths(const OnnxqAttention& op) {
  for (const int64_t size : {op.batch, op.tokens, op.past_slots, op.present_slots}) {
    require(size >= 0 && size <= kLargestSide, "a size is negative, or above 2^31 - 1");
  }
  if (op.cross) {
    require(op.total == op.past_slots, "in cross-attention the total length must be past_slots");
  } else if (op.total < op.tokens || op.total > op.past_slots + op.tokens) {
    throw std::invalid_argument("the total length is " + std::to_string(op.total) +
                                ", but there are " + std::to_string(op.tokens) +
                                " new tokens and " + std::to_string(op.past_slots) + " past slots");
  }
  check_size(op.batch * op.tokens, int64_t{op.heads} * op.head_size);
  check_size(op.batch * (op.cross ? op.past_slots : op.present_slots),
             int64_t{op.kv_heads} * op.head_size);
}

bool check(const OnnxqAttention& op, OnnxqDevice device) {
  check_settings(op);
  check_lengths(op);
  // Without tokens there may still be a past to copy.
  if (op.batch == 0 || (op.tokens == 0 && op.present_slots == 0)) return false;
  check_cache(op, device);
  if (op.tokens > 0) {
    check_tokens(op, device);
    check_mask_and_bias(op, device);
    check_rope(op, device);
  }
  for (int64_t row = 0; device == ONNXQ_DEVICE_CPU && row < op.batch; ++row) {
    check_contents(op, row);
  }
  return true;
}

}  // namespace onnxq

// What the attention kernels share: where the rows of heads lie, and which slots a token sees.
#pragma once

#include "../common/cache_rows.h"
#include "elements.cuh"
#include "launch.cuh"

namespace onnxq::cuda {

// Rows of head_size elements, by batch, head and slot.
struct HeadRows {
  uint8_t* start;
  int64_t batch_stride, head_stride, slot_stride;  // in bytes
  OnnxqType type;                                  // unless they are codes
  bool codes;
  bool whole_quads;   // four elements are one aligned access
  bool whole_chunks;  // they are of the op's type, in aligned chunks, so cp.async can bring them

  __device__ __forceinline__ uint8_t* at(int64_t batch, int64_t head, int64_t slot) const {
    return start + batch * batch_stride + head * head_stride + slot * slot_stride;
  }
};

// The kernels' parameter.
struct Attention {
  OnnxqAttention op;
  // As given, by token.
  HeadRows new_queries, new_keys, new_values;
  // After their norm and RoPE: in the cache, in the workspace, or just those above.
  HeadRows queries, keys, values;
  int group;  // query heads to a KV head
  bool aligned_output;
};

// The new tokens of one row of the batch go to the slots from `start`. None sees `end` or later.
struct Extent {
  int start, end;

  __device__ __forceinline__ static Extent ending_at(const OnnxqAttention& op, int64_t last) {
    const int end = lesser(greater<int64_t>(last + 1, 1), op.total);
    return {greater<int>(end - op.tokens, 0), end};
  }

  __device__ __forceinline__ static Extent of_row(const OnnxqAttention& op, int64_t batch) {
    return ending_at(op, op.last ? ptx::load<int32_t>(op.last + batch) : op.total - 1);
  }

  __device__ __forceinline__ int first_seen(const OnnxqAttention& op, int token) const {
    return op.window ? greater<int64_t>(start + token + 1 - op.window, 0) : 0;
  }

  __device__ __forceinline__ int last_seen(const OnnxqAttention& op, int token) const {
    return op.causal ? lesser(start + token, end - 1) : end - 1;
  }
};

__device__ __forceinline__ bool is_padding(const OnnxqAttention& op, int64_t batch, int slot) {
  if (!op.mask) return false;
  const uint8_t* entry =
      static_cast<const uint8_t*>(op.mask) + (batch * op.total + slot) * op.mask_bytes;
  if (op.mask_bytes == 8) return ptx::load<int64_t>(entry) == 0;
  return op.mask_bytes == 4 ? ptx::load<int32_t>(entry) == 0 : ptx::load<uint8_t>(entry) == 0;
}

// Kernels are compiled for rows of kWidth elements, and pad a shorter head with zeros.
template <class Element, int kWidthOfRow>
struct HeadShape {
  using T = Element;
  static constexpr int kWidth = kWidthOfRow, kBytes = kWidth * sizeof(T);
  // In shared memory, one chunk more spreads eight rows over the banks.
  static constexpr int kStride = kBytes + kChunkBytes;
};

template <class Use>
void with_head_shape(const OnnxqAttention& op, Use use) {
  const int width = op.head_size <= 64 ? 64 : op.head_size <= 128 ? 128 : kLargestHead;
  with_type(op.type, [&](auto element) {
    with_one_of<64, 128, kLargestHead>(
        width, [&](auto chosen) { use(HeadShape<decltype(element), decltype(chosen)::value>{}); });
  });
}

// Fills a present that is not its past, but for the new tokens' slots.
void carry_over_cache(const Attention& job, void* stream);

// For any number of tokens: the first fills queries, keys and values, and the second attends.
void prepare_heads(const Attention& job, void* stream);
void attend_to_tokens(const Attention& job, void* stream);

// For a step: both in one, for each token in turn.
size_t decode_workspace_bytes(const OnnxqAttention& op);
void attend_token_by_token(const Attention& job, void* workspace, void* stream);

}  // namespace onnxq::cuda

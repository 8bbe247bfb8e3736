// Attention's keys and values as they are stored: bringing the cache up to date, and reading it.
#pragma once

#include "heads.h"

namespace onnxq::cpu {
namespace {

// Bytes that a task copies from the past, and elements of new keys that a task appends.
constexpr int64_t kCopyTaskSize = 128 << 10, kAppendTaskSize = 4 << 10;

// The consecutive rows of one head.
struct HeadRows {
  const uint8_t *keys, *values;
};

// The present, or cross-attention's keys and values. An op with neither keeps its keys and values
// here for the length of the call, unless they serve in place, as an encoder's do. A step's never
// do, since streaming wants each head's rows without gaps.
class Cache {
 public:
  explicit Cache(const OnnxqAttention& op) : op_(op) {}

  void update(const ThreadPool& pool) const {
    if (in_place_ || op_.cross) return;
    if (op_.present_slots > 0) {
      carry_over(op_.past_key, keys_, pool);
      carry_over(op_.past_value, values_, pool);
    }
    const int64_t tokens = op_.batch * op_.tokens;
    const int64_t each = ceil_div(kAppendTaskSize, int64_t{op_.kv_heads} * op_.head_size);
    parallel_for(pool, ceil_div(tokens, each), [&](int64_t task) {
      for (int64_t i = task * each; i < smaller(tokens, (task + 1) * each); ++i) {
        append(i / op_.tokens, i % op_.tokens);
      }
    });
  }

  HeadRows rows(int64_t batch, int64_t head, int64_t slot) const {
    if (!in_place_) {
      const int64_t start = offset(batch, head, slot);
      return {by_head_.keys + start, by_head_.values + start};
    }
    const int64_t first = (batch * op_.tokens + slot) * op_.key_stride + head * op_.head_size;
    const auto row = [bytes = first * type_bytes(op_.type)](const void* tensor) {
      return static_cast<const uint8_t*>(tensor) + bytes;
    };
    return {row(op_.key), row(op_.value)};
  }

  // From slot to slot, in elements.
  int64_t stride() const { return in_place_ ? op_.key_stride : op_.head_size; }
  int64_t row_bytes() const { return cache_row_bytes(op_); }
  int64_t slot_bytes() const { return in_place_ ? stride() * type_bytes(op_.type) : row_bytes(); }

 private:
  int64_t offset(int64_t batch, int64_t head, int64_t slot) const {
    return ((batch * op_.kv_heads + head) * slots_ + slot) * row_bytes();
  }

  // Fills all but the new slots, unless the past is the present.
  void carry_over(const void* past, uint8_t* present, const ThreadPool& pool) const {
    if ((past == present && op_.past_slots > 0) || slots_ == op_.tokens) return;
    const int64_t bytes = row_bytes(), each = kCopyTaskSize / bytes, parts = ceil_div(slots_, each);
    parallel_for(pool, op_.batch * op_.kv_heads * parts, [&](int64_t task) {
      const int64_t head = task / parts, first = task % parts * each;
      const int64_t end = smaller(first + each, slots_);
      const int64_t start = new_slots(op_, head / op_.kv_heads).first;
      uint8_t* to = present + head * slots_ * bytes;
      if (first < start) {
        const auto* from = static_cast<const uint8_t*>(past) + head * op_.past_slots * bytes;
        memcpy(to + first * bytes, from + first * bytes, (smaller(start, end) - first) * bytes);
      }
      const int64_t unused = larger(first, start + op_.tokens);
      if (unused < end) memset(to + unused * bytes, 0, (end - unused) * bytes);
    });
  }

  void append(int64_t batch, int64_t token) const {
    const TokenReader reader(op_, batch, token);
    const int64_t slot = new_slots(op_, batch).first + token;
    float values[kLargestHead];
    for (int64_t head = 0; head < op_.kv_heads; ++head) {
      reader.key(head, values);
      write_row(values, keys_ + offset(batch, head, slot));
      reader.value(head, values);
      write_row(values, values_ + offset(batch, head, slot));
    }
  }

  void write_row(const float* __restrict values, uint8_t* __restrict row) const {
    const int size = op_.head_size;
    if (op_.cache != ONNXQ_CACHE_INT8) {
      return write_floats(values, size, row, cache_float_type(op_), 0);
    }
    int32_t largest = 0;  // on the bits, where NaN is above every number
    for (int i = 0; i < size; ++i) largest = larger(largest, load<int32_t>(values + i) & INT32_MAX);
    const uint32_t word = cache_scale_word(reinterpret<float>(largest));
    const float scale = cache_scale(word);
    for (int i = 0; i < size; ++i) row[i] = cache_code(values[i], scale);
    store(row + size, word);
  }

  const OnnxqAttention& op_;
  const bool temporary_ = op_.present_slots == 0 && !op_.cross;
  const bool in_place_ = temporary_ && op_.cache == ONNXQ_CACHE_SAME && !op_.cos && !op_.key_gain &&
                         op_.key_stride == op_.value_stride && op_.tokens > kMostStepTokens;
  const int64_t slots_ = temporary_ ? op_.tokens : larger(op_.past_slots, op_.present_slots);
  const size_t own_bytes_ =
      temporary_ && !in_place_ ? op_.batch * op_.kv_heads * slots_ * row_bytes() : 0;
  const Scratch own_{2 * own_bytes_};
  uint8_t* const keys_ = temporary_ ? own_.data : static_cast<uint8_t*>(op_.present_key);
  uint8_t* const values_ =
      temporary_ ? own_.data + own_bytes_ : static_cast<uint8_t*>(op_.present_value);
  const HeadRows by_head_ = op_.cross ? HeadRows{static_cast<const uint8_t*>(op_.past_key),
                                                 static_cast<const uint8_t*>(op_.past_value)}
                                      : HeadRows{keys_, values_};
};

// The formats of a row. `read` gives the kLanes elements from `first`, but for an 8-bit row's
// scale.
struct Float32Rows {
  static constexpr int kElementBytes = 4;
  static ONNXQ_INLINE Floats read(const uint8_t* row, int64_t first) {
    return load<Floats>(row + 4 * first);
  }
};

struct Float16Rows {
  static constexpr int kElementBytes = 2;
  static ONNXQ_INLINE Floats read(const uint8_t* row, int64_t first) {
    return floats_from_halves(load<Halves>(row + 2 * first));
  }
};

struct Bfloat16Rows {
  static constexpr int kElementBytes = 2;
  static ONNXQ_INLINE Floats read(const uint8_t* row, int64_t first) {
    return floats_from_bfloats(load<Halves>(row + 2 * first));
  }
};

struct Int8Rows {
  static constexpr int kElementBytes = 1;
  static ONNXQ_INLINE Floats read(const uint8_t* row, int64_t first) {
    return to_floats(load_widened(row + first));
  }
};

// Writes `count` rows as floats, `stride` apart.
void read_rows(const OnnxqAttention& op, const Cache& cache, const uint8_t* rows, int count,
               float* values, int stride) {
  const int size = op.head_size, bytes = cache_row_bytes(op);
  if (op.cache != ONNXQ_CACHE_INT8) {
    return read_floats(rows, cache_float_type(op), 0, size, values,
                       {count, stride, cache.stride()});
  }
  for (; count > 0; --count, rows += bytes, values += stride) {
    const float scale = cache_scale(load<uint32_t>(rows + size));
    int i = 0;
    for (; i + kLanes <= size; i += kLanes) store(values + i, Int8Rows::read(rows, i) * scale);
    ONNXQ_NO_UNROLL
    for (; i < size; ++i) values[i] = static_cast<int8_t>(rows[i]) * scale;
  }
}

}  // namespace
}  // namespace onnxq::cpu

// Turns an Attention or CrossAttention node and its tensors into a description for a kernel.
#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <string>

#include "../common/cache_rows.h"
#include "../entry/checks.h"
#include "ops.h"

namespace onnxq::ort {
namespace {

enum InputIndex {
  kQuery,
  kKey,
  kValue,
  kPastKey,
  kPastValue,
  kMask,
  kBias,
  kCos,
  kSin,
  kPositions,
  kQueryGain,
  kKeyGain,
  kLast,
  kTotal,
  kSinks,
};
// CrossAttention's inputs are the query, key and value, and then these.
enum CrossInputIndex { kCrossMask = kValue + 1, kCrossBias };

Tensor bind_query(OnnxqAttention& op, const Run& run) {
  Tensor query = run.input(kQuery, "query");
  require(query.shape.size() == 3, "query must have three axes: batch, tokens and width");
  op.batch = query.shape[0];
  op.tokens = query.shape[1];
  op.query = query.data;
  return query;
}

void bind_tokens(OnnxqAttention& op, const Run& run) {
  const Tensor query = bind_query(op, run);
  const Tensor key = run.optional_input(kKey, "key"), value = run.optional_input(kValue, "value");
  require(key.present == value.present, "key and value go together");
  const int64_t width = int64_t{op.heads} * op.head_size;
  const int64_t kv_width = int64_t{op.kv_heads} * op.head_size;
  op.query_stride = key.present ? width : width + 2 * kv_width;
  op.key_stride = op.value_stride = key.present ? kv_width : op.query_stride;
  query.require_shape({op.batch, op.tokens, op.query_stride});
  key.require_shape({op.batch, op.tokens, kv_width});
  value.require_shape({op.batch, op.tokens, kv_width});
  if (key.present) {
    op.key = key.data;
    op.value = value.data;
  } else if (query.data) {
    op.key = static_cast<const char*>(op.query) + width * type_bytes(op.type);
    op.value = static_cast<const char*>(op.key) + kv_width * type_bytes(op.type);
  }
  op.query_gain = run.optional_input(kQueryGain, "query_gain").floats(op.head_size);
  op.key_gain = run.optional_input(kKeyGain, "key_gain").floats(op.head_size);
  op.sinks = run.optional_input(kSinks, "sinks").floats(op.heads);
}

int64_t cache_width(const OnnxqAttention& op) {
  return op.cache == ONNXQ_CACHE_INT8 ? cache_row_bytes(op) : op.head_size;
}

// Keys and values that lie head by head: a past, or those of cross-attention.
void bind_slots(OnnxqAttention& op, const Tensor& key, const Tensor& value) {
  if (key.shape.size() != 4) {
    throw std::invalid_argument(std::string(key.name) +
                                " must have four axes: batch, heads, slots and width");
  }
  op.past_slots = key.shape[2];
  key.require_shape({op.batch, op.kv_heads, op.past_slots, cache_width(op)});
  value.require_shape({op.batch, op.kv_heads, op.past_slots, cache_width(op)});
  op.past_key = key.data;
  op.past_value = value.data;
}

void bind_past(OnnxqAttention& op, const Run& run, bool cached) {
  const Tensor key = run.optional_input(kPastKey, "past_key");
  const Tensor value = run.optional_input(kPastValue, "past_value");
  require(key.present == cached && value.present == cached,
          "past_key, past_value, present_key and present_value go together");
  if (!cached) return;
  const Enum type = op.cache == ONNXQ_CACHE_INT8 ? kInt8 : Enum{cache_float_type(op)};
  require(key.type == type && value.type == type,
          "the cache attribute does not agree with the past's type");
  bind_slots(op, key, value);
}

// The first of these inputs that is there gives the total length.
int64_t total_length(const OnnxqAttention& op, const Tensor& total, const Tensor& mask,
                     const Tensor& bias, const Tensor& last) {
  if (total.present) {
    require(total.type == kInt32 && element_count(total.shape) == 1, "total must be one int32");
    return element_at<int32_t>(total.data, 0);
  }
  if (mask.present) return mask.shape.back();
  if (bias.present) return bias.shape.back();
  return last.present ? op.past_slots : op.past_slots + op.tokens;
}

// The size that an axis should have, if it may also be broadcast.
int64_t one_or(int64_t full, int64_t given) { return given == 1 ? 1 : full; }

void bind_bias(OnnxqAttention& op, const Tensor& bias) {
  if (!bias.present) return;
  const Shape& shape = bias.shape;
  bias.require_shape({one_or(op.batch, shape[0]), one_or(op.heads, shape[1]),
                      one_or(op.tokens, shape[2]), op.total});
  op.bias = bias.data;
  uint64_t stride = op.total;  // unsigned, since the sizes of an empty tensor may be anything
  for (int axis = 2; axis >= 0; stride *= shape[axis--]) {
    op.bias_strides[axis] = shape[axis] == 1 ? 0 : stride;
  }
}

void check_ranks(const Tensor& mask, const Tensor& bias) {
  require(!mask.present || mask.shape.size() == 2, "mask must have two axes: batch and slots");
  require(!bias.present || bias.shape.size() == 4,
          "bias must have four axes: batch, heads, tokens and slots");
}

void bind_mask(OnnxqAttention& op, const Tensor& mask) {
  mask.require_shape({op.batch, op.total});
  op.mask = mask.data;
  op.mask_bytes = mask.type == kInt64 ? 8 : mask.type == kInt32 ? 4 : mask.type == kBool ? 1 : 0;
  require(!mask.present || op.mask_bytes != 0, "mask must be int64, int32 or bool");
}

void bind_visibility(OnnxqAttention& op, const Run& run, bool cached) {
  const Tensor mask = run.optional_input(kMask, "mask"), bias = run.optional_input(kBias, "bias");
  const Tensor last = run.optional_input(kLast, "last");
  check_ranks(mask, bias);
  require(!last.present || cached, "last needs a cache");
  require(!last.present || last.type == kInt32, "last must be int32");
  op.total = total_length(op, run.optional_input(kTotal, "total"), mask, bias, last);

  // Exporters give GroupQueryAttention's lengths as a column too.
  if (last.shape != Shape{op.batch, 1}) last.require_shape({op.batch});
  op.last = static_cast<const int32_t*>(last.data);
  bind_mask(op, mask);
  bind_bias(op, bias);
}

void bind_rope(OnnxqAttention& op, const Run& run) {
  const Tensor cos = run.optional_input(kCos, "cos"), sin = run.optional_input(kSin, "sin");
  const Tensor positions = run.optional_input(kPositions, "positions");
  require(cos.present == sin.present, "cos and sin go together");
  require(!positions.present || cos.shape.size() == 2, "positions need cos and sin as tables");
  if (!cos.present) return;
  require(cos.shape.size() == 2 || cos.shape.size() == 3, "cos must have two or three axes");
  sin.require_shape(cos.shape.data(), cos.shape.size());
  const int64_t pairs = cos.shape.back();
  require(pairs >= 1 && pairs <= op.head_size / 2,
          "the last axis of cos must be from 1 to head_size / 2");
  op.cos = cos.data;
  op.sin = sin.data;
  op.rotary_size = 2 * pairs;
  op.rope_rows = element_count(cos.shape) / pairs;
  op.rope_per_token = cos.shape.size() == 3;
  if (op.rope_per_token) {
    cos.require_shape({one_or(op.batch, cos.shape[0]), op.tokens, pairs});
    op.rope_batch_stride = cos.shape[0] == 1 ? 0 : op.tokens;
  } else if (positions.present) {
    require(positions.type == kInt64 && positions.shape.size() == 2,
            "positions must be int64, with two axes: batch and tokens");
    positions.require_shape({one_or(op.batch, positions.shape[0]), op.tokens});
    op.positions = static_cast<const int64_t*>(positions.data);
    op.rope_batch_stride = positions.shape[0] == 1 ? 0 : op.tokens;
  }
}

OnnxqAttention bind_attention(OnnxqAttention op, bool cached, Run& run) {
  bind_tokens(op, run);
  bind_past(op, run, cached);
  bind_visibility(op, run, cached);
  bind_rope(op, run);
  check_lengths(op);  // before a wrong total can size the present
  op.output = run.output(0, {op.batch, op.tokens, int64_t{op.heads} * op.head_size});
  if (cached) {
    op.present_slots = std::max(op.past_slots, op.total);
    const Shape shape = {op.batch, op.kv_heads, op.present_slots, cache_width(op)};
    op.present_key = run.output(1, shape);
    op.present_value = run.output(2, shape);
  }
  return op;
}

OnnxqAttention bind_cross_attention(OnnxqAttention op, Run& run) {
  op.query_stride = int64_t{op.heads} * op.head_size;
  const Tensor query = bind_query(op, run);
  query.require_shape({op.batch, op.tokens, op.query_stride});
  bind_slots(op, run.input(kKey, "key"), run.input(kValue, "value"));
  op.total = op.past_slots;
  const Tensor mask = run.optional_input(kCrossMask, "mask");
  const Tensor bias = run.optional_input(kCrossBias, "bias");
  check_ranks(mask, bias);
  bind_mask(op, mask);
  bind_bias(op, bias);
  op.output = run.output(0, query.shape);
  return op;
}

// The attributes that both ops have.
OnnxqAttention read_heads(const Attributes& attributes, OnnxqType type) {
  OnnxqAttention op{};
  op.type = type;
  op.heads = attributes.small_integer("heads");
  op.kv_heads = attributes.small_integer("kv_heads");
  op.head_size = attributes.small_integer("head_size");
  op.scale = attributes.real("scale", 1 / std::sqrt(std::max(op.head_size, 1)));
  op.softcap = attributes.real("softcap", 0);
  return op;
}

Compute read_cross_attention(const Attributes& attributes, OnnxqType type) {
  OnnxqAttention op = read_heads(attributes, type);
  op.cross = 1;
  check_settings(op);
  return in_one_call([op](Run& run) { return bind_cross_attention(op, run); });
}

Compute read_attention(const Attributes& attributes, OnnxqType type) {
  OnnxqAttention op = read_heads(attributes, type);
  op.causal = attributes.small_integer("causal", 0);
  op.window = attributes.integer("window", 0);
  op.interleaved = attributes.small_integer("interleaved", 0);
  op.epsilon = attributes.real("epsilon", 1e-6f);
  op.compute_int16 = attributes.choice("compute", {"float", "int16"});
  op.cache = static_cast<OnnxqCache>(attributes.choice("cache", {"", "float16", "int8"}));
  check_settings(op);
  const bool cached = attributes.output_count() == 3;
  require(cached || attributes.output_count() == 1, "the node must have one output, or three");
  require(cached || op.cache == ONNXQ_CACHE_SAME, "the cache attribute needs a cache");
  return in_one_call([op, cached](Run& run) { return bind_attention(op, cached, run); });
}

}  // namespace

OpSchema attention_schema() {
  constexpr Input query{Element::kT, kRequired}, values{Element::kT, kOptional};
  constexpr Input past{Element::kCache, kOptional}, checked{Element::kChecked, kOptional};
  std::vector<Input> inputs(kSinks + 1, checked);
  inputs[kQuery] = query;
  for (const InputIndex index : {kKey, kValue, kBias, kCos, kSin}) inputs[index] = values;
  inputs[kPastKey] = inputs[kPastValue] = past;
  inputs[kTotal].memory = kHostMemory;
  return {"Attention", inputs, {Element::kT, Element::kCache, Element::kCache}, read_attention};
}

OpSchema cross_attention_schema() {
  constexpr Input heads{Element::kT, kRequired};
  constexpr Input mask{Element::kChecked, kOptional}, bias{Element::kT, kOptional};
  return {"CrossAttention", {heads, heads, heads, mask, bias}, {Element::kT}, read_cross_attention};
}

}  // namespace onnxq::ort

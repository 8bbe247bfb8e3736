/* Plain descriptions of the ai.onnxq ops, shared by the kernels, the ONNX Runtime glue and C
   callers. docs/ops.md gives the meaning of each field.

   Each struct starts with `size`, which the caller sets to its sizeof. A struct only grows at its
   end, past its old sizeof and by multiples of eight bytes, and a new field's 0 means what its
   absence did. So a program keeps working with a later library. */
#ifndef ONNXQ_H_
#define ONNXQ_H_

#include <stddef.h>
#include <stdint.h>

/* The values are those of ONNX's TensorProto.DataType. */
typedef enum { ONNXQ_FLOAT32 = 1, ONNXQ_FLOAT16 = 10, ONNXQ_BFLOAT16 = 16 } OnnxqType;
typedef enum { ONNXQ_COMPUTE_INT8, ONNXQ_COMPUTE_FLOAT } OnnxqCompute;
typedef enum {
  ONNXQ_GATE_NONE,
  ONNXQ_GATE_SILU,
  ONNXQ_GATE_GELU,
  ONNXQ_GATE_GELU_TANH,
  ONNXQ_GATE_RELU /* only as an activation */
} OnnxqGate;
typedef enum { ONNXQ_NORM_NONE, ONNXQ_NORM_RMS, ONNXQ_NORM_LAYER } OnnxqNorm;
typedef enum { ONNXQ_FORMAT_INT, ONNXQ_FORMAT_E4M3, ONNXQ_FORMAT_E5M2 } OnnxqFormat;
typedef enum { ONNXQ_GRID_STANDARD, ONNXQ_GRID_DEEPSPEED } OnnxqGrid;

enum { ONNXQ_MAX_OUTPUTS = 3 };

typedef struct {
  size_t size;
  const uint8_t* codes;
  const void* scales;
  const uint8_t* zeros; /* null means 2^(bits - 1) */
  int64_t n, k;
  int32_t bits, block_size;
  OnnxqType scale_type; /* float16 or float32 */
} OnnxqWeight;

/* QuantMatMul: norm(a) * gain + shift, times the weight. Int4MatMul and Int8MatMul are cases of it.
 */
typedef struct {
  size_t size;
  OnnxqWeight weight;
  const void* a;        /* [m, k] */
  const void* bias;     /* [n], or null */
  const void* residual; /* [m, n], or null */
  /* Output i is [m, widths[i]], and unused widths are 0. They sum to n, or to n / 2 with a gate. */
  void* outputs[ONNXQ_MAX_OUTPUTS];
  int64_t widths[ONNXQ_MAX_OUTPUTS];
  int64_t m;
  OnnxqType type;
  OnnxqCompute compute;
  OnnxqGate gate;
  OnnxqGate activation; /* of the product and its bias; not with a residual, gate or split */
  const float* gain;    /* [k], or null */
  const float* shift;   /* [k], or null */
  void* normed;         /* [m, k]: receives what is multiplied; or null. Not with a residual. */
  OnnxqNorm norm;
  float epsilon;
  /* CUDA: 1 promises that no work still queued on the stream writes the weight, bias, gain or
     shift. The kernel then starts to read them while the one before it is running. */
  int32_t constant_weight;
} OnnxqQuantMatMul;

/* QuantGather; or Dequantize, when indices is null and count is weight.n. */
typedef struct {
  size_t size;
  OnnxqWeight weight;
  const void* indices;
  void* output; /* [count, k] */
  int64_t count;
  int32_t index_bytes; /* 4 or 8 */
  OnnxqType type;
} OnnxqGather;

/* QuantizeDequantize. A token scope has group_size == columns; a tensor scope also has one row. */
typedef struct {
  size_t size;
  const void* input; /* [rows, columns] */
  void* output;
  int64_t rows, columns, group_size;
  uint64_t seed;
  uint32_t site;
  int32_t bits, asymmetric, stochastic;
  OnnxqType type;
  OnnxqFormat format;
  OnnxqGrid grid;
} OnnxqRound;

/* ExpertMatMul: each token times the experts that it chose. */
typedef struct {
  size_t size;
  OnnxqWeight weight;    /* the first expert's; in each array the others follow without gaps */
  const void* a;         /* [tokens, k], or with per_choice [tokens, choices, k] */
  const int64_t* chosen; /* [tokens, choices] */
  const void* bias;      /* [experts, n], or null */
  const void* weights;   /* [tokens, choices], or null */
  /* [tokens, choices, n], with n / 2 under a gate; or with weights their sum, [tokens, n] */
  void* output;
  int64_t tokens, choices, experts;
  int32_t per_choice;
  OnnxqType type;
  OnnxqCompute compute;
  OnnxqGate gate;
} OnnxqExpertMatMul;

/* A row of the 8-bit cache is head_size codes, then four bytes that hold their scale. */
typedef enum { ONNXQ_CACHE_SAME, ONNXQ_CACHE_FLOAT16, ONNXQ_CACHE_INT8 } OnnxqCache;

/* Attention; or CrossAttention, with `cross`. */
typedef struct {
  size_t size;
  /* [batch, tokens, heads * head_size], with kv_heads for the last two. */
  const void *query, *key, *value;
  int64_t query_stride, key_stride, value_stride; /* from token to token, in elements */
  void* output;                                   /* [batch, tokens, heads * head_size] */
  /* [batch, kv_heads, past_slots or present_slots, a row]. Without a cache, present_slots is 0.
     A past and its present are one buffer, or do not overlap. */
  const void *past_key, *past_value;
  void *present_key, *present_value;
  int64_t past_slots, present_slots;
  const int32_t* last;     /* [batch]: each row's last slot in use. Null means total - 1. */
  const void* mask;        /* [batch, total] integers of mask_bytes, 0 at padding; or null */
  const void* bias;        /* added to the scores; or null */
  int64_t bias_strides[3]; /* of its batch, head and query axes, in elements; 0 to broadcast */
  /* [rope_rows, rotary_size / 2], or null. A token takes the row that `positions` gives; else
     with rope_per_token the row batch * rope_batch_stride + token; else that of its slot. */
  const void *cos, *sin;
  const int64_t* positions; /* at batch * rope_batch_stride + token; or null */
  int64_t rope_rows, rope_batch_stride;
  const float *query_gain, *key_gain; /* [head_size], for an RMS norm of each head; or null */
  int64_t batch, tokens, total, window;
  int32_t heads, kv_heads, head_size, rotary_size, mask_bytes;
  int32_t causal, interleaved, rope_per_token;
  float scale, softcap, epsilon;
  OnnxqType type;
  OnnxqCache cache;
  const float* sinks; /* [heads]: one more score in each softmax, with no value; or null */
  /* With 1, past_key and past_value are all the keys and values, and `total` is past_slots.
     There is then no key, value or present, and no causality, `last`, RoPE or norm. */
  int32_t cross;
  int32_t compute_int16; /* 1 lets the CPU multiply float32 heads as 16-bit integers */
} OnnxqAttention;

/* Greedy: the column of each row's first largest value; -1 if that is a NaN or infinite. */
typedef struct {
  size_t size;
  const void* logits; /* [rows, columns] */
  int64_t* output;    /* [rows] */
  int64_t rows, columns;
  OnnxqType type;
} OnnxqGreedy;

typedef enum { ONNXQ_DEVICE_CPU, ONNXQ_DEVICE_CUDA } OnnxqDevice;

/* Where a call runs. All zeros but for `size` means the calling thread of the CPU. */
typedef struct {
  size_t size;
  OnnxqDevice device;
  int32_t threads; /* CPU: how many to start for the call; 0 means 1 */
  void* stream;    /* CUDA: a cudaStream_t. The call only queues work on it. */
  void* workspace; /* CUDA: device memory, aligned to 16 bytes, in use until that work is done */
  size_t workspace_bytes;
} OnnxqContext;

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

/* The kernels without ONNX Runtime. Each function returns null, or the text of an error, which is
   valid until the thread's next call. On CUDA, an op's pointers are device memory, each aligned to
   its element. */
const char* onnxq_gather(const OnnxqGather* op, const OnnxqContext* context);
const char* onnxq_round(const OnnxqRound* op, const OnnxqContext* context);
const char* onnxq_quant_matmul(const OnnxqQuantMatMul* op, const OnnxqContext* context);
const char* onnxq_expert_matmul(const OnnxqExpertMatMul* op, const OnnxqContext* context);
const char* onnxq_attention(const OnnxqAttention* op, const OnnxqContext* context);
const char* onnxq_greedy(const OnnxqGreedy* op, const OnnxqContext* context);

/* How much workspace that op needs on CUDA. */
const char* onnxq_round_workspace(const OnnxqRound* op, size_t* bytes);
const char* onnxq_quant_matmul_workspace(const OnnxqQuantMatMul* op, size_t* bytes);
const char* onnxq_expert_matmul_workspace(const OnnxqExpertMatMul* op, size_t* bytes);
const char* onnxq_attention_workspace(const OnnxqAttention* op, size_t* bytes);

/* The CPU kernels' instruction set. */
const char* onnxq_instruction_set(const char** name);
/* What the CUDA kernels were compiled for, as CMake spells it; empty in a build without them. */
const char* onnxq_cuda_architectures(const char** names);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif

#endif /* ONNXQ_H_ */

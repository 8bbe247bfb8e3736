/* Plain descriptions of the ai.onnxq ops, shared by the kernels, the ONNX Runtime glue and C
   callers. docs/ops.md gives the meaning of each field. */
#ifndef ONNXQ_H_
#define ONNXQ_H_

#include <stdint.h>

/* The values are those of ONNX's TensorProto.DataType. */
typedef enum { ONNXQ_FLOAT32 = 1, ONNXQ_FLOAT16 = 10, ONNXQ_BFLOAT16 = 16 } OnnxqType;
typedef enum { ONNXQ_COMPUTE_INT8, ONNXQ_COMPUTE_FLOAT } OnnxqCompute;
typedef enum { ONNXQ_GATE_NONE, ONNXQ_GATE_SILU, ONNXQ_GATE_GELU, ONNXQ_GATE_GELU_TANH } OnnxqGate;
typedef enum { ONNXQ_FORMAT_INT, ONNXQ_FORMAT_E4M3, ONNXQ_FORMAT_E5M2 } OnnxqFormat;
typedef enum { ONNXQ_GRID_STANDARD, ONNXQ_GRID_DEEPSPEED } OnnxqGrid;

enum { ONNXQ_MAX_OUTPUTS = 3 };

typedef struct {
  const uint8_t* codes;
  const void* scales;
  const uint8_t* zeros; /* null means 2^(bits - 1) */
  int64_t n, k;
  int32_t bits, block_size;
  OnnxqType scale_type; /* float16 or float32 */
} OnnxqWeight;

typedef struct {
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
} OnnxqMatMul;

/* QuantGather; or Dequantize, when indices is null and count is weight.n. */
typedef struct {
  OnnxqWeight weight;
  const void* indices;
  void* output; /* [count, k] */
  int64_t count;
  int32_t index_bytes; /* 4 or 8 */
  OnnxqType type;
} OnnxqGather;

/* QuantizeDequantize. A token scope has group_size == columns; a tensor scope also has one row. */
typedef struct {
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

#endif /* ONNXQ_H_ */

/* Calls onnxq.h as docs/library.md says, on numbers that every back end gets exactly. */
#include <onnxq.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { N = 4, K = 16 };

/* A copy with rubbish after it, which a library that took the struct to have grown would read. */
#define FENCED(value) fenced(&(value), sizeof(value))
static void* fenced(const void* value, size_t bytes) {
  return memcpy(memset(malloc(bytes + 256), 0xA5, bytes + 256), value, bytes);
}

static void show(const char* name, const char* error, const float* values, int count) {
  printf("%s:%s", name, error ? " refused" : "");
  for (int i = 0; !error && i < count; ++i) printf(" %g", values[i]);
  printf("\n");
}

int main(void) {
  uint8_t codes[N * K / 2], zeros[N] = {8, 3, 0, 15};
  float scales[N] = {1, 0.5f, -2, 0.25f}, bias[N] = {1, 2, 3, 4}, residual[N] = {-8, 8, 16, 32};
  float a[K], y[K];
  for (int i = 0; i < N * K / 2; ++i) codes[i] = (uint8_t)(37 * i + 11);
  for (int i = 0; i < K; ++i) a[i] = i == 0 ? 127 : 1.25f * i - 9;

  /* By position, so that the order of the fields is held too. */
  const OnnxqWeight weight = {sizeof weight, codes, scales, zeros, N, K, 4, 16, ONNXQ_FLOAT32};
  const OnnxqContext two_threads = {sizeof two_threads, ONNXQ_DEVICE_CPU, 2, NULL, NULL, 0};
  const OnnxqContext* context = FENCED(two_threads);

  OnnxqQuantMatMul product = {sizeof product,
                              weight,
                              a,
                              bias,
                              residual,
                              {y},
                              {N},
                              1,
                              ONNXQ_FLOAT32,
                              ONNXQ_COMPUTE_FLOAT,
                              ONNXQ_GATE_NONE,
                              ONNXQ_GATE_NONE,
                              NULL,
                              NULL,
                              NULL,
                              ONNXQ_NORM_NONE,
                              0,
                              0};
  show("float", onnxq_quant_matmul(FENCED(product), context), y, N);
  product.compute = ONNXQ_COMPUTE_INT8;
  show("int8", onnxq_quant_matmul(FENCED(product), context), y, N);
  product.residual = NULL;
  product.outputs[0] = y + 3, product.widths[0] = 1;
  product.outputs[1] = y, product.widths[1] = 3;
  show("split", onnxq_quant_matmul(FENCED(product), context), y, N);
  product.outputs[0] = y, product.widths[0] = N / 2;
  product.outputs[1] = NULL, product.widths[1] = 0;
  product.gate = ONNXQ_GATE_SILU;
  show("gate", onnxq_quant_matmul(FENCED(product), context), y,
       1); /* so large that SiLU is exact */
  product.weight.block_size = 17;
  show("odd block", onnxq_quant_matmul(FENCED(product), context), y, N);

  const int32_t last = -1;
  const OnnxqGather gather = {sizeof gather, weight, &last, y, 1, 4, ONNXQ_FLOAT32};
  show("gather", onnxq_gather(FENCED(gather), context), y, K);

  const OnnxqRound round = {
      sizeof round,       a, y, 1, K, K, 7, 3, 8, 0, 1, ONNXQ_FLOAT32, ONNXQ_FORMAT_INT,
      ONNXQ_GRID_STANDARD};
  show("stochastic", onnxq_round(FENCED(round), context), y, K);

  size_t bytes;
  const char* text;
  show("null product", onnxq_quant_matmul_workspace(NULL, &bytes), y, 0);
  show("null rounding", onnxq_round_workspace(NULL, &bytes), y, 0);
  show("instruction set", onnxq_instruction_set(&text), y, 0);
  show("architectures", onnxq_cuda_architectures(&text), y, 0);
  return 0;
}

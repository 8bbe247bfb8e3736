/* The six weight operations of LMDeploy's TurboMind, for weights that are already on a GPU. They
   give the same bits as their namesakes in onnxq.layouts.

   Matrices are row-major, of 32-bit words that hold eight 4-bit codes in AWQ order. Pointers are
   device memory, aligned to their element; outputs may not overlap inputs. `stream` is a
   cudaStream_t. As in onnxq.h, each function returns null, or the text of an error. They exist only
   in a library that was built with CUDA. */
#ifndef ONNXQ_TURBOMIND_H_
#define ONNXQ_TURBOMIND_H_

#include "onnxq.h"

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

/* [k, n / 8] to the fragment layout, [k / 32, n / 32, 32, 4]. k and n are multiples of 32. */
const char* onnxq_reformat_s4_k_m8(uint32_t* fragments, const uint32_t* words, int64_t k, int64_t n,
                                   void* stream);

/* The same from [k / 8, n], packed along k. */
const char* onnxq_reformat_s4_k8_m(uint32_t* fragments, const uint32_t* words, int64_t k, int64_t n,
                                   void* stream);

/* An AWQ weight (qweight [k, n / 8], scales [groups, n] and qzeros [groups, n / 8]) to fragments,
   and pairs [groups, n, 2]: (zero + 64, scale) in float16, or (zero + 128, scale) in bfloat16. */
const char* onnxq_convert_s4_k_m8(uint32_t* fragments, uint16_t* pairs, const uint32_t* qweight,
                                  const uint16_t* scales, const uint32_t* qzeros, int64_t k,
                                  int64_t n, int64_t groups, OnnxqType type, void* stream);

/* In each head of [k, n / 8], new column 2i is old i, and 2i + 1 is old i + head_size / 2. */
const char* onnxq_transpose_qk_s4_k_m8_hf(uint32_t* moved, const uint32_t* words, int64_t k,
                                          int64_t n, int64_t head_size, void* stream);

/* Two [k, n / 8] to one [k, n / 4], whose column 2j is gate j and 2j + 1 is up j. */
const char* onnxq_fuse_w1_w3_s4_k_m8(uint32_t* fused, const uint32_t* gate, const uint32_t* up,
                                     int64_t k, int64_t n, void* stream);

/* Each of `count` words to its eight values 0..15 in logical order, in float16 or bfloat16. */
const char* onnxq_dequantize_s4(uint16_t* values, const uint32_t* words, int64_t count,
                                OnnxqType type, void* stream);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif

#endif /* ONNXQ_TURBOMIND_H_ */

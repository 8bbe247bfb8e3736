// Launchers for the CUDA kernels. Callers have checked the arguments, whose pointers are device
// memory. Nothing here synchronizes or allocates. A failed launch throws std::runtime_error.
#pragma once

#include <cstddef>

#include "onnxq.h"

namespace onnxq::cuda {

struct Launch {
  void* stream;     // a cudaStream_t
  void* workspace;  // workspace_bytes(op) of uninitialized device memory, aligned to 16 bytes
};

size_t workspace_bytes(const OnnxqQuantMatMul& op);
size_t workspace_bytes(const OnnxqExpertMatMul& op);
size_t workspace_bytes(const OnnxqRound& op);
size_t workspace_bytes(const OnnxqAttention& op);

void matmul(const OnnxqQuantMatMul& op, const Launch& launch);
void expert_matmul(const OnnxqExpertMatMul& op, const Launch& launch);
void gather(const OnnxqGather& op, const Launch& launch);
void quantize_dequantize(const OnnxqRound& op, const Launch& launch);
void attention(const OnnxqAttention& op, const Launch& launch);
void greedy(const OnnxqGreedy& op, const Launch& launch);

}  // namespace onnxq::cuda

// One name for the kernels of each device, for callers that are generic over the op.
#pragma once

#include "../cpu/kernels.h"
#include "../cuda/kernels.h"

namespace onnxq {

inline void run_kernel(const OnnxqQuantMatMul& op, const cpu::ThreadPool& on) {
  cpu::matmul(op, on);
}
inline void run_kernel(const OnnxqExpertMatMul& op, const cpu::ThreadPool& on) {
  cpu::expert_matmul(op, on);
}
inline void run_kernel(const OnnxqGather& op, const cpu::ThreadPool& on) { cpu::gather(op, on); }
inline void run_kernel(const OnnxqRound& op, const cpu::ThreadPool& on) {
  cpu::quantize_dequantize(op, on);
}
inline void run_kernel(const OnnxqAttention& op, const cpu::ThreadPool& on) {
  cpu::attention(op, on);
}
inline void run_kernel(const OnnxqGreedy& op, const cpu::ThreadPool& on) { cpu::greedy(op, on); }

#ifdef ONNXQ_WITH_CUDA
inline void run_kernel(const OnnxqQuantMatMul& op, const cuda::Launch& on) { cuda::matmul(op, on); }
inline void run_kernel(const OnnxqExpertMatMul& op, const cuda::Launch& on) {
  cuda::expert_matmul(op, on);
}
inline void run_kernel(const OnnxqGather& op, const cuda::Launch& on) { cuda::gather(op, on); }
inline void run_kernel(const OnnxqRound& op, const cuda::Launch& on) {
  cuda::quantize_dequantize(op, on);
}
inline void run_kernel(const OnnxqAttention& op, const cuda::Launch& on) {
  cuda::attention(op, on);
}
inline void run_kernel(const OnnxqGreedy& op, const cuda::Launch& on) { cuda::greedy(op, on); }

inline size_t workspace_for(const OnnxqQuantMatMul& op) { return cuda::workspace_bytes(op); }
inline size_t workspace_for(const OnnxqExpertMatMul& op) { return cuda::workspace_bytes(op); }
inline size_t workspace_for(const OnnxqGather&) { return 0; }
inline size_t workspace_for(const OnnxqRound& op) { return cuda::workspace_bytes(op); }
inline size_t workspace_for(const OnnxqAttention& op) { return cuda::workspace_bytes(op); }
inline size_t workspace_for(const OnnxqGreedy&) { return 0; }
#endif

}  // namespace onnxq

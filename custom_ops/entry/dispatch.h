// One name for the three kernels of each device, for callers that are generic over the op.
#pragma once

#include "../cpu/kernels.h"
#include "../cuda/kernels.h"

namespace onnxq {

inline void run_kernel(const OnnxqMatMul& op, const cpu::ThreadPool& on) { cpu::matmul(op, on); }
inline void run_kernel(const OnnxqGather& op, const cpu::ThreadPool& on) { cpu::gather(op, on); }
inline void run_kernel(const OnnxqRound& op, const cpu::ThreadPool& on) {
  cpu::quantize_dequantize(op, on);
}

#ifdef ONNXQ_WITH_CUDA
inline void run_kernel(const OnnxqMatMul& op, const cuda::Launch& on) { cuda::matmul(op, on); }
inline void run_kernel(const OnnxqGather& op, const cuda::Launch& on) { cuda::gather(op, on); }
inline void run_kernel(const OnnxqRound& op, const cuda::Launch& on) {
  cuda::quantize_dequantize(op, on);
}

inline size_t workspace_for(const OnnxqMatMul& op) { return cuda::workspace_bytes(op); }
inline size_t workspace_for(const OnnxqGather&) { return 0; }
inline size_t workspace_for(const OnnxqRound& op) { return cuda::workspace_bytes(op); }
#endif

}  // namespace onnxq

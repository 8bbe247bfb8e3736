// The kernels as compiled for one instruction set. Each file in isa/ defines one of these.
#pragma once

#include "kernels.h"

namespace onnxq::cpu {

struct KernelSet {
  void (*matmul)(const OnnxqQuantMatMul& op, const ThreadPool& pool);
  bool (*prefetch_share)(const OnnxqWeight& weight, int64_t rows, int share, int shares, int piece);
  void (*expert_matmul)(const OnnxqExpertMatMul& op, const ThreadPool& pool);
  void (*gather)(const OnnxqGather& op, const ThreadPool& pool);
  void (*quantize_dequantize)(const OnnxqRound& op, const ThreadPool& pool);
  void (*attention)(const OnnxqAttention& op, const ThreadPool& pool);
  void (*greedy)(const OnnxqGreedy& op, const ThreadPool& pool);
};

extern const KernelSet kPortableKernels, kNeonKernels, kI8mmKernels;
extern const KernelSet kAvx2Kernels, kAvxVnniKernels, kAvx512BwKernels, kAvx512VnniKernels;

// Memory for the length of one call, aligned to a cache line. Nothing outlives a call or belongs
// to a thread, so calls may overlap or nest in any way.
class Scratch {
 public:
  explicit Scratch(size_t bytes);
  ~Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  unsigned char* data;

 private:
  // A decode step's sizes fit here. malloc would take a tenth of a small MatMul's time.
  alignas(64) unsigned char local_[10 << 10];
  unsigned char* allocation_;
};

}  // namespace onnxq::cpu

// Included by each file in isa/, after its layer.
#pragma once

#include "attention.h"
#include "experts.h"
#include "gather.h"
#include "greedy.h"
#include "panel_matmul.h"
#include "rounding.h"
#include "streamed_matmul.h"

namespace onnxq::cpu {
namespace {

// Either way, the cut into tasks depends only on the shapes and K is never shared between tasks,
// so the result does not depend on the threads. Tasks are short, so a pool that hands them out on
// demand keeps many or uneven cores busy.
void run_matmul(const OnnxqQuantMatMul& op, const ThreadPool& pool) {
  if (op.product.m > kMostStreamedRows) {
    PanelMatMul(op, pool).run(pool);
  } else if (op.product.m > 0) {
    StreamedMatMul(op, pool).run(pool);
  }
}

constexpr KernelSet kAllKernels = {run_matmul,    run_expert_matmul, run_gather, run_quantize_dequantize,
 run_attention, run_greedy};

}  // namespace
}  // namespace onnxq::cpu

// Included by each file in isa/, after its layer.
#pragma once

#include "gather.h"
#include "panel_matmul.h"
#include "rounding.h"
#include "streamed_matmul.h"

namespace onnxq::cpu {
namespace {

// Either way, the cut into tasks depends only on the shapes and K is never shared between tasks,
// so the result does not depend on the threads. Tasks are short, so a pool that hands them out on
// demand keeps many or uneven cores busy.
void run_matmul(const OnnxqMatMul& op, const ThreadPool& pool) {
  if (op.m > kMostStreamedRows) {
    PanelMatMul(op, pool).run(pool);
  } else if (op.m > 0) {
    StreamedMatMul(op, pool).run(pool);
  }
}

constexpr KernelSet kAllKernels = {run_matmul, run_gather, run_quantize_dequantize};

}  // namespace
}  // namespace onnxq::cpu

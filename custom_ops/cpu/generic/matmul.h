// The products: which kind a number of rows gets, and the experts' on top of them.
#pragma once

#include "experts.h"
#include "panel_matmul.h"
#include "streamed_matmul.h"

namespace onnxq::cpu {
namespace {

bool suits_streaming(const OnnxqQuantMatMul& op) {
  if (op.m > kMostStreamedRows) return false;
  // Without the shortcut, codes that need widening reach int8 sums fastest through a panel.
  const bool widens = op.compute == ONNXQ_COMPUTE_INT8 && is_widened(op.weight.bits);
  return op.m == 1 || !widens || row_product(op).stretches > 0;
}

// Either way, the cut into tasks depends only on the shapes and K is never shared between tasks,
// so the result does not depend on the threads. Tasks are short, so a pool that hands them out on
// demand keeps many or uneven cores busy.
void run_matmul(const OnnxqQuantMatMul& op, const ThreadPool& pool) {
  if (op.m == 0) return;
  if (suits_streaming(op)) {
    StreamedMatMul(op, pool).run(pool);
  } else {
    PanelMatMul(op, pool).run(pool);
  }
}

}  // namespace
}  // namespace onnxq::cpu

// The products: which kind a number of rows gets, and the experts' on top of them.
#pragma once

#include "experts.h"
#include "panel_matmul.h"
#include "streamed_matmul.h"

namespace onnxq::cpu {
namespace {

// K is never shared between tasks, and both ways add along it alike. So a row's result depends
// neither on the threads nor on the other rows. Tasks are short, so a pool that hands them out on
// demand keeps many or uneven cores busy.
void run_matmul(const OnnxqQuantMatMul& op, const ThreadPool& pool) {
  if (op.m == 0) return;
  if (op.m <= kMostStreamedRows) {
    StreamedMatMul(op, pool).run(pool);
  } else {
    PanelMatMul(op, pool).run(pool);
  }
}

// What a second-level cache holds beside A and the code.
constexpr int64_t kMostPrefetchedBytes = 192 << 10;

// A piece is one row of W from each run.
bool prefetch_matmul_share(const OnnxqWeight& w, int64_t rows, int share, int shares, int piece) {
  const int runs = kLanes > 4 ? runs_at_once(rows) : 1;
  const int64_t share_rows = w.n / (runs * shares), code_bytes = code_bytes_per_row(w);
  if (piece >= share_rows || piece * runs * code_bytes >= kMostPrefetchedBytes) return false;
  for (int run = 0; run < runs; ++run) {
    const int64_t row = (run * shares + share) * share_rows + piece;
    const auto fetch = [row](const void* matrix, int64_t row_bytes) ONNXQ_INLINE_LAMBDA {
      prefetch<kSecondLevel>(address_of(matrix) + row * row_bytes, row_bytes);
    };
    fetch(w.codes, code_bytes);
    fetch(w.scales, blocks_per_row(w) * type_bytes(w.scale_type));
    if (w.zeros) fetch(w.zeros, zero_bytes_per_row(w));
  }
  return true;
}

}  // namespace
}  // namespace onnxq::cpu

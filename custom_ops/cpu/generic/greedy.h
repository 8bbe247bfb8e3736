// Greedy: the column of each row's first largest value, or -1 if that is not finite.
#pragma once

#include "elements.h"

namespace onnxq::cpu {
namespace {

constexpr int kGreedyPart = 512;
// Logits that a task reads.
constexpr int64_t kGreedyTaskSize = 64 << 10;

// Few parts raise the maximum, and only those are searched for its place.
int64_t pick_in_row(const OnnxqGreedy& op, int64_t row) {
  float buffer[kGreedyPart], best = -INFINITY;
  int64_t pick = 0;
  for (int64_t first = 0; first < op.columns; first += kGreedyPart) {
    const int count = smaller<int64_t>(kGreedyPart, op.columns - first);
    const float* values = view_floats(op.logits, op.type, row * op.columns + first, count, buffer);
    int notable = 0;
    for (int i = 0; i < count; ++i) notable |= !(values[i] <= best);
    for (int i = 0; notable && i < count; ++i) {
      if (values[i] <= best) continue;
      if (values[i] != values[i]) return -1;
      best = values[i];
      pick = first + i;
    }
  }
  return __builtin_isinf(best) ? -1 : pick;
}

void run_greedy(const OnnxqGreedy& op, const ThreadPool& pool) {
  const int64_t rows = ceil_div(kGreedyTaskSize, op.columns);
  parallel_for(pool, ceil_div(op.rows, rows), [&](int64_t task) {
    for (int64_t row = task * rows; row < smaller(op.rows, (task + 1) * rows); ++row) {
      store(op.output + row, pick_in_row(op, row));
    }
  });
}

}  // namespace
}  // namespace onnxq::cpu

// ExpertMatMul. The choices are sorted by expert, and a task runs the plain matmul, on its own
// thread, for one expert's rows of A and some of its columns. So the pool is woken once, however
// many experts were chosen, and the others are never read.
#pragma once

#include "elements.h"

namespace onnxq::cpu {
namespace {

void run_matmul(const OnnxqQuantMatMul& op, const ThreadPool& pool);

// Each task packs its rows of A again, so it takes enough columns to repay that.
constexpr int64_t kExpertTaskWeights = 512 << 10, kFewestExpertColumns = 128;
constexpr int64_t kWideExpertColumns = 1024, kFewExpertRows = 8;
constexpr int64_t kMostExpertRows = 264;
constexpr int64_t kSummedColumns = 1024, kSumTaskSize = 64 << 10;

// Null stays null.
const uint8_t* bytes_after(const void* start, int64_t count) {
  return start ? static_cast<const uint8_t*>(start) + count : nullptr;
}

void run_on_this_thread(void*, size_t count, void (*task)(void*, size_t), void* argument) {
  for (size_t i = 0; i < count; ++i) task(argument, i);
}

class ExpertProducts {
 public:
  explicit ExpertProducts(const OnnxqExpertMatMul& op) : op_(op) { sort_choices(); }

  // Writes a row for each choice.
  void run(const ThreadPool& pool, void* output) const {
    int64_t count = 0;
    for_each_task([&](const Task&) { ++count; });
    const Scratch memory(count * sizeof(Task));
    Task* const tasks = reinterpret_cast<Task*>(memory.data);
    for_each_task([next = tasks](const Task& task) mutable { *next++ = task; });
    parallel_for(pool, count, [&](int64_t i) { multiply(tasks[i], output); });
  }

 private:
  struct Task {
    int64_t expert;
    const int32_t* choices;
    int64_t rows, first_column, columns;
  };

  int64_t expert_of(int64_t choice) const {
    int64_t expert;
    memcpy(&expert, bytes_after(op_.chosen, choice * sizeof expert), sizeof expert);
    return expert;
  }

  void sort_choices() {
    memset(ends_, 0, op_.experts * sizeof *ends_);
    for (int64_t i = 0; i < choices_; ++i) ++ends_[expert_of(i)];
    for (int32_t expert = 0, start = 0; expert < op_.experts; ++expert) {
      const int32_t count = ends_[expert];
      ends_[expert] = start;
      start += count;
    }
    for (int64_t i = 0; i < choices_; ++i) sorted_[ends_[expert_of(i)]++] = i;
  }

  // The size of the pieces, when `total` is cut evenly into ones of about `most`.
  static int64_t even_share(int64_t total, int64_t most) {
    return ceil_div(total, ceil_div(total, most));
  }

  template <class Use>
  void for_each_task(Use use) const {
    const int64_t n = op_.weight.n;
    const int64_t narrow = larger(kExpertTaskWeights / op_.weight.k, kFewestExpertColumns);
    for (int64_t expert = 0, start = 0; expert < op_.experts; start = ends_[expert++]) {
      const int64_t end = ends_[expert];
      if (end == start) continue;
      const int64_t rows = even_share(end - start, kMostExpertRows);
      const int64_t most = rows <= kFewExpertRows ? narrow : kWideExpertColumns;
      const int64_t columns = round_up(even_share(n, most), kFewestExpertColumns);
      for (int64_t row = start; row < end; row += rows) {
        for (int64_t column = 0; column < n; column += columns) {
          use({expert, sorted_ + row, smaller(rows, end - row), column,
               smaller(columns, n - column)});
        }
      }
    }
  }

  // All but its A and its output.
  OnnxqQuantMatMul product_of(const Task& task) const {
    const int64_t first = task.expert * op_.weight.n + task.first_column;
    OnnxqQuantMatMul product{};
    OnnxqWeight& w = product.weight = op_.weight;
    w.n = task.columns;
    w.codes += first * code_bytes_per_row(w);
    w.scales = bytes_after(w.scales, first * blocks_per_row(w) * type_bytes(w.scale_type));
    w.zeros = bytes_after(w.zeros, first * zero_bytes_per_row(w));
    product.bias = bytes_after(op_.bias, first * bytes_);
    product.widths[0] = task.columns >> gated_;
    product.m = task.rows;
    product.type = op_.type;
    product.compute = op_.compute;
    product.gate = op_.gate;
    return product;
  }

  void multiply(const Task& task, void* output) const {
    const int64_t in_bytes = op_.weight.k * bytes_, out_bytes = (task.columns >> gated_) * bytes_;
    const auto source = [&](int64_t row) {
      return bytes_after(op_.a, task.choices[row] / (op_.per_choice ? 1 : op_.choices) * in_bytes);
    };
    const auto destination = [&](int64_t row) {
      const int64_t first = task.choices[row] * op_.weight.n + task.first_column;
      return static_cast<uint8_t*>(output) + (first >> gated_) * bytes_;
    };
    const int64_t copied = task.rows > 1 ? task.rows : 0;  // a lone row is used where it lies
    const Scratch a(copied * in_bytes), y(copied * out_bytes);
    for (int64_t row = 0; row < copied; ++row) {
      memcpy(a.data + row * in_bytes, source(row), in_bytes);
    }
    OnnxqQuantMatMul product = product_of(task);
    product.a = copied ? a.data : source(0);
    product.outputs[0] = copied ? y.data : destination(0);
    run_matmul(product, {run_on_this_thread, nullptr});
    for (int64_t row = 0; row < copied; ++row) {
      memcpy(destination(row), y.data + row * out_bytes, out_bytes);
    }
  }

  const OnnxqExpertMatMul& op_;
  const int64_t choices_ = op_.tokens * op_.choices;
  const int bytes_ = type_bytes(op_.type), gated_ = op_.gate != ONNXQ_GATE_NONE;
  const Scratch indices_{(op_.experts + choices_) * sizeof(int32_t)};
  int32_t* const ends_ = reinterpret_cast<int32_t*>(indices_.data);  // of each expert's choices
  int32_t* const sorted_ = ends_ + op_.experts;
};

void sum_choices(const OnnxqExpertMatMul& op, const void* products, int64_t token) {
  const int64_t n = op.weight.n;
  for (int64_t first = 0; first < n; first += kSummedColumns) {
    const int64_t count = smaller(kSummedColumns, n - first);
    float sums[kSummedColumns] = {}, buffer[kSummedColumns], weight;
    for (int64_t choice = token * op.choices; choice < (token + 1) * op.choices; ++choice) {
      read_floats(op.weights, op.type, choice, 1, &weight);
      const float* values = view_floats(products, op.type, choice * n + first, count, buffer);
      for (int64_t i = 0; i < count; ++i) sums[i] += weight * values[i];
    }
    write_floats(sums, count, op.output, op.type, token * n + first);
  }
}

void run_expert_matmul(const OnnxqExpertMatMul& op, const ThreadPool& pool) {
  if (!op.weights) return ExpertProducts(op).run(pool, op.output);
  const Scratch products(op.tokens * op.choices * op.weight.n * type_bytes(op.type));
  ExpertProducts(op).run(pool, products.data);
  const int64_t tokens = ceil_div(kSumTaskSize, op.choices * op.weight.n);
  parallel_for(pool, ceil_div(op.tokens, tokens), [&](int64_t task) {
    for (int64_t token = task * tokens; token < smaller(op.tokens, (task + 1) * tokens); ++token) {
      sum_choices(op, products.data, token);
    }
  });
}

}  // namespace
}  // namespace onnxq::cpu

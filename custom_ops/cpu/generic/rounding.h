// QuantizeDequantize. The arithmetic is the scalar code of common/grids.h, in loops that the
// compiler vectorizes; this file finds each group's range and divides the work.
#pragma once

#include "../../common/grids.h"
#include "elements.h"
#include "noise.h"

namespace onnxq::cpu {
namespace {

// Elements held as floats at once.
constexpr int64_t kWindow = 4096;
// Elements that a task rounds. A group longer than kLongestUnsharedGroup is shared between tasks.
constexpr int64_t kRoundTaskSize = 16 << 10, kLongestUnsharedGroup = 64 << 10;

struct Range {
  float smallest = INFINITY, largest = -INFINITY;
};

ONNXQ_INLINE Range merged(Range a, Range b) {
  return {smaller(a.smallest, b.smallest), larger(a.largest, b.largest)};
}

ONNXQ_INLINE Range range_of(const float* values, int64_t count) {
  if (count < kLanes) {
    Range range;
    ONNXQ_NO_UNROLL
    for (int64_t i = 0; i < count; ++i) range = merged({values[i], values[i]}, range);
    return range;
  }
  // Starting from the last vector covers a ragged end; seeing a value twice does no harm.
  Floats low = load<Floats>(values + count - kLanes), high = low;
  int64_t i = 0;
  for (; i + 2 * kLanes <= count; i += 2 * kLanes) {
    const Floats a = load<Floats>(values + i), b = load<Floats>(values + i + kLanes);
    low = smaller(smaller(a, b), low);
    high = larger(larger(a, b), high);
  }
  if (i + kLanes < count) {
    low = smaller(load<Floats>(values + i), low);
    high = larger(load<Floats>(values + i), high);
  }
  return {reduce_lanes<Floats4>(low, [](Floats4 a, Floats4 b) { return smaller(a, b); }),
          reduce_lanes<Floats4>(high, [](Floats4 a, Floats4 b) { return larger(a, b); })};
}

template <GridKind kKind, bool kStochastic>
void round_values(Range range, int bits, const float* values, const float* noise, int count,
                  float* rounded) {
  const Grid grid = fit_grid(kKind, bits, range.smallest, range.largest);
  for (int i = 0; i < count; ++i) {
    rounded[i] = round_to_grid(kKind, grid, values[i], kStochastic, kStochastic ? noise[i] : 0.0f);
  }
}

using RoundValues = decltype(&round_values<GridKind::kSymmetric, false>);

template <bool kStochastic>
RoundValues rounder_for(GridKind kind) {
  switch (kind) {
    case GridKind::kSymmetric:
      return round_values<GridKind::kSymmetric, kStochastic>;
    case GridKind::kAsymmetric:
      return round_values<GridKind::kAsymmetric, kStochastic>;
    case GridKind::kDeepSpeedSymmetric:
      return round_values<GridKind::kDeepSpeedSymmetric, kStochastic>;
    case GridKind::kDeepSpeedAsymmetric:
      return round_values<GridKind::kDeepSpeedAsymmetric, kStochastic>;
    case GridKind::kE4m3:
      return round_values<GridKind::kE4m3, false>;
    default:
      return round_values<GridKind::kE5m2, false>;
  }
}

class Rounding {
 public:
  explicit Rounding(const OnnxqRound& op)
      : op_(op),
        round_(op.stochastic ? rounder_for<true>(grid_kind(op))
                             : rounder_for<false>(grid_kind(op))),
        group_size_(smaller(op.group_size, op.columns)),
        groups_per_row_(ceil_div(op.columns, group_size_)),
        groups_(op.rows * groups_per_row_) {}

  void run(const ThreadPool& pool) const {
    if (group_size_ > kLongestUnsharedGroup) return round_shared_groups(pool);
    const int64_t per_task = ceil_div(kRoundTaskSize, group_size_);
    parallel_for(pool, ceil_div(groups_, per_task), [&](int64_t task) {
      const int64_t first = task * per_task, end = smaller(groups_, first + per_task);
      if (group_size_ <= kWindow) return round_short_groups(first, end);
      for (int64_t group = first; group < end; ++group) {
        const Span span = {start_of(group), start_of(group + 1)};
        round_span(span, range_of_span(span));
      }
    });
  }

 private:
  // Flat indices.
  struct Span {
    int64_t first, end;
  };

  int64_t start_of(int64_t group) const {
    return group / groups_per_row_ * op_.columns + group % groups_per_row_ * group_size_;
  }

  // Calls round(values, noise, rounded) on at most kWindow elements, and writes the result.
  template <class Round>
  void through_window(Span span, Round round) const {
    alignas(kCacheLine) float buffer[kWindow], noise[kWindow + kNoiseStep];
    const int64_t count = span.end - span.first;
    const bool in_place = holds_plain_floats(op_.output, op_.type);
    round(view_floats(op_.input, op_.type, span.first, count, buffer),
          op_.stochastic ? make_noise(op_.seed, op_.site, span.first, count, noise) : noise,
          in_place ? static_cast<float*>(op_.output) + span.first : buffer);
    if (!in_place) write_floats(buffer, count, op_.output, op_.type, span.first);
  }

  void round_short_groups(int64_t first_group, int64_t end_group) const {
    const int64_t per_window = kWindow / group_size_;
    for (int64_t group = first_group; group < end_group; group += per_window) {
      const Span span = {start_of(group), start_of(smaller(group + per_window, end_group))};
      through_window(span, [&](const float* values, const float* noise, float* rounded) {
        int64_t column = span.first % op_.columns;
        for (int64_t i = 0; i < span.end - span.first;) {
          const int64_t count = smaller(group_size_, op_.columns - column);
          round_(range_of(values + i, count), op_.bits, values + i, noise + i, count, rounded + i);
          i += count;
          column = column + count == op_.columns ? 0 : column + count;
        }
      });
    }
  }

  Range range_of_span(Span span) const {
    float buffer[kWindow];
    Range range;
    for (int64_t first = span.first; first < span.end; first += kWindow) {
      const int64_t count = smaller(kWindow, span.end - first);
      range =
          merged(range_of(view_floats(op_.input, op_.type, first, count, buffer), count), range);
    }
    return range;
  }

  void round_span(Span span, Range range) const {
    for (int64_t first = span.first; first < span.end; first += kWindow) {
      const int64_t count = smaller(kWindow, span.end - first);
      through_window({first, first + count},
                     [&](const float* values, const float* noise, float* rounded) {
                       round_(range, op_.bits, values, noise, count, rounded);
                     });
    }
  }

  // Two passes: the range of each piece of each group, and then the rounding.
  void round_shared_groups(const ThreadPool& pool) const {
    const int64_t pieces = ceil_div(group_size_, kRoundTaskSize);
    const auto span_of = [&](int64_t task) {
      const int64_t first = start_of(task / pieces) + task % pieces * kRoundTaskSize;
      return Span{first, smaller(first + kRoundTaskSize, start_of(task / pieces + 1))};
    };
    const Scratch scratch(groups_ * pieces * sizeof(Range));
    Range* ranges = reinterpret_cast<Range*>(scratch.data);
    parallel_for(pool, groups_ * pieces,
                 [&](int64_t task) { ranges[task] = range_of_span(span_of(task)); });
    for (Range* group = ranges; group != ranges + groups_ * pieces; group += pieces) {
      for (int64_t piece = 1; piece < pieces; ++piece) *group = merged(group[piece], *group);
    }
    parallel_for(pool, groups_ * pieces,
                 [&](int64_t task) { round_span(span_of(task), ranges[task - task % pieces]); });
  }

  const OnnxqRound op_;
  const RoundValues round_;
  const int64_t group_size_, groups_per_row_, groups_;
};

void run_quantize_dequantize(const OnnxqRound& op, const ThreadPool& pool) {
  if (op.rows > 0 && op.columns > 0) Rounding(op).run(pool);
}

}  // namespace
}  // namespace onnxq::cpu

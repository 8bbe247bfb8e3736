// QuantGather and Dequantize: each thread writes a run of eight values.
#include "kernels.h"
#include "weight.cuh"

namespace onnxq::cuda {
namespace {

constexpr int kThreads = 256;

struct Lookup {
  Weight weight;
  const void* indices;
  void* output;
  int64_t count, runs_per_row;
  int index_bytes;
  bool aligned_output;
};

__device__ __forceinline__ int64_t source_row(const Lookup& lookup, int64_t position) {
  if (!lookup.indices) return position;
  const int64_t index =
      lookup.index_bytes == 4
          ? ptx::load<int32_t>(static_cast<const int32_t*>(lookup.indices) + position)
          : ptx::load<int64_t>(static_cast<const int64_t*>(lookup.indices) + position);
  return index < 0 ? index + lookup.weight.n : index;
}

template <class T>
__global__ void __launch_bounds__(kThreads) gather_rows(const Lookup lookup) {
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  const Weight& weight = lookup.weight;
  // Stepping both coordinates keeps 64-bit division out of the loop.
  const uint32_t first = blockIdx.x * kThreads + threadIdx.x, stride = gridDim.x * kThreads;
  const uint32_t runs_per_row = static_cast<uint32_t>(lookup.runs_per_row);
  const uint32_t position_step = stride / runs_per_row, run_step = stride % runs_per_row;
  uint32_t run = first % runs_per_row;
  for (int64_t position = first / runs_per_row; position < lookup.count;) {
    const int64_t row = source_row(lookup, position), column = int64_t{run} * kRun;
    Floats<kRun> values;
    if (row >= 0 && row < weight.n) {
      values = dequantize_run(weight, fetch_run(weight, row, column), column);
    } else {
#pragma unroll
      for (int i = 0; i < kRun; ++i) values.at[i] = NAN;
    }
    T* destination = static_cast<T*>(lookup.output) + position * weight.k + column;
    if (lookup.aligned_output) {
      store_aligned(destination, values);
    } else {
      store_ragged(destination, values, weight.k - column);
    }
    run += run_step;
    position += position_step + (run >= runs_per_row);
    if (run >= runs_per_row) run -= runs_per_row;
  }
}

}  // namespace

void gather(const OnnxqGather& op, const Launch& on) {
  if (op.count == 0) return;
  const int64_t runs_per_row = ceil_div(op.weight.k, kRun);
  const bool aligned = op.weight.k % kRun == 0 && is_aligned(op.output, 16);
  const Lookup lookup = {Weight(op.weight), op.indices,     op.output, op.count,
                         runs_per_row,      op.index_bytes, aligned};
  Geometry geometry = striding_geometry(op.count * runs_per_row, kThreads, kThreads);
  geometry.start = Start::kEarlyMakingRoom;
  with_type(op.type, [&](auto element) {
    launch("the lookup", gather_rows<decltype(element)>, geometry, on.stream, lookup);
  });
}

}  // namespace onnxq::cuda

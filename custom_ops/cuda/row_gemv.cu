// One token, with its prologue, from sm_90 on. A step of a decoder is a chain of these.
//
// A block's rows of W are one run of memory, which plain bulk copies bring. Much or all of it is in
// shared memory before the previous kernel ends.
#include <algorithm>

#include "epilogue.cuh"
#include "prologue.cuh"
#include "row_steps.cuh"

namespace onnxq::cuda {
namespace {

constexpr int kMostWarps = 16, kMostStages = 16, kMostRows = 1024;
// One more warp fetches the bias and the residual, and another the weights.
constexpr int kHelperWarps = 2;

// Two blocks must fit, for the next kernel to fetch its weights while this one multiplies.
#ifdef ONNXQ_CLUSTERS
constexpr int kResident = 2;
#else
constexpr int kResident = 1;
#endif

template <int kBits>
__global__ void __launch_bounds__((kMostWarps + kHelperWarps) * kWarpSize, kResident)
    multiply_token([[maybe_unused]] const RowProduct job) {
#ifdef ONNXQ_CLUSTERS
  ptx::let_next_kernel_start();
  const Product& product = job.product;
  const OnnxqQuantMatMul& op = product.op;
  const uint32_t first =
      kQuad * (blockIdx.x * job.quads_per_block + lesser(blockIdx.x, job.longer_blocks));
  const int count = lesser<uint32_t>(
      kQuad * (job.quads_per_block + (blockIdx.x < job.longer_blocks)), op.weight.n - first);
  const int warp = uniform_warp();
  const Ring ring(job.barriers, job.stages);
  ring.initialize(1, job.warps);
  ptx::fence_bulk_copies();
  __syncthreads();  // the barriers are ready
  wait_unless_weight_is_constant(product);

  if (warp > job.warps) {
    if (lane() == 0) copy_rows(job, ring, first, count);
    return;
  }
  // With no shift, an RMS norm can divide the sums instead, which spares a pass over A and a
  // barrier.
  const bool defers_norm = op.norm == ONNXQ_NORM_RMS && !op.shift;
  float* squares = reinterpret_cast<float*>(shared_at(job.scratch));
  float* deferred_factor = squares + kMostWarps;
  const auto meet_after_reading_a = [&] {
    ptx::sync_threads<1>((job.warps + defers_norm) * kWarpSize);
  };
  if (warp == job.warps) {
    ptx::wait_for_previous_kernel();
    for (int row = lane() * kQuad; row < count; row += kWarpSize * kQuad) {
      const Quad addend =
          load_addend(op, op.bias, 0, first + row) + load_addend(op, op.residual, 0, first + row);
      store_aligned(locate_sum(job, job.warps_across, row), addend);
    }
    if (defers_norm) {
      meet_after_reading_a();
      const float factor = norm_factor(product, combine_scratch(Sum{}, job.warps, squares));
      if (lane() == 0) ptx::store(deferred_factor, factor);
    }
  } else {
    TokenRow<true> token(product, 0, job.warps);
    ptx::wait_for_previous_kernel();
    token.start_reading();
    if (!defers_norm) token.normalize(squares);
    const float own_squares = token.for_each_run(
        [&](uint32_t column, const Floats<kRun>& run) { store_as_bytes<kBits>(job, column, run); });
    if (defers_norm) leave_in_scratch(own_squares, Sum{}, squares);
    meet_after_reading_a();
    multiply_rows<kBits>(job, ring, warp, first, count);
  }

  const int threads = (job.warps + 1) * kWarpSize;
  ptx::sync_threads<2>(threads);  // every part of the sums is there
  for (int row = threadIdx.x * kQuad; row < count; row += threads * kQuad) {
    Quad values = {};
#pragma unroll 4
    for (int part = 0; part < job.warps_across; ++part) {
      values = values + load_aligned<kQuad>(locate_sum(job, part, row));
    }
    values = values * (defers_norm ? ptx::load<float>(deferred_factor) : 1.0f) +
             load_aligned<kQuad>(locate_sum(job, job.warps_across, row));
    store_quad(product, 0, first + row, values);
  }
#endif
}

int warps_across(const OnnxqWeight& weight) {
  return static_cast<int>(ceil_div(weight.k, kStep * kWarpSize));
}

// A tiling's features are the most rows that a block takes.
RowProduct lay_out(const Product& product, const Tiling& tiling) {
  const Weight& weight = product.weight;
  const int steps = static_cast<int>(weight.k / kStep), across = warps_across(weight);
  const int stage_rows = tiling.warps / across * rows_per_warp(weight.bits);
  const int64_t quads = ceil_div(weight.n, kQuad), blocks = ceil_div(weight.n, tiling.features);
  const auto table_bytes = [&](int64_t stride) {
    return round_up(stage_rows * stride, kChunkBytes) + kChunkBytes;
  };
  const uint32_t scales = stage_rows * weight.code_stride;
  const uint32_t zeros = scales + table_bytes(weight.scale_stride);
  const uint32_t stage_bytes =
      round_up(zeros + (weight.zeros ? table_bytes(weight.zero_stride) : 0), 128);
  const uint32_t planes = tiling.stages * stage_bytes, summaries = planes + kPlanes * weight.k;
  const uint32_t sums = round_up(summaries + steps * sizeof(StepSummary), kChunkBytes);
  const uint32_t scratch = sums + (across + 1) * tiling.features * sizeof(float);
  return {product,
          steps,
          across,
          tiling.warps,
          tiling.stages,
          stage_rows,
          tiling.features,
          static_cast<uint32_t>(quads / blocks),
          static_cast<uint32_t>(quads % blocks),
          scales,
          zeros,
          stage_bytes,
          planes,
          summaries,
          sums,
          scratch,
          scratch + kNormScratchBytes};
}

// As many stages as hold a block's rows, or as fit in `bytes`. Too few bytes give none.
Tiling fit_tiling(const OnnxqQuantMatMul& op, const Card& card, int most_warps, int bytes) {
  const int across = warps_across(op.weight);
  const int64_t turns = ceil_div(op.weight.n, int64_t{kMostRows} * card.multiprocessors);
  const int rows = round_up(ceil_div(op.weight.n, turns * card.multiprocessors), kQuad);
  const int down = std::min<int>(most_warps / across, rows / rows_per_warp(op.weight.bits));
  Tiling tiling = {rows, 1, 1, std::max(down, 1) * across};
  const RowProduct empty = lay_out({Weight(op.weight), op}, tiling);
  const int fitting = (bytes - static_cast<int>(empty.barriers)) /
                      static_cast<int>(empty.stage_bytes + kStageBarrierBytes);
  tiling.stages = std::min<int>({fitting, kMostStages, int(ceil_div(rows, empty.stage_rows))});
  return tiling;
}

Tiling plan_rows(const OnnxqQuantMatMul& op, const Card& card) {
  // With its helpers that is four warps in each quarter of a multiprocessor, which leaves room for
  // attention. Where that would halve the warps, the row is too long to be a neighbour of it.
  const int warps = kMostWarps - (warps_across(op.weight) == kMostWarps / 2 ? 0 : kHelperWarps);
  return fit_tiling(op, card, warps, card.shared_bytes_per_block);
}

std::vector<Tiling> other_tilings(const OnnxqQuantMatMul& op, const Card& card) {
  std::vector<Tiling> tilings;
  for (const int warps : {kMostWarps, kMostWarps / 2}) {
    for (const int blocks : {1, 2, 3}) {
      const int bytes = card.shared_bytes_per_multiprocessor / blocks - (1 << 10);
      const Tiling tiling = fit_tiling(op, card, warps, bytes);
      if (tiling.stages > 0) tilings.push_back(tiling);
    }
  }
  return tilings;
}

void launch_rows(const Product& product, const Tiling& tiling, void* stream) {
  const RowProduct job = lay_out(product, tiling);
  const Geometry geometry = {ceil_div(product.weight.n, tiling.features),
                             (tiling.warps + kHelperWarps) * kWarpSize,
                             static_cast<int>(job.barriers) + tiling.stages * kStageBarrierBytes, 1,
                             Start::kEarlyMakingRoom};
  with_any_code_width(product.weight.bits, [&](auto width) {
    launch("the GEMV for one token", multiply_token<decltype(width)::kBits>, geometry, stream, job);
  });
}

}  // namespace

bool suits_row_gemv(const OnnxqQuantMatMul& op, const Card& card) {
  return card.has_clusters && op.m == 1 && op.weight.scale_type == ONNXQ_FLOAT16 &&
         op.weight.block_size >= kStep && warps_across(op.weight) <= kMostWarps &&
         Weight(op.weight).has_tables_in_units(kChunkBytes) && has_aligned_rows(op) &&
         plan_rows(op, card).stages > 0;
}

Method row_gemv() {
  return {"row-gemv", Reads::kAnyTypeWithPrologue, plan_rows, launch_rows, other_tilings};
}

}  // namespace onnxq::cuda

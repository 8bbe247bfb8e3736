// Batches and prefill on sm_90a, where mma.m16n8k16 cannot keep the tensor cores busy.
//
// Up to three groups of warps multiply, 64 features each. One more warp brings the weights, without
// waiting for the previous kernel, and another the activations. Blocks stay for tile after tile.
// When the tiles are too few for the card, the blocks of a cluster share K instead.
#include <algorithm>

#include "hopper_consumers.cuh"

namespace onnxq::cuda {
namespace {

template <int kTokens>
constexpr int kMostThreads =
    ((kTokens == kMostTokens ? 2 : kMostGroups) * kGroupWarps + producer_warps(kTokens)) *
    kWarpSize;

template <int kTokens, int kBits>
__global__ void __launch_bounds__(kMostThreads<kTokens>, is_narrow(kTokens) ? 2 : 1)
    wgmma_gemm([[maybe_unused]] const __grid_constant__ HopperProduct job) {
#ifdef ONNXQ_WARP_GROUPS
  ptx::let_next_kernel_start();
  const int warp = uniform_warp(), consumers = job.tiling.warps;
  const bool shares_k = kTokens < kMostTokens && job.tiling.splits > 1;
  Ring weights(job.layout.weight_barriers, job.tiling.stages);
  Ring tokens(job.layout.token_barriers, job.tiling.token_stages);
  weights.initialize(kArrivalsOfWeights, consumers);
  tokens.initialize(1, consumers);
  ptx::fence_bulk_copies();
  __syncthreads();  // the barriers are ready

  if (warp >= consumers) {
    if constexpr (!is_narrow(kTokens)) ptx::give_up_registers<40>();
    if (warp == consumers) {
      produce_weights<kBits>(job, weights);
    } else if (warp == consumers + 1 && lane() == 0) {
      produce_tokens<kTokens, kBits>(job, tokens);
    }
    if (shares_k) {  // as the consumers do in write_shared_tile
      __syncwarp();  // the lanes meet anyway
      ptx::sync_cluster();
      ptx::sync_cluster();
    }
  } else {
    if constexpr (!is_narrow(kTokens)) ptx::take_registers<kTokens == kMostTokens ? 232 : 152>();
    const HopperShare share(job);
    for (uint32_t tile = share.first_tile; tile < job.tiles; tile += share.tile_step) {
      TileSums<kTokens> sums = {};
      multiply_tile<kTokens, kBits>(job, share, warp, weights, tokens, sums);
      ptx::wait_for_previous_kernel();
      if (shares_k)
        return write_shared_tile<kTokens>(job, corner_of(job, tile), warp, share.rank, sums);
      write_tile<kTokens>(job, corner_of(job, tile), warp, sums);
    }
  }
#endif
}

// The library links no driver, so that it loads on a machine without one.
decltype(&cuTensorMapEncodeTiled) find_map_encoder() {
  void* function = nullptr;
  cudaDriverEntryPointQueryResult found;
  const char* name = "cuTensorMapEncodeTiled";
#if CUDART_VERSION >= 13000
  const cudaError_t status =
      cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault, &found);
#else  // toolkits before 12.5 have only this one, which CUDA 13 retired
  const cudaError_t status = cudaGetDriverEntryPoint(name, &function, cudaEnableDefault, &found);
#endif
  check(status, "looking for cuTensorMapEncodeTiled");
  if (!function) throw std::runtime_error("the CUDA driver has no cuTensorMapEncodeTiled");
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
}

template <class Element>
CUtensorMap map_matrix(const void* start, uint64_t rows, uint64_t columns, uint32_t box_rows) {
  static const auto encode = find_map_encoder();
  const auto type =
      sizeof(Element) == 2 ? CU_TENSOR_MAP_DATA_TYPE_FLOAT16 : CU_TENSOR_MAP_DATA_TYPE_UINT8;
  const cuuint64_t sizes[] = {columns, rows}, strides[] = {columns * sizeof(Element)};
  const cuuint32_t box[] = {kBoxRowBytes / sizeof(Element), box_rows}, steps[] = {1, 1};
  CUtensorMap map;
  if (encode(&map, type, 2, const_cast<void*>(start), sizes, strides, box, steps,
             CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) != CUDA_SUCCESS) {
    throw std::runtime_error("the CUDA driver refused a tensor map");
  }
  return map;
}

void launch_gemm(const Product& product, const Tiling& tiling, void* stream) {
  const OnnxqQuantMatMul& op = product.op;
  const Weight& weight = product.weight;
  const int64_t tiles = count_tiles(op, tiling.features, tiling.tokens);
  if (tiles > INT32_MAX) throw std::runtime_error("too many tiles for the Hopper GEMM");
  const HopperProduct job = {
      map_matrix<Float16>(op.a, op.m, weight.k, tiling.tokens),
      map_matrix<uint8_t>(weight.codes, weight.n, weight.code_stride, tiling.features),
      product,
      tiling,
      HopperLayout(tiling, weight.bits),
      static_cast<uint32_t>(tiles),
      static_cast<uint32_t>(ceil_div(op.m, tiling.tokens)),
      static_cast<int>(ceil_div(weight.k, length_of_slice(weight.bits))),
      op.m * 16 < weight.n * weight.bits};

  const Card card = current_card();
  const int64_t resident =
      int64_t{card.multiprocessors} * resident_hopper_blocks(tiling, weight.bits, card);
  const Geometry geometry = {tiling.splits > 1 ? tiles * tiling.splits : std::min(tiles, resident),
                             (tiling.warps + producer_warps(tiling.tokens)) * kWarpSize,
                             static_cast<int>(job.layout.end),
                             1,
                             Start::kEarly,
                             tiling.splits};
  with_one_of<16, 32, 64, 128, kMostTokens>(tiling.tokens, [&](auto tokens) {
    with_one_of<4, 8>(weight.bits, [&](auto width) {
      launch("the Hopper GEMM", wgmma_gemm<decltype(tokens)::value, decltype(width)::value>,
             geometry, stream, job);
    });
  });
}

}  // namespace

bool suits_hopper_gemm(const OnnxqQuantMatMul& op, const Card& card) {
  return card.has_wgmma && fills_words(op.weight.bits) && op.weight.scale_type == ONNXQ_FLOAT16 &&
         op.weight.block_size >= kStep && Weight(op.weight).has_tables_in_units(4);
}

Method hopper_gemm() {
  return {"hopper-gemm", Reads::kFloat16, plan_hopper_gemm, launch_gemm, hopper_tilings, true};
}

}  // namespace onnxq::cuda

// Brings rows of heads into shared memory, in the op's own type.
#pragma once

#include "attention.cuh"

namespace onnxq::cuda {

// The threads that share a tile: one warp, or the whole block.
template <bool kOneWarp>
struct Team {
  __device__ __forceinline__ static int member() { return kOneWarp ? lane() : threadIdx.x; }
  __device__ __forceinline__ static int size() { return kOneWarp ? kWarpSize : blockDim.x; }

  __device__ __forceinline__ static void synchronize() {
    if constexpr (kOneWarp) {
      __syncwarp();  // the lanes meet anyway
    } else {
      __syncthreads();
    }
  }
};

__device__ __forceinline__ Quad decode_quad(uint32_t codes, uint32_t scale_word) {
  Quad values;
#pragma unroll
  for (int i = 0; i < kQuad; ++i) values.at[i] = static_cast<int8_t>(codes >> 8 * i);
  return values * cache_scale(scale_word);
}

__device__ __forceinline__ uint32_t load_bytes(const uint8_t* source, int present) {
  uint32_t word = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (i < present) word |= uint32_t{ptx::load<uint8_t>(source + i)} << 8 * i;
  }
  return word;
}

// Through registers, a quad at a time: for rows of another type, or with no alignment. Inlined,
// its addresses would be kept in registers throughout a kernel. `locate` must hold no reference.
template <class S, class Threads, class Locate>
__device__ __noinline__ void convert_rows(const HeadRows rows, int head_size, uint32_t tile,
                                          int count, Locate locate) {
  constexpr int kQuads = S::kWidth / kQuad, kInFlight = 4;
  const auto store = [&](int item, const Quad& values) {
    auto* row = reinterpret_cast<typename S::T*>(shared_at(tile + item / kQuads * S::kStride));
    store_aligned(row + item % kQuads * kQuad, values);
  };
  const auto source_of = [&](int item) -> const uint8_t* {
    const bool exists = item < count * kQuads && item % kQuads * kQuad < head_size;
    return exists ? locate(item / kQuads) : nullptr;
  };
  if (!rows.whole_quads) {
#pragma unroll 1
    for (int item = Threads::member(); item < count * kQuads; item += Threads::size()) {
      const int index = item % kQuads * kQuad;
      const uint8_t* row = source_of(item);
      Quad values = {};
      if (row) {
        row = ptx::in_global_memory(row);
        values = rows.codes ? decode_quad(load_bytes(row + index, head_size - index),
                                          load_bytes(row + head_size, kCacheScaleBytes))
                            : load_ragged<kQuad>(row, index, rows.type, head_size - index);
      }
      store(item, values);
    }
    return;
  }
#pragma unroll 1
  for (int first = Threads::member(); first < count * kQuads;
       first += kInFlight * Threads::size()) {
    Fetched<kQuad> fetched[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int item = first + i * Threads::size(), index = item % kQuads * kQuad;
      const uint8_t* row = source_of(item);
      if (!row) continue;
      row = ptx::in_global_memory(row);
      if (rows.codes) {
        fetched[i] = {{ptx::load<uint32_t>(row + index), ptx::load<uint32_t>(row + head_size)}};
      } else {
        fetched[i] = fetch_aligned<kQuad>(row, index, rows.type);
      }
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int item = first + i * Threads::size();
      if (item >= count * kQuads) break;
      store(item, rows.codes ? decode_quad(fetched[i].words[0], fetched[i].words[1])
                             : widen(fetched[i], rows.type));
    }
  }
}

// Starts to fill `count` rows at offset `tile`. Row i comes from locate(i); where that is null it
// is zeros, so that nothing hidden can bring in a NaN.
template <class S, class Threads, class Locate>
__device__ __forceinline__ void request_rows(const HeadRows& rows, int head_size, uint32_t tile,
                                             int count, Locate locate) {
  if (rows.whole_chunks) {
    constexpr int kChunks = S::kBytes / kChunkBytes;
    const int bytes = head_size * sizeof(typename S::T);
#pragma unroll 4
    for (uint32_t item = Threads::member(); item < count * uint32_t{kChunks};
         item += Threads::size()) {
      const int offset = item % kChunks * kChunkBytes;
      const uint8_t* row = locate(item / kChunks);
      const bool blank = !row || offset >= bytes;
      ptx::copy_async_if(true, shared_at(tile + item / kChunks * S::kStride + offset),
                         blank ? rows.start : row + offset, blank);
    }
  } else {
    convert_rows<S, Threads>(rows, head_size, tile, count, locate);
  }
  ptx::commit_copies();
}

}  // namespace onnxq::cuda

// TMA: plain bulk copies, and boxes of a tensor map. Each spoils its destination at once.
#include <algorithm>
#include <cstring>
#include <string_view>

#include "fragments.h"
#include "ptx_hopper.cuh"

namespace {

constexpr int kBoxRowBytes = 128;

void spoil(void* destination, size_t bytes) {
  if (!simt::is_shared(destination)) simt::fail("a bulk copy must write shared memory");
  simt::check_range(destination, bytes, simt::Access::kWrite);
  const size_t start = onnxq::cuda::ptx::shared_address(destination);
  for (size_t line = start / simt::kLineBytes; line * simt::kLineBytes < start + bytes; ++line) {
    if (simt::thread_state().unfenced_reads_of_others[line]) {
      simt::fail("a bulk copy overwrote what was read with no proxy fence");
    }
  }
  std::memset(destination, simt::kGarbage, bytes);
}

}  // namespace

// The limits are those of the driver's manual.
CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank,
                                void* start, const cuuint64_t* sizes, const cuuint64_t* strides,
                                const cuuint32_t* box, const cuuint32_t* steps,
                                CUtensorMapInterleave, CUtensorMapSwizzle, CUtensorMapL2promotion,
                                CUtensorMapFloatOOBfill) {
  const int element_bytes = type == CU_TENSOR_MAP_DATA_TYPE_FLOAT16 ? 2 : 1;
  const auto is_size = [](uint64_t size, uint64_t most) { return size >= 1 && size <= most; };
  if (rank != 2 || uintptr_t(start) % 16 || strides[0] % 16 || strides[0] >> 40 ||
      !is_size(sizes[0], 1ull << 32) || !is_size(sizes[1], 1ull << 32) || !is_size(box[1], 256) ||
      box[0] * element_bytes != kBoxRowBytes || steps[0] != 1 || steps[1] != 1) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  *map = {static_cast<const uint8_t*>(start),
          int64_t(sizes[1]),
          int64_t(sizes[0] * element_bytes),
          int64_t(strides[0]),
          element_bytes,
          int(box[1])};
  return CUDA_SUCCESS;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, uint64_t,
                                             cudaDriverEntryPointQueryResult*) {
  const bool known = std::string_view(name) == "cuTensorMapEncodeTiled";
  *function = known ? reinterpret_cast<void*>(cuTensorMapEncodeTiled) : nullptr;
  return cudaSuccess;
}

namespace onnxq::cuda::ptx {

void copy_bulk(void* destination, const void* source, int bytes, Barrier* barrier) {
  if ((uintptr_t(destination) | uintptr_t(source) | bytes) % 16) simt::fail("misaligned bulk copy");
  simt::check_range(source, bytes, simt::Access::kRead);
  spoil(destination, bytes);
  simt::complete_bytes_later(barrier, bytes, [=] { std::memcpy(destination, source, bytes); });
}

void copy_box(void* destination, const CUtensorMap* given, int column, int row, Barrier* barrier) {
  const CUtensorMap map = *given;
  if (shared_address(destination) % 1024)
    simt::fail("a swizzled box must be aligned to 1024 bytes");
  if (column < 0 || row < 0) simt::fail("a box that starts before its matrix is not emulated");
  simt::check_range(map.start, (map.rows - 1) * map.stride + map.row_bytes, simt::Access::kRead);
  const int bytes = map.box_rows * kBoxRowBytes;
  spoil(destination, bytes);
  simt::complete_bytes_later(barrier, bytes, [=] {
    std::memset(destination, 0, bytes);
    for (int offset = 0; offset < bytes; offset += 16) {
      const int64_t from_row = int64_t{row} + offset / kBoxRowBytes;
      const int64_t from_byte = int64_t{column} * map.element_bytes + offset % kBoxRowBytes;
      if (from_row >= map.rows || from_byte >= map.row_bytes) continue;
      std::memcpy(static_cast<uint8_t*>(destination) + simt::swizzle_128(offset),
                  map.start + from_row * map.stride + from_byte,
                  std::min<int64_t>(16, map.row_bytes - from_byte));
    }
  });
}

}  // namespace onnxq::cuda::ptx

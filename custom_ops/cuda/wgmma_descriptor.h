// In a header of its own, so that a host program can check it against CuTe.
#pragma once

#include "../common/scalar.h"

namespace onnxq::cuda {

// How wgmma finds 16 columns in shared memory, from the address of the first. Rows are 128 bytes,
// in groups of eight that are aligned to 1024, and chunk c of row r lies at c XOR (r % 8).
ONNXQ_SHARED uint64_t swizzled_matrix_descriptor(uint32_t address) {
  constexpr uint64_t kUnusedStride = 1, kGroupStride = 1024 / 16, kSwizzle128 = 1;
  return (address & 0x3FFFF) / 16 | kUnusedStride << 16 | kGroupStride << 32 | kSwizzle128 << 62;
}

}  // namespace onnxq::cuda

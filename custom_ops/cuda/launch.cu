#include <algorithm>
#include <cstdlib>
#include <map>
#include <mutex>
#include <stdexcept>
#include <string>

#include "../entry/guard.h"
#include "launch.cuh"

namespace onnxq::cuda {
namespace {

// Never launched: its attributes tell which of the library's builds the driver chose. None of them
// tells sm_90a from sm_90, so its launch bound does.
constexpr int kBoundWithWgmma = 128;
#ifdef ONNXQ_WARP_GROUPS
__global__ void __launch_bounds__(kBoundWithWgmma) architecture_probe() {}
#else
__global__ void architecture_probe() {}
#endif

Card describe(int device) {
  const auto attribute = [&](cudaDeviceAttr which) {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, which, device), "reading the GPU's limits");
    return value;
  };
  cudaFuncAttributes probe = {};
  check(cudaFuncGetAttributes(&probe, reinterpret_cast<const void*>(architecture_probe)),
        "loading the kernels");
  const int capability = 10 * attribute(cudaDevAttrComputeCapabilityMajor) +
                         attribute(cudaDevAttrComputeCapabilityMinor);
  const bool copies_call_driver = CUDART_VERSION < ONNXQ_BLACKWELL_TOOLKIT && capability >= 120;
  return {capability,
          probe.ptxVersion >= 80,
          probe.ptxVersion >= 90 && !copies_call_driver,
          probe.maxThreadsPerBlock == kBoundWithWgmma,
          attribute(cudaDevAttrMultiProcessorCount),
          attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
          attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor)};
}

// Each set holds the one before it.
enum class KernelSet { kGeneral, kBasic, kAll };

KernelSet kernel_set(const std::string& name) {
  if (name == "general") return KernelSet::kGeneral;
  if (name == "basic") return KernelSet::kBasic;
  if (name == "all") return KernelSet::kAll;
  throw std::runtime_error("ONNXQ_CUDA_KERNELS must be all, basic or general, not " + name);
}

std::mutex mutex;                       // for the next, and for the descriptions of the cards
std::map<int, KernelSet> checked_sets;  // by device: what passed the Python package's check

KernelSet choose_kernels(int device, const Card& card) {
  const char* asked = std::getenv("ONNXQ_CUDA_KERNELS");
  const bool was_asked = asked && *asked;
  const KernelSet most = was_asked ? kernel_set(asked) : KernelSet::kAll;
  const auto checked = checked_sets.find(device);
  if (checked != checked_sets.end()) return std::min(most, checked->second);
  // What sm_90 added was designed on sm_90. On later cards it needs a check, or the user's word.
  return was_asked || card.capability <= 90 ? most : KernelSet::kBasic;
}

}  // namespace

void check(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // clears it, if the context can go on
  throw std::runtime_error(std::string("CUDA error in ") + what + ": " +
                           cudaGetErrorString(status));
}

Card current_card() {
  static std::map<int, Card> cards;
  int device = 0;
  check(cudaGetDevice(&device), "finding the GPU");
  const std::lock_guard<std::mutex> lock(mutex);
  const auto known = cards.find(device);
  Card card = known != cards.end() ? known->second : cards[device] = describe(device);
  const KernelSet kernels = choose_kernels(device, card);
  if (kernels < KernelSet::kAll) card.has_clusters = card.has_wgmma = false;
  if (kernels < KernelSet::kBasic) card.has_tensor_cores = false;
  return card;
}

Geometry striding_geometry(int64_t items, int items_per_block, int threads) {
  // Many times what is resident, so that the last blocks to end leave little of the card idle.
  constexpr int64_t kBlocksPerMultiprocessor = 64;
  const int64_t most = kBlocksPerMultiprocessor * current_card().multiprocessors;
  return {std::min(ceil_div(items, items_per_block), most), threads};
}

cudaLaunchConfig_t configure(const char* name, const void* kernel, const Geometry& geometry,
                             void* stream, cudaLaunchAttribute (&attributes)[2]) {
  constexpr int kDefaultSharedBytes = 48 << 10;
  if (geometry.blocks > INT32_MAX) {
    throw std::runtime_error(std::string("too many tiles for ") + name);
  }
  const Card card = current_card();
  if (geometry.shared_bytes > kDefaultSharedBytes) {
    // Always the card's limit, so that threads that launch different sizes cannot undo each other.
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               card.shared_bytes_per_block),
          name);
  }
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(static_cast<unsigned>(geometry.blocks), geometry.layers);
  config.blockDim = dim3(geometry.threads);
  config.dynamicSmemBytes = geometry.shared_bytes;
  config.stream = static_cast<cudaStream_t>(stream);
  config.attrs = attributes;
  if (geometry.start == Start::kEarlyMakingRoom && card.has_clusters) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, 100), name);
  }
  if (geometry.start != Start::kAfterPrevious && card.has_clusters) {
    cudaLaunchAttribute& early = attributes[config.numAttrs++];
    early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    early.val.programmaticStreamSerializationAllowed = 1;
  }
  if (geometry.cluster > 1) {
    cudaLaunchAttribute& cluster = attributes[config.numAttrs++];
    cluster.id = cudaLaunchAttributeClusterDimension;
    cluster.val.clusterDim = {static_cast<unsigned>(geometry.cluster), 1, 1};
  }
  return config;
}

}  // namespace onnxq::cuda

// For the Python package, and no part of the C interface: that set passed its check on that device.
extern "C" [[gnu::visibility("default")]] const char* onnxq_cuda_trust(int device,
                                                                       const char* kernels) {
  using namespace onnxq::cuda;
  return onnxq::guarded([&] {
    const KernelSet trusted = kernel_set(kernels);
    const std::lock_guard<std::mutex> lock(mutex);
    checked_sets[device] = trusted;
  });
}

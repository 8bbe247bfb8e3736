// The emulated cards, and the launch limits that the real runtime would enforce.
//
// Environment variables, read at each call:
//   ONNXQ_EMULATED_CARD   a name from kCards; the first by default
//   ONNXQ_EMULATED_ORDER  forward (default), reverse or shuffled
//   ONNXQ_EMULATED_BANKS  if set, a bank conflict fails the launch
//   ONNXQ_EMULATED_OMIT   FILE:LINE of a barrier, wait or fence to leave out, as a planted fault
//   ONNXQ_EMULATED_HANGS  if set, a deadlock never returns, as on a card
//   ONNXQ_EMULATED_TAIL   if set, only a grid's last cluster runs, so that its shape can be vast
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <set>
#include <string>

#include "cuda_runtime.h"

namespace {

struct Card {
  const char* name;
  int capability, multiprocessors, shared_kib_per_block, shared_kib_per_multiprocessor;
};

// On the "small" cards, shapes that are quick to emulate fill the chip as large ones would. On the
// "vast" one, no block has a second tile.
constexpr Card kCards[] = {
    {"h100", 90, 132, 227, 228},     {"a100", 80, 108, 163, 164},
    {"a10", 86, 72, 99, 100},        {"t4", 75, 40, 64, 64},
    {"small-h100", 90, 1, 227, 228}, {"small-a100", 80, 1, 163, 164},
    {"small-a10", 86, 2, 99, 100},   {"vast-h100", 90, 1 << 24, 227, 228},
    {"b200", 100, 148, 227, 228},    {"rtx5090", 120, 170, 99, 100},
};
constexpr size_t kDefaultSharedBytes = 48 << 10;

std::mutex mutex;  // the emulator runs one grid at a time
std::map<const void*, size_t> shared_limits;
std::set<const void*> launched_kernels;
thread_local std::string last_error;

cudaError_t refuse(const std::string& reason) {
  last_error = reason;
  return cudaErrorLaunchFailure;
}

std::string setting(const char* name, const char* otherwise) {
  const char* value = std::getenv(name);
  return value ? value : otherwise;
}

const Card& current_card() {
  int device = 0;
  cudaGetDevice(&device);
  return kCards[device];
}

// The basic kernels must do without them on any card.
bool has_hopper_features() {
  const std::string kernels = setting("ONNXQ_CUDA_KERNELS", "");
  return current_card().capability >= 90 && kernels != "basic" && kernels != "general";
}

}  // namespace

const char* cudaGetErrorString(cudaError_t) { return last_error.c_str(); }

cudaError_t cudaGetDevice(int* device) {
  const std::string name = setting("ONNXQ_EMULATED_CARD", kCards[0].name);
  for (const Card& card : kCards) {
    if (name != card.name) continue;
    *device = static_cast<int>(&card - kCards);
    return cudaSuccess;
  }
  return refuse("no emulated card is called " + name);
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  const Card& card = kCards[device];
  const int values[] = {card.multiprocessors, card.shared_kib_per_block << 10,
                        card.shared_kib_per_multiprocessor << 10, card.capability / 10,
                        card.capability % 10};
  *value = values[attribute];
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  // Launch bounds are not emulated. This is the one by which launch.cu's probe shows sm_90a.
  const int capability = current_card().capability;
  const int compiled_for = capability >= 90 ? 90 : capability >= 80 ? 80 : 75;
  *attributes = {compiled_for, capability == 90 ? 128 : 1024};
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute attribute, int value) {
  if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize) return cudaSuccess;
  if (value > current_card().shared_kib_per_block << 10) return refuse("invalid argument");
  const std::lock_guard<std::mutex> lock(mutex);
  shared_limits[kernel] = value;
  return cudaSuccess;
}

cudaError_t simt::launch(const cudaLaunchConfig_t& config, const void* kernel,
                         const std::function<void()>& thread) {
  const std::lock_guard<std::mutex> lock(mutex);
  const dim3 blocks = config.gridDim, threads = config.blockDim;
  if (blocks.x == 0 || blocks.x > INT32_MAX || blocks.y == 0 || blocks.y > 65535 ||
      threads.x == 0 || threads.x > 1024) {
    return refuse("invalid configuration argument");
  }
  const size_t allowed = shared_limits.emplace(kernel, kDefaultSharedBytes).first->second;
  const size_t available = size_t(current_card().shared_kib_per_block) << 10;
  if (config.dynamicSmemBytes > std::min(allowed, available)) {
    return refuse("too much shared memory");
  }
  bool starts_early = false;
  unsigned cluster = 1;
  for (const cudaLaunchAttribute& attribute :
       std::vector(config.attrs, config.attrs + config.numAttrs)) {
    if (!has_hopper_features()) return refuse("operation not supported");
    if (attribute.id == cudaLaunchAttributeClusterDimension) {
      cluster = attribute.val.clusterDim.x;
    } else {
      starts_early = attribute.val.programmaticStreamSerializationAllowed;
    }
  }

  const std::map<std::string, Order> orders = {
      {"forward", Order::kForward}, {"reverse", Order::kReverse}, {"shuffled", Order::kShuffled}};
  const auto order = orders.find(setting("ONNXQ_EMULATED_ORDER", "forward"));
  if (order == orders.end()) return refuse("unknown thread order");

  launched_kernels.insert(kernel);
  const size_t skipped =
      std::getenv("ONNXQ_EMULATED_TAIL") ? size_t{blocks.x} * blocks.y - cluster : 0;
  const Grid grid = {blocks,
                     threads,
                     cluster,
                     config.dynamicSmemBytes,
                     order->second,
                     starts_early,
                     std::getenv("ONNXQ_EMULATED_BANKS") != nullptr,
                     skipped,
                     setting("ONNXQ_EMULATED_OMIT", "")};
  const Outcome outcome = run(grid, thread);
  while (outcome.fault.rfind("deadlock", 0) == 0 && std::getenv("ONNXQ_EMULATED_HANGS")) pause();
  if (!outcome.fault.empty()) return refuse(outcome.fault);
  if (outcome.bank_conflicts) {
    return refuse(std::to_string(outcome.bank_conflicts) + " bank conflicts");
  }
  return cudaSuccess;
}

// Forgets and returns one of the kernels that were launched, or null, so that tests see the path.
extern "C" [[gnu::visibility("default")]] const void* onnxq_emulated_pop_kernel() {
  const std::lock_guard<std::mutex> lock(mutex);
  if (launched_kernels.empty()) return nullptr;
  return launched_kernels.extract(launched_kernels.begin()).value();
}

#include "simt.h"

#include <ucontext.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <numeric>
#include <random>
#include <vector>

#include "banks.h"

namespace simt {

Position position;

namespace {

constexpr size_t kStackBytes = 64 << 10;
// An address up to this far outside shared memory is taken for an overrun of it.
constexpr size_t kSharedGuardBytes = 256 << 10;
constexpr size_t kLargestSharedBytes = 256 << 10;

enum class State { kReady, kAtWarpCollective, kAtBlockBarrier, kDone };

// swapcontext makes a system call on each switch, so a ucontext only starts a fiber.
using Resumption = void* [5];

struct Fiber : ThreadState {
  std::unique_ptr<char[]> stack{new char[kStackBytes]};
  Resumption resumption;
  bool started = false;
  State state;
};

struct Warp {
  Instruction instruction;
  void* operands[kWarpSize];
  int arrived;
};

alignas(1024) uint8_t shared_arena[2 * kSharedGuardBytes + kLargestSharedBytes];
std::vector<Fiber> fibers;
std::vector<Warp> warps;
Resumption scheduler;
const Grid* grid;
const std::function<void()>* kernel;
const char* fault;
BankAudit banks;
std::mt19937 shuffler;

Fiber& current() { return fibers[position.thread.x]; }

[[gnu::noinline, noreturn]] void jump(Resumption to) { __builtin_longjmp(to, 1); }

[[gnu::noinline]] void suspend(State state) {
  current().state = state;
  if (!__builtin_setjmp(current().resumption)) jump(scheduler);
}

void fiber_main() {
  while (true) {
    (*kernel)();
    if (!current().copies.empty()) fail("a thread ended with a cp.async that it never waited for");
    if (!current().wgmmas.empty()) fail("a thread ended with a wgmma that it never waited for");
    if (!current().awaited_previous_grid) fail("a thread never waited for the previous kernel");
    suspend(State::kDone);
  }
}

[[gnu::noinline]] void start(Fiber& fiber) {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = fiber.stack.get();
  context.uc_stack.ss_size = kStackBytes;
  makecontext(&context, fiber_main, 0);
  fiber.started = true;
  setcontext(&context);
}

[[gnu::noinline]] void resume(unsigned thread) {
  position.thread = {thread, 0, 0};
  if (__builtin_setjmp(scheduler)) return;
  if (current().started) jump(current().resumption);
  start(current());
}

std::vector<unsigned> arrange(size_t count) {
  std::vector<unsigned> order(count);
  std::iota(order.begin(), order.end(), 0);
  if (grid->order == Order::kReverse) std::reverse(order.begin(), order.end());
  if (grid->order == Order::kShuffled) std::shuffle(order.begin(), order.end(), shuffler);
  return order;
}

// Runs a warp until all of it has ended or reached a block barrier.
void run_warp(unsigned warp) {
  const std::vector<unsigned> lanes = arrange(kWarpSize);
  Fiber* const members = &fibers[warp * kWarpSize];
  while (true) {
    for (unsigned lane : lanes) {
      if (members[lane].state == State::kReady) resume(warp * kWarpSize + lane);
      if (fault) return;
    }
    if (warps[warp].arrived == 0) return;
    if (warps[warp].arrived < kWarpSize) {
      fault = "only part of a warp reached a warp-wide instruction";
      return;
    }
    warps[warp].instruction(warps[warp].operands);
    warps[warp].arrived = 0;
    for (unsigned lane : lanes) members[lane].state = State::kReady;
  }
}

void run_block() {
  const auto begin = fibers.begin(), end = begin + grid->threads.x;
  std::memset(shared_memory(), kGarbage, grid->shared_bytes);
  std::for_each(begin, end, [](Fiber& fiber) {
    fiber.awaited_previous_grid = !grid->starts_early;
    fiber.unpublished_copies = fiber.unfenced_registers = false;
  });
  while (true) {
    std::for_each(begin, end, [](Fiber& fiber) { fiber.state = State::kReady; });
    for (unsigned warp : arrange(warps.size())) {
      if (!fault) run_warp(warp);
    }
    const auto done = std::count_if(begin, end, [](Fiber& f) { return f.state == State::kDone; });
    if (fault || done == end - begin) return;
    if (done > 0) {
      fault = "only part of a block reached a barrier";
      return;
    }
  }
}

}  // namespace

Outcome run(const Grid& launched, const std::function<void()>& thread) {
  if (launched.threads.x % kWarpSize || launched.threads.y * launched.threads.z != 1 ||
      launched.blocks.z != 1) {
    return {"the emulator runs rows of whole warps, in grids of two dimensions", 0};
  }
  grid = &launched;
  kernel = &thread;
  fault = nullptr;
  shuffler.seed(launched.blocks.x);
  position.block_size = launched.threads;
  position.grid_size = launched.blocks;
  fibers.resize(std::max<size_t>(fibers.size(), launched.threads.x));
  warps.assign(launched.threads.x / kWarpSize, {});

  int64_t conflicts = 0;
  const size_t blocks = size_t{launched.blocks.x} * launched.blocks.y;
  for (unsigned block : arrange(blocks - launched.skipped_blocks)) {
    block += launched.skipped_blocks;
    position.block = {block % launched.blocks.x, block / launched.blocks.x, 0};
    run_block();
    conflicts += banks.take_conflicts();
    if (fault) {
      fibers.clear();  // they stopped in the middle of the kernel
      return {fault, conflicts};
    }
  }
  return {"", conflicts};
}

void fail(const char* reason) {
  fault = reason;
  jump(scheduler);
}

bool is_omitted(Line line) {
  if (grid->omitted.empty()) return false;
  const char* folder_end = std::strrchr(line.file, '/');
  return grid->omitted ==
         (folder_end ? folder_end + 1 : line.file) + (":" + std::to_string(line.number));
}

void block_barrier() { suspend(State::kAtBlockBarrier); }

void warp_barrier() {
  warp_collective([](void* const*) {}, nullptr);
}

void warp_collective(Instruction instruction, void* operands) {
  Warp& warp = warps[position.thread.x / kWarpSize];
  if (warp.arrived++ && warp.instruction != instruction) {
    fail("the lanes of a warp reached different warp-wide instructions");
  }
  warp.instruction = instruction;
  warp.operands[position.thread.x % kWarpSize] = operands;
  suspend(State::kAtWarpCollective);
}

uint8_t* shared_memory() { return shared_arena + kSharedGuardBytes; }

bool is_shared(const void* address) {
  return reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(shared_arena) <
         sizeof shared_arena;
}

void access(const void* address, size_t bytes, const void* site) {
  if (reinterpret_cast<uintptr_t>(address) & (bytes - 1)) fail("misaligned address");
  if (!is_shared(address)) {
    if (!current().awaited_previous_grid) fail("global memory was used before the previous kernel");
    return;
  }
  const ptrdiff_t offset = static_cast<const uint8_t*>(address) - shared_memory();
  if (offset < 0 || offset + bytes > grid->shared_bytes) fail("shared memory overrun");
  if (grid->count_conflicts && site) banks.record(site, position.thread.x, offset, bytes);
}

ThreadState& thread_state() { return current(); }

}  // namespace simt

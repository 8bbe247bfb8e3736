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
#include "mbarriers.h"

namespace simt {

Position position;
thread_local std::vector<Span> constants;

namespace {

constexpr size_t kStackBytes = 64 << 10;
// An address up to this far outside shared memory is taken for an overrun of it.
constexpr size_t kSharedGuardBytes = 256 << 10;

constexpr unsigned kLargestCluster = 8, kBlockBarriers = 16;

enum class State { kReady, kAtWarpCollective, kWaiting, kDone };

// swapcontext makes a system call on each switch, so a ucontext only starts a fiber.
using Resumption = void* [5];

struct Fiber : ThreadState {
  std::unique_ptr<char[]> stack{new char[kStackBytes]};
  Resumption resumption;
  bool started = false;
  State state;
  const uint64_t* awaited;
  uint64_t seen;
};

struct Warp {
  Instruction instruction;
  void* operands[kWarpSize];
  int arrived;
};

struct Meeting {
  unsigned arrived;
  uint64_t rounds;
};

struct Block {
  Meeting barriers[kBlockBarriers];
  bool started;
  unsigned running;  // threads
};

using Arena = uint8_t[2 * kSharedGuardBytes + kLargestSharedBytes];
alignas(1024) Arena arenas[kLargestCluster];

// Those of the running cluster, block after block.
std::vector<Fiber> fibers;
std::vector<Warp> warps;
std::vector<Block> blocks;
Meeting cluster_meeting;
size_t first_block;
unsigned rank;  // of the running thread's block

Resumption scheduler;
const Grid* grid;
const std::function<void()>* kernel;
const char* fault;
bool yielded;  // the warps are to start again from the first of the order
BankAudit banks;
std::mt19937 shuffler;

unsigned in_cluster() { return rank * grid->threads.x + position.thread.x; }
Fiber& current() { return fibers[in_cluster()]; }

[[gnu::noinline, noreturn]] void jump(Resumption to) { __builtin_longjmp(to, 1); }

[[gnu::noinline]] void suspend(State state) {
  current().state = state;
  if (!__builtin_setjmp(current().resumption)) jump(scheduler);
}

void fiber_main() {
  while (true) {
    (*kernel)();
    if (!current().copies.empty() || current().handed_over_copies) {
      fail("a thread ended with a cp.async that it never waited for");
    }
    if (!current().wgmmas.empty()) fail("a thread ended with a wgmma that it never waited for");
    --blocks[rank].running;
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
  position.thread = {thread % grid->threads.x, 0, 0};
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

bool can_run(const Fiber& fiber) {
  return fiber.state == State::kReady ||
         (fiber.state == State::kWaiting && *fiber.awaited != fiber.seen);
}

// Each of these two runs its threads until none can go on, and returns whether any did.
bool run_warp(unsigned warp) {
  Fiber* const members = &fibers[warp * kWarpSize];
  if (std::none_of(members, members + kWarpSize, can_run)) return false;
  const std::vector<unsigned> lanes = arrange(kWarpSize);
  while (true) {
    for (unsigned lane : lanes) {
      if (can_run(members[lane])) resume(warp * kWarpSize + lane);
      if (fault || yielded) return true;
    }
    if (warps[warp].arrived < kWarpSize) return true;
    warps[warp].instruction(warps[warp].operands);
    warps[warp].arrived = 0;
    for (unsigned lane : lanes) members[lane].state = State::kReady;
  }
}

bool run_block() {
  const size_t block = first_block + rank;
  position.block = {unsigned(block % grid->blocks.x), unsigned(block / grid->blocks.x), 0};
  blocks[rank].started = true;
  const unsigned count = grid->threads.x / kWarpSize;
  for (bool ran = false;; ran = true) {
    bool went_on = false;
    for (unsigned warp : arrange(count)) {
      if (!fault && !yielded) went_on |= run_warp(rank * count + warp);
    }
    yielded = false;
    if (!went_on) return ran;
  }
}

const char* why_stuck() {
  for (size_t warp = 0; warp < warps.size(); ++warp) {
    if (warps[warp].arrived) return "deadlock: only part of a warp reached a warp-wide instruction";
  }
  return "deadlock: threads wait at a barrier that nothing will complete";
}

void run_cluster() {
  const auto begin = fibers.begin(), end = begin + grid->cluster * grid->threads.x;
  std::for_each(begin, end, [](Fiber& fiber) {
    fiber.state = State::kReady;
    fiber.awaited_previous_grid = !grid->starts_early;
    fiber.unfenced_registers = false;
    fiber.unfenced_reads = fiber.unfenced_reads_of_others = {};
  });
  blocks.assign(grid->cluster, {{}, false, grid->threads.x});
  cluster_meeting = {};
  for (rank = 0; rank < grid->cluster; ++rank) {
    std::memset(shared_memory(), kGarbage, grid->shared_bytes);
  }
  for (bool went_on = true; went_on && !fault;) {
    went_on = false;
    for (unsigned next : arrange(grid->cluster)) {
      rank = next;
      went_on |= run_block();
    }
  }
  const bool copies_in_flight = forget_mbarriers();
  if (fault) return;
  if (std::any_of(begin, end, [](Fiber& fiber) { return fiber.state != State::kDone; })) {
    fault = why_stuck();
  } else if (copies_in_flight) {
    fault = "a block ended with a bulk copy that it never waited for";
  } else if (std::none_of(begin, end, [](Fiber& fiber) { return fiber.awaited_previous_grid; })) {
    // The next kernel could then start before the previous one has ended.
    fault = "a block never waited for the previous kernel";
  }
}

void meet(Meeting& meeting, unsigned threads) {
  if (++meeting.arrived < threads) return wait_for_change(meeting.rounds);
  meeting.arrived = 0;
  ++meeting.rounds;
  // The last to come must not always be the first to leave.
  current().awaited = &meeting.rounds;
  current().seen = meeting.rounds - 1;
  yielded = true;
  suspend(State::kWaiting);
}

bool is_constant(const void* address, size_t bytes) {
  return std::any_of(constants.begin(), constants.end(), [&](const Span& span) {
    const size_t offset = uintptr_t(address) - uintptr_t(span.start);
    return offset < span.bytes && offset + bytes <= span.bytes;
  });
}

}  // namespace

Outcome run(const Grid& launched, const std::function<void()>& thread) {
  if (launched.threads.x % kWarpSize || launched.threads.y * launched.threads.z != 1 ||
      launched.blocks.z != 1) {
    return {"the emulator runs rows of whole warps, in grids of two dimensions", 0};
  }
  if (launched.cluster > kLargestCluster || launched.blocks.x % launched.cluster) {
    return {"invalid cluster size", 0};
  }
  grid = &launched;
  kernel = &thread;
  fault = nullptr;
  shuffler.seed(launched.blocks.x);
  position.block_size = launched.threads;
  position.grid_size = launched.blocks;
  const size_t threads = launched.cluster * launched.threads.x;
  fibers.resize(std::max(fibers.size(), threads));
  warps.assign(threads / kWarpSize, {});

  int64_t conflicts = 0;
  const size_t count = size_t{launched.blocks.x} * launched.blocks.y - launched.skipped_blocks;
  for (unsigned cluster : arrange(count / launched.cluster)) {
    first_block = launched.skipped_blocks + size_t{cluster} * launched.cluster;
    run_cluster();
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

void block_barrier(int number, unsigned threads) {
  if (threads % kWarpSize) fail("a barrier for part of a warp");
  meet(blocks[rank].barriers[number], threads);
}

void cluster_barrier() { meet(cluster_meeting, grid->cluster * grid->threads.x); }

void wait_for_change(const uint64_t& counter) {
  current().awaited = &counter;
  current().seen = counter;
  suspend(State::kWaiting);
}

void warp_barrier() {
  warp_collective([](void* const*) {}, nullptr);
}

void warp_collective(Instruction instruction, void* operands) {
  Warp& warp = warps[in_cluster() / kWarpSize];
  if (warp.arrived++ && warp.instruction != instruction) {
    fail("the lanes of a warp reached different warp-wide instructions");
  }
  warp.instruction = instruction;
  warp.operands[position.thread.x % kWarpSize] = operands;
  suspend(State::kAtWarpCollective);
}

uint8_t* shared_memory() { return arenas[rank] + kSharedGuardBytes; }

bool is_shared(const void* address) {
  return uintptr_t(address) - uintptr_t(arenas) < sizeof arenas;
}

void* in_block(const void* own, unsigned other) {
  if (other >= grid->cluster) fail("the cluster has no block of that rank");
  if (!blocks[other].started || blocks[other].running == 0) {
    fail("the shared memory of a block was used while that block was not running");
  }
  return arenas[other] + (static_cast<const uint8_t*>(own) - arenas[rank]);
}

void check_range(const void* address, size_t bytes, Access kind) {
  if (is_shared(address)) {
    const ptrdiff_t offset = static_cast<const uint8_t*>(address) - shared_memory();
    if (offset < 0 || offset + bytes > grid->shared_bytes) fail("shared memory overrun");
  } else if (!current().awaited_previous_grid) {
    if (kind == Access::kWrite) fail("global memory was written before the previous kernel ended");
    if (!is_constant(address, bytes)) {
      fail("global memory was read before the previous kernel ended");
    }
  }
}

void access(const void* address, size_t bytes, Access kind, const void* site) {
  if (uintptr_t(address) & (bytes - 1)) fail("misaligned address");
  check_range(address, bytes, kind);
  if (!is_shared(address)) return;
  const size_t offset = static_cast<const uint8_t*>(address) - shared_memory();
  if (kind == Access::kRead) current().unfenced_reads[offset / kLineBytes] = true;
  if (grid->count_conflicts && site) banks.record(site, in_cluster(), offset, bytes);
}

ThreadState& thread_state() { return current(); }

SharedLines unfenced_reads_of_warp() {
  const Fiber* const members = &fibers[in_cluster() / kWarpSize * kWarpSize];
  SharedLines lines;
  for (int lane = 0; lane < kWarpSize; ++lane) lines |= members[lane].unfenced_reads;
  return lines;
}

}  // namespace simt

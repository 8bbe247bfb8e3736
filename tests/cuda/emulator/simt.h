// Runs a CUDA grid on the host: one cluster of blocks at a time, one fiber a thread.
//
// A thread runs until it must wait for others, a warp until all of it waits, and a block likewise.
// Threads therefore drift as far apart as the kernel's synchronization allows, and a missing
// barrier gives a wrong result in at least one of the orders. When none can go on, that is a fault.
#pragma once

#include <bitset>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <utility>
#include <vector>

namespace simt {

constexpr int kWarpSize = 32;
constexpr uint8_t kGarbage = 0xFF;  // a NaN in each float type

struct Dimensions {
  unsigned x, y, z;
  constexpr Dimensions(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

struct Position {
  Dimensions thread, block, block_size, grid_size;
};
extern Position position;

enum class Order { kForward, kReverse, kShuffled };

struct Span {
  const void* start;
  size_t bytes;
};

// What the caller of the library has promised that no earlier kernel writes.
extern thread_local std::vector<Span> constants;

struct Grid {
  Dimensions blocks, threads;
  unsigned cluster;  // its blocks, along x
  size_t shared_bytes;
  Order order;
  bool starts_early;      // then until a thread has waited, it may only read constants
  bool count_conflicts;   // slow
  size_t skipped_blocks;  // from the start
  std::string omitted;    // FILE:LINE of a barrier, wait or fence that is to do nothing
};

struct Outcome {
  std::string fault;  // empty if there was none
  int64_t bank_conflicts;
};

Outcome run(const Grid& grid, const std::function<void()>& thread);

// The rest is called by the threads of a running grid.

// Abandons the grid. The caller's destructors do not run.
[[noreturn]] void fail(const char* reason);

// As a default argument, where the caller is.
struct Line {
  const char* file;
  int number;
  Line(const char* file = __builtin_FILE(), int number = __builtin_LINE())
      : file(file), number(number) {}
};
bool is_omitted(Line line);

void block_barrier(int number, unsigned threads);
void cluster_barrier();
void warp_barrier();

// Lets other threads run until the counter is no longer what it is now.
void wait_for_change(const uint64_t& counter);

// Waits for the whole warp, then calls `instruction` once with each lane's operands.
using Instruction = void (*)(void* const operands[kWarpSize]);
void warp_collective(Instruction instruction, void* operands);

// Each block finds it full of kGarbage.
uint8_t* shared_memory();
bool is_shared(const void* address);

// The same place in the shared memory of another block of the cluster, which must be running.
void* in_block(const void* own, unsigned rank);

enum class Access { kRead, kWrite };

// Checks an access: its alignment, and its bounds if it is to shared memory. The lanes of a warp
// that come here from one `site` for the nth time count as one instruction, for bank conflicts.
void access(const void* address, size_t bytes, Access kind, const void* site);

// The same for a run of any length and alignment.
void check_range(const void* address, size_t bytes, Access kind);

// Asynchronous instructions, in the groups that they were committed in. Each completes as late as
// the hardware might: only when it is waited for.
class AsyncQueue {
 public:
  void start(std::function<void()> complete) { pending_.push_back({std::move(complete), groups_}); }
  void commit() { ++groups_; }
  bool empty() const { return pending_.empty(); }

  void wait(size_t pending_groups) {
    auto next = pending_.begin();
    for (; next != pending_.end() && next->group + pending_groups < groups_; ++next)
      next->complete();
    pending_.erase(pending_.begin(), next);
  }

  // For when something else will tell that they are complete.
  std::function<void()> hand_over() {
    return [operations = std::exchange(pending_, {})] {
      for (const Operation& operation : operations) operation.complete();
    };
  }

 private:
  struct Operation {
    std::function<void()> complete;
    size_t group;
  };
  std::vector<Operation> pending_;
  size_t groups_ = 0;
};

// A bit for each line of a block's shared memory.
constexpr size_t kLargestSharedBytes = 256 << 10, kLineBytes = 128;
using SharedLines = std::bitset<kLargestSharedBytes / kLineBytes>;

struct ThreadState {
  AsyncQueue copies, wgmmas;
  bool awaited_previous_grid;
  bool handed_over_copies;  // and has not waited for them since
  bool unfenced_registers;  // which would make a wgmma undefined
  // Loads that no proxy fence has followed. The second are those of the warps that completed the
  // mbarrier which this thread last waited for.
  SharedLines unfenced_reads, unfenced_reads_of_others;
};
ThreadState& thread_state();
SharedLines unfenced_reads_of_warp();

}  // namespace simt

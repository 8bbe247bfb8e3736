// Runs a CUDA grid on the host: one block at a time, one fiber a thread.
//
// A thread runs until it must wait for others, and a warp runs until all of it waits at a block
// barrier. Threads therefore drift as far apart as the kernel's synchronization allows, and a
// missing barrier gives a wrong result in at least one of the orders.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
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

struct Grid {
  Dimensions blocks, threads;
  size_t shared_bytes;
  Order order;
  bool starts_early;      // then no thread may touch global memory until it has waited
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

void block_barrier();
void warp_barrier();

// Waits for the whole warp, then calls `instruction` once with each lane's operands.
using Instruction = void (*)(void* const operands[kWarpSize]);
void warp_collective(Instruction instruction, void* operands);

// Each block finds it full of kGarbage.
uint8_t* shared_memory();
bool is_shared(const void* address);

// Checks an access: its alignment, and its bounds if it is to shared memory. The lanes of a warp
// that come here from one `site` for the nth time count as one instruction, for bank conflicts.
void access(const void* address, size_t bytes, const void* site);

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

 private:
  struct Operation {
    std::function<void()> complete;
    size_t group;
  };
  std::vector<Operation> pending_;
  size_t groups_ = 0;
};

struct ThreadState {
  AsyncQueue copies, wgmmas;
  bool awaited_previous_grid;
  bool unpublished_copies, unfenced_registers;  // either would make a wgmma undefined
};
ThreadState& thread_state();

}  // namespace simt

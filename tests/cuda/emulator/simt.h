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

namespace simt {

constexpr int kWarpSize = 32;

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
  bool starts_early;     // then no thread may touch global memory before await_previous_grid()
  bool count_conflicts;  // slow
};

struct Outcome {
  std::string fault;  // empty if there was none
  int64_t bank_conflicts;
};

Outcome run(const Grid& grid, const std::function<void()>& thread);

// The rest is called by the threads of a running grid.

// Abandons the grid. The caller's destructors do not run.
[[noreturn]] void fail(const char* reason);

void block_barrier();
void warp_barrier();

// Waits for the whole warp, then calls `instruction` once with each lane's operands.
using Instruction = void (*)(void* const operands[kWarpSize]);
void warp_collective(Instruction instruction, void* operands);

// Uninitialized: every byte is 0xFF, which is a NaN in each float type.
uint8_t* shared_memory();
bool is_shared(const void* address);

// Checks an access: its alignment, and its bounds if it is to shared memory. The lanes of a warp
// that come here from one `site` for the nth time count as one instruction, for bank conflicts.
void access(const void* address, size_t bytes, const void* site);

// The destination is garbage from the start of a copy until its wait. A null source gives zeros.
void start_copy(void* destination, const void* source);
void commit_copies();
void wait_for_copies(size_t pending_groups);

void await_previous_grid();

}  // namespace simt

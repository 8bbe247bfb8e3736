#include "mbarriers.h"

#include <algorithm>
#include <map>
#include <vector>

#include "simt.h"

namespace simt {
namespace {

constexpr int64_t kMostBytes = (1 << 20) - 1;

struct Copy {
  std::function<void()> land;
  int64_t bytes;
  int arrivals;
};

struct Mbarrier {
  int arrivals, missing;
  const ThreadState* unpublished_by;
  int64_t bytes = 0;  // expected, and not yet come
  int parity = 0;     // of the current phase
  std::vector<Copy> copies = {};
  uint64_t events = 0;  // for the threads that wait
  // What the warps that arrived had read with no fence: in this phase, and in the one before.
  SharedLines unfenced = {}, unfenced_before = {};

  void count(int arrived, int64_t more_bytes) {
    missing -= arrived;
    bytes += more_bytes;
    ++events;
    if (missing < 0) fail("an mbarrier had more arrivals than its phase takes");
    if (std::abs(bytes) > kMostBytes) fail("an mbarrier's byte count is out of range");
    if (missing != 0 || bytes != 0) return;
    missing = arrivals;
    parity ^= 1;
    unfenced_before = std::exchange(unfenced, {});
  }

  void expect(Copy copy) {
    copies.push_back(std::move(copy));
    ++events;
  }
};

std::map<const void*, Mbarrier> mbarriers;

Mbarrier& find(const void* address) {
  const auto found = mbarriers.find(address);
  if (found == mbarriers.end()) fail("an mbarrier was used before it was initialized");
  return found->second;
}

}  // namespace

void initialize_mbarrier(const void* address, int arrivals) {
  if (!is_shared(address)) fail("an mbarrier must be in shared memory");
  access(address, sizeof(uint64_t), Access::kWrite, nullptr);
  mbarriers.insert_or_assign(address, Mbarrier{arrivals, arrivals, &thread_state()});
}

void fence_async_proxy() {
  thread_state().unfenced_reads.reset();
  thread_state().unfenced_reads_of_others.reset();
  for (auto& [address, mbarrier] : mbarriers) {
    if (mbarrier.unpublished_by == &thread_state()) mbarrier.unpublished_by = nullptr;
  }
}

void arrive(const void* address, int64_t expected_bytes) {
  Mbarrier& mbarrier = find(address);
  mbarrier.unfenced |= unfenced_reads_of_warp();
  mbarrier.count(1, expected_bytes);
}

void wait_for_phase(const void* address, int parity) {
  Mbarrier& mbarrier = find(address);
  while (mbarrier.parity == parity) {
    if (mbarrier.copies.empty()) {
      wait_for_change(mbarrier.events);
      continue;
    }
    // One at a time, so that a phase that expects too little ends with some still to come.
    const Copy copy = std::move(mbarrier.copies.front());
    mbarrier.copies.erase(mbarrier.copies.begin());
    copy.land();
    mbarrier.count(copy.arrivals, -copy.bytes);
  }
  thread_state().unfenced_reads_of_others = mbarrier.unfenced_before;
}

void complete_bytes_later(const void* address, int64_t bytes, std::function<void()> land) {
  Mbarrier& mbarrier = find(address);
  if (mbarrier.unpublished_by) fail("a bulk copy used an mbarrier with no proxy fence");
  mbarrier.expect({std::move(land), bytes, 0});
}

void arrive_later(const void* address, std::function<void()> land) {
  find(address).expect({std::move(land), 0, 1});
}

bool forget_mbarriers() {
  const bool in_flight = std::any_of(mbarriers.begin(), mbarriers.end(), [](const auto& entry) {
    return !entry.second.copies.empty();
  });
  mbarriers.clear();
  return in_flight;
}

}  // namespace simt

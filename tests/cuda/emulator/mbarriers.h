// mbarriers: their phases, arrivals and byte counts, and the copies that complete them.
//
// A copy lands as late as the hardware might: only once a thread waits on its barrier.
#pragma once

#include <cstdint>
#include <functional>

namespace simt {

void initialize_mbarrier(const void* address, int arrivals);

// Bulk copies may now use the barriers that the running thread initialized, and overwrite what it
// has read, or has learnt through a barrier that others read.
void fence_async_proxy();

void arrive(const void* address, int64_t expected_bytes);
void wait_for_phase(const void* address, int parity);

// `land` does the writing. The first then counts its bytes, and the second as an arrival.
void complete_bytes_later(const void* address, int64_t bytes, std::function<void()> land);
void arrive_later(const void* address, std::function<void()> land);

// At the end of a cluster. Returns whether any still had a copy in flight.
bool forget_mbarriers();

}  // namespace simt

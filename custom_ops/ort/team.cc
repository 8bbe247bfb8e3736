#include "team.h"

#include <algorithm>
#include <cstring>
#include <thread>

namespace onnxq::ort {
namespace {

constexpr auto kAcquire = std::memory_order_acquire;
constexpr auto kRelease = std::memory_order_release;
// A wait takes microseconds. After this many turns, the thread that is awaited has lost its core.
constexpr int kPatientTurns = 2000;

template <class Condition>
void wait_until(Condition is_met) {
  for (int turns = 0; !is_met(); turns += turns < kPatientTurns) {
    if (turns == kPatientTurns) std::this_thread::yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
  }
}

// Likewise, and meanwhile fetches the start of the thread's share of the coming weight.
template <class Job, class Condition>
void fetch_until(const Job& job, size_t member, Condition is_met) {
  bool has_more = job.coming != nullptr;
  for (int piece = 0; has_more && !is_met(); ++piece) {
    has_more = cpu::prefetch_share(job.coming->weight, job.coming->m, member % job.shares,
                                   job.shares, piece);
  }
  wait_until(is_met);
}

}  // namespace

void Team::work(const cpu::ThreadPool& pool, const std::function<void(Team&)>& lead) {
  struct Call {
    Team team;
    const std::function<void(Team&)>& lead;
    std::exception_ptr failure;
  } call{{}, lead, nullptr};
  const auto join = [](void* argument, size_t) {
    Call& call = *static_cast<Call*>(argument);
    const size_t member = call.team.members_++;
    if (member > 0) return call.team.help(member);
    try {
      call.lead(call.team);
    } catch (...) {
      call.failure = std::current_exception();
    }
    call.team.is_over_.store(true);
  };
  // A pool does not tell its size. Calls beyond it come after the end, and return at once.
  static const size_t cores = std::max(std::thread::hardware_concurrency(), 1u);
  pool.run(pool.context, cores, join, &call);
  if (call.failure) std::rethrow_exception(call.failure);
}

void Team::run(void* context, size_t count, Task task, void* argument) {
  Team& team = *static_cast<Team*>(context);
  const size_t shares = std::min<size_t>(team.members_, kMostShares);
  const Job job = {++team.jobs_, task, argument, count, shares, team.coming_};
  team.publish(job);
  team.take_part(job, 0);
  team.started_ += count;
  fetch_until(job, 0, [&] { return team.finished_.load(kAcquire) == team.started_; });
  if (team.has_failed_) std::rethrow_exception(team.failure_);
}

void Team::help(size_t member) {
  for (Job job{};;) {
    const uint64_t seen = 2 * job.number;
    fetch_until(job, member, [&] { return version_.load(kAcquire) != seen || is_over_; });
    if (is_over_) return;
    if (read_job(job)) take_part(job, member);
  }
}

void Team::publish(const Job& job) {
  uint64_t words[kJobWords];
  std::memcpy(words, &job, sizeof job);
  version_.store(2 * job.number - 1, kRelease);
  for (size_t i = 0; i < kJobWords; ++i) job_[i].store(words[i], kRelease);
  version_.store(2 * job.number, kRelease);
}

// False if the job was being written meanwhile.
bool Team::read_job(Job& job) const {
  uint64_t words[kJobWords];
  const uint64_t version = version_.load(kAcquire);
  for (size_t i = 0; i < kJobWords; ++i) words[i] = job_[i].load(kAcquire);
  if (version % 2 != 0 || version != version_.load(kAcquire)) return false;
  std::memcpy(&job, words, sizeof job);
  return true;
}

void Team::take_part(const Job& job, size_t member) {
  for (size_t i = 0; i < job.shares; ++i) {
    size_t task, done = 0;
    for (; claim(job, (member + i) % job.shares, task); ++done) {
      try {
        job.task(job.argument, task);
      } catch (...) {
        if (!has_failed_.exchange(true)) failure_ = std::current_exception();
      }
    }
    if (done > 0) finished_ += done;
  }
}

// A thread may come here long after its job has ended. It then finds every task claimed, or a later
// job's number.
bool Team::claim(const Job& job, size_t share, size_t& task) {
  const size_t first = job.count * share / job.shares, end = job.count * (share + 1) / job.shares;
  for (uint64_t found = claims_[share];;) {
    const uint64_t claims = std::max(found, job.number << 32);
    task = first + (claims - (job.number << 32));
    if (task >= end) return false;
    if (claims_[share].compare_exchange_weak(found, claims + 1)) return true;
  }
}

}  // namespace onnxq::ort

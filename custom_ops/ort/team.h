// The session's threads, held together for a series of kernels.
//
// ONNX Runtime's pool gathers its threads anew for each kernel, and they idle while the next is set
// up. A team stays in one parallel call throughout, and waiting threads fetch the next weight.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <exception>
#include <functional>

#include "../cpu/kernels.h"

namespace onnxq::ort {

class Team {
 public:
  // The first of the pool's threads to arrive calls `lead`. The others help it until it returns,
  // and nobody waits for a thread that has not begun, so any pool will do.
  static void work(const cpu::ThreadPool& pool, const std::function<void(Team&)>& lead);

  // For the leader's kernels.
  cpu::ThreadPool pool() { return {run, this}; }
  // The product whose weight to fetch after the next kernels, if any. It must outlive the team.
  void expect(const OnnxqQuantMatMul* product) { coming_ = product; }

 private:
  using Task = void (*)(void* argument, size_t i);

  // One parallel call. Its tasks are cut into consecutive shares, so that a thread reads memory in
  // order. A thread that is done with its own share takes from the others.
  struct Job {
    uint64_t number;
    Task task;
    void* argument;
    size_t count, shares;
    const OnnxqQuantMatMul* coming;
  };

  static constexpr size_t kMostShares = 16;

  static void run(void* team, size_t count, Task task, void* argument);
  void help(size_t member);
  void publish(const Job& job);
  bool read_job(Job& job) const;
  void take_part(const Job& job, size_t member);
  bool claim(const Job& job, size_t share, size_t& task);

  // What one thread writes while another reads it has a cache line to itself.
  template <class Value>
  struct alignas(128) Line : std::atomic<Value> {
    Line() : std::atomic<Value>(0) {}
  };

  // The latest job. The version is odd while it is being written, and twice its number after.
  static constexpr size_t kJobWords = sizeof(Job) / sizeof(uint64_t);
  alignas(128) std::atomic<uint64_t> version_{0};
  std::array<std::atomic<uint64_t>, kJobWords> job_{};

  // The low 32 bits count a share's claimed tasks, in the job whose number the high ones hold.
  std::array<Line<uint64_t>, kMostShares> claims_;
  Line<uint64_t> finished_;  // tasks, of all jobs
  Line<size_t> members_;
  Line<bool> is_over_, has_failed_;
  std::exception_ptr failure_;

  // Only the leader uses these.
  alignas(128) uint64_t jobs_ = 0, started_ = 0;
  const OnnxqQuantMatMul* coming_ = nullptr;
};

}  // namespace onnxq::ort

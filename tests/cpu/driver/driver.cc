// Runs the CPU kernels on request, so that Python can test builds that it cannot load.
//
// It first prints its instruction set. A request is then a command and two arguments, as 64-bit
// words, and perhaps some bytes; see remote.py.
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <thread>
#include <vector>

#include "../cpu/kernels.h"

namespace {

using onnxq::cpu::ThreadPool;
using Task = void (*)(void*, size_t);

enum Command : uint64_t {
  kUpload,
  kDownload,
  kFree,
  kGather,
  kRound,
  kQuantMatMul,
  kAttention,
  kGreedy,
  kExpertMatMul
};

void receive(void* data, size_t size) {
  if (fread(data, 1, size, stdin) != size) exit(0);
}

void send(const void* data, size_t size) {
  fwrite(data, 1, size, stdout);
  fflush(stdout);
}

const size_t kPage = sysconf(_SC_PAGESIZE);
size_t whole_pages(size_t size) { return (size + kPage - 1) / kPage * kPage; }

// The buffer ends at a page that faults, as a tensor may at the end of a mapped file.
char* allocate(size_t size) {
  void* pages = mmap(nullptr, whole_pages(size) + kPage, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  char* end = static_cast<char*>(pages) + whole_pages(size);
  if (pages == MAP_FAILED || mprotect(end, kPage, PROT_NONE) != 0) abort();
  return end - size;
}

void release(char* buffer, size_t size) {
  munmap(buffer + size - whole_pages(size), whole_pages(size) + kPage);
}

void run_in_order(void*, size_t count, Task task, void* argument) {
  for (size_t i = 0; i < count; ++i) task(argument, i);
}

// What a pool may do on a thread that waits: run part of another call.
void multiply_something_else() {
  constexpr int kSide = 64;
  const std::vector<uint8_t> codes(kSide * kSide / 2, 0x3C);
  const std::vector<float> values(kSide * kSide, -3.0f);
  std::vector<float> output(kSide * kSide);
  OnnxqQuantMatMul op{};
  op.weight = {sizeof op.weight, codes.data(), values.data(), nullptr, kSide, kSide, 4, 32,
               ONNXQ_FLOAT32};
  op.a = values.data();
  op.outputs[0] = output.data();
  op.widths[0] = kSide;
  op.type = ONNXQ_FLOAT32;
  for (const int m : {1, 5}) {
    op.m = m;
    onnxq::cpu::matmul(op, {run_in_order, nullptr});
  }
}

void run_unkindly(void* context, size_t count, Task task, void* argument) {
  multiply_something_else();
  std::atomic<int64_t> left{static_cast<int64_t>(count)};
  const auto work = [&] {
    for (int64_t i = --left; i >= 0; i = --left) task(argument, i);
  };
  std::vector<std::thread> threads(*static_cast<uint64_t*>(context) - 1);
  for (std::thread& thread : threads) thread = std::thread(work);
  work();
  for (std::thread& thread : threads) thread.join();
}

// One thread takes the tasks in order. More take them backwards, after a nested call.
template <class Op>
void run(void (*kernel)(const Op&, const ThreadPool&), uint64_t threads, size_t op_size) {
  Op op;
  if (op_size != sizeof op) abort();
  receive(&op, sizeof op);
  kernel(op, {threads > 1 ? run_unkindly : run_in_order, &threads});
}

}  // namespace

int main() {
  try {
    printf("%s\n", onnxq::cpu::instruction_set());
  } catch (const std::exception& error) {
    printf("%s\n", error.what());
    return 2;
  }
  fflush(stdout);
  for (;;) {
    uint64_t request[3];
    receive(request, sizeof request);
    const auto [command, argument, size] = request;
    char* buffer = reinterpret_cast<char*>(argument);
    if (command == kUpload) receive(buffer = allocate(size), size);
    if (command == kDownload) send(buffer, size);
    if (command == kFree) release(buffer, size);
    if (command == kGather) run(onnxq::cpu::gather, argument, size);
    if (command == kRound) run(onnxq::cpu::quantize_dequantize, argument, size);
    if (command == kQuantMatMul) run(onnxq::cpu::matmul, argument, size);
    if (command == kAttention) run(onnxq::cpu::attention, argument, size);
    if (command == kGreedy) run(onnxq::cpu::greedy, argument, size);
    if (command == kExpertMatMul) run(onnxq::cpu::expert_matmul, argument, size);
    send(&buffer, sizeof buffer);
  }
}

// A node's attributes and one run's tensors, over the C API. Failures throw.
#pragma once

#include <initializer_list>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "../cpu/kernels.h"
#include "api.h"

namespace onnxq::ort {

using Shape = std::vector<int64_t>;

template <typename Object>
using Owned = std::unique_ptr<Object, Function<void(Object*)>>;

void throw_if_failed(const Api& api, OrtStatus* status);
int64_t element_count(const Shape& shape);

struct Tensor {
  const char* name;
  bool present = false;
  Enum type = kAnyType;
  Shape shape;
  const void* data = nullptr;
  bool varies = false;  // it is present, and not a constant of the graph

  // An absent tensor passes.
  void require_shape(const int64_t* expected, size_t rank) const;
  void require_shape(std::initializer_list<int64_t> expected) const {
    require_shape(expected.begin(), expected.size());
  }
  // The data, which must be float32 [size]; null if absent.
  const float* floats(int64_t size) const;
};

// Each of a node's inputs that is constant, and so stays where it is for the session's life. Asking
// ONNX Runtime for them allocates and misses the cache, which a small matmul would pay on every
// run.
using Constants = std::vector<std::optional<Tensor>>;

// An attribute of the wrong type is an error, never taken as absent.
class Attributes {
 public:
  Attributes(const Api& api, const OrtKernelInfo* info) : api_(api), info_(info) {}

  bool has(const char* name) const;
  // Without a fallback, the attribute is required.
  int64_t integer(const char* name, std::optional<int64_t> fallback = {}) const;
  int32_t small_integer(const char* name, std::optional<int32_t> fallback = {}) const;
  float real(const char* name, float fallback) const;
  std::vector<int64_t> integers(const char* name) const;
  // The position of the attribute's value among `values`; 0 if it is absent.
  int choice(const char* name, std::initializer_list<const char*> values) const;
  size_t input_count() const;
  size_t output_count() const;
  Constants constants() const;
  // Those of a Chain's link, whose names start with its number and a dot.
  Attributes of_link(size_t number, size_t output_count) const;

 private:
  bool succeeded(OrtStatus* status) const;
  void require_absent(const char* name, const char* type) const;

  const Api& api_;
  const OrtKernelInfo* info_;
  std::string prefix_;
  std::optional<size_t> output_count_;
};

class Run {
 public:
  Run(const Api& api, OrtKernelContext* context, const Constants& constants)
      : api(api), context(context), constants_(constants) {}
  virtual ~Run() = default;

  bool is_constant(size_t index) const { return index < constants_.size() && constants_[index]; }
  Tensor input(size_t index, const char* name) const;
  virtual Tensor optional_input(size_t index, const char* name) const;
  virtual void* output(size_t index, const Shape& shape);
  // Where the outputs live, or the first input if ONNX Runtime has made none.
  const OrtMemoryInfo* memory() const;

  const Api& api;
  OrtKernelContext* const context;
  const cpu::ThreadPool* team = nullptr;  // in place of the session's pool

 private:
  const Constants& constants_;
  OrtValue* last_output_ = nullptr;
};

}  // namespace onnxq::ort

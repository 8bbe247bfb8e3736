#include "node.h"

#include <algorithm>
#include <stdexcept>

#include "onnxq.h"

namespace onnxq::ort {
namespace {

[[noreturn]] void refuse(const char* name, const std::string& complaint) {
  throw std::invalid_argument(name + (" " + complaint));
}

std::string shape_text(const int64_t* sizes, size_t rank) {
  std::string text = "[";
  for (size_t i = 0; i < rank; ++i) text += (i ? ", " : "") + std::to_string(sizes[i]);
  return text + "]";
}

Tensor read_tensor(const Api& api, const OrtValue* value) {
  Tensor tensor{"", true, kAnyType, {}, nullptr};
  OrtTensorTypeAndShapeInfo* info;
  throw_if_failed(api, api.GetTensorTypeAndShape(value, &info));
  const Owned<OrtTensorTypeAndShapeInfo> owned(info, api.ReleaseTensorTypeAndShapeInfo);
  size_t rank;
  throw_if_failed(api, api.GetTensorElementType(info, &tensor.type));
  throw_if_failed(api, api.GetDimensionsCount(info, &rank));
  tensor.shape.resize(rank);
  if (rank > 0) throw_if_failed(api, api.GetDimensions(info, tensor.shape.data(), rank));
  void* data;
  throw_if_failed(api, api.GetTensorMutableData(const_cast<OrtValue*>(value), &data));
  tensor.data = data;
  return tensor;
}

}  // namespace

void throw_if_failed(const Api& api, OrtStatus* status) {
  if (!status) return;
  const Owned<OrtStatus> owned(status, api.ReleaseStatus);
  throw std::runtime_error(api.GetErrorMessage(status));
}

int64_t element_count(const Shape& shape) {
  uint64_t count = 1;  // unsigned, since the other sizes of an empty tensor may be anything
  for (const int64_t size : shape) count *= size;
  return count;
}

bool Attributes::succeeded(OrtStatus* status) const {
  return !Owned<OrtStatus>(status, api_.ReleaseStatus);
}

// The API gives the same failure for a missing attribute as for one of another type.
bool Attributes::has(const char* name) const {
  const std::string key = prefix_ + name;
  int64_t integer;
  float real;
  size_t size = 0;
  return succeeded(api_.KernelInfoGetAttribute_int64(info_, key.c_str(), &integer)) ||
         succeeded(api_.KernelInfoGetAttribute_float(info_, key.c_str(), &real)) ||
         succeeded(api_.KernelInfoGetAttribute_string(info_, key.c_str(), nullptr, &size)) ||
         succeeded(api_.KernelInfoGetAttributeArray_int64(info_, key.c_str(), nullptr, &size)) ||
         succeeded(api_.KernelInfoGetAttributeArray_float(info_, key.c_str(), nullptr, &size));
}

void Attributes::require_absent(const char* name, const char* type) const {
  if (has(name)) refuse(name, std::string("must be ") + type);
}

int64_t Attributes::integer(const char* name, std::optional<int64_t> fallback) const {
  const std::string key = prefix_ + name;
  int64_t value;
  if (succeeded(api_.KernelInfoGetAttribute_int64(info_, key.c_str(), &value))) return value;
  require_absent(name, "an integer");
  if (!fallback) refuse(name, "is a required attribute");
  return *fallback;
}

int32_t Attributes::small_integer(const char* name, std::optional<int32_t> fallback) const {
  const int64_t value = integer(name, fallback);
  if (value < INT32_MIN || value > INT32_MAX) refuse(name, "is out of range");
  return value;
}

float Attributes::real(const char* name, float fallback) const {
  const std::string key = prefix_ + name;
  float value;
  if (succeeded(api_.KernelInfoGetAttribute_float(info_, key.c_str(), &value))) return value;
  require_absent(name, "a float");
  return fallback;
}

std::vector<int64_t> Attributes::integers(const char* name) const {
  const std::string key = prefix_ + name;
  size_t size = 0;
  if (!succeeded(api_.KernelInfoGetAttributeArray_int64(info_, key.c_str(), nullptr, &size)) ||
      size == 0) {
    require_absent(name, "a list of integers");
    return {};
  }
  std::vector<int64_t> values(size);
  throw_if_failed(api_,
                  api_.KernelInfoGetAttributeArray_int64(info_, key.c_str(), values.data(), &size));
  return values;
}

int Attributes::choice(const char* name, std::initializer_list<const char*> values) const {
  const std::string key = prefix_ + name;
  size_t size = 0;  // counts the terminating zero
  if (!succeeded(api_.KernelInfoGetAttribute_string(info_, key.c_str(), nullptr, &size))) {
    require_absent(name, "a string");
    return 0;
  }
  std::string given(size, '\0');
  throw_if_failed(api_,
                  api_.KernelInfoGetAttribute_string(info_, key.c_str(), given.data(), &size));
  given.pop_back();
  const auto found = std::find(values.begin(), values.end(), given);
  if (found != values.end()) return found - values.begin();
  std::string known;
  for (const char* value : values) known += std::string(known.empty() ? "" : ", ") + value;
  refuse(name, "must be one of " + known);
}

Attributes Attributes::of_link(size_t number, size_t output_count) const {
  Attributes link = *this;
  link.prefix_ = std::to_string(number) + ".";
  link.output_count_ = output_count;
  return link;
}

size_t Attributes::input_count() const {
  size_t count;
  throw_if_failed(api_, api_.KernelInfo_GetInputCount(info_, &count));
  return count;
}

size_t Attributes::output_count() const {
  if (output_count_) return *output_count_;
  size_t count;
  throw_if_failed(api_, api_.KernelInfo_GetOutputCount(info_, &count));
  return count;
}

void Tensor::require_shape(const int64_t* expected, size_t rank) const {
  if (!present || std::equal(shape.begin(), shape.end(), expected, expected + rank)) return;
  refuse(name, "has the shape " + shape_text(shape.data(), shape.size()) + ", not " +
                   shape_text(expected, rank));
}

const float* Tensor::floats(int64_t size) const {
  if (present && type != ONNXQ_FLOAT32) refuse(name, "must be float32");
  require_shape({size});
  return static_cast<const float*>(data);
}

Constants Attributes::constants() const {
  Constants constants(input_count());
  for (size_t i = 0; i < constants.size(); ++i) {
    int is_constant = 0;
    const OrtValue* value = nullptr;
    // Some versions fail for an absent input, which is no constant either.
    const bool is_known =
        succeeded(api_.KernelInfoGetConstantInput_tensor(info_, i, &is_constant, &value));
    if (is_known && is_constant) constants[i] = read_tensor(api_, value);
  }
  return constants;
}

Tensor Run::optional_input(size_t index, const char* name) const {
  Tensor tensor{};
  if (is_constant(index)) {
    tensor = *constants_[index];
  } else if (index < constants_.size()) {
    const OrtValue* value = nullptr;
    throw_if_failed(api, api.KernelContext_GetInput(context, index, &value));
    if (value) tensor = read_tensor(api, value);
    tensor.varies = tensor.present;
  }
  tensor.name = name;
  return tensor;
}

Tensor Run::input(size_t index, const char* name) const {
  Tensor tensor = optional_input(index, name);
  if (!tensor.present) refuse(name, "is a required input");
  return tensor;
}

void* Run::output(size_t index, const Shape& shape) {
  throw_if_failed(
      api, api.KernelContext_GetOutput(context, index, shape.data(), shape.size(), &last_output_));
  if (!last_output_) refuse("an output", "has no name");
  void* data;
  throw_if_failed(api, api.GetTensorMutableData(last_output_, &data));
  return data;
}

const OrtMemoryInfo* Run::memory() const {
  const OrtValue* value = last_output_;
  if (!value) throw_if_failed(api, api.KernelContext_GetInput(context, 0, &value));
  const OrtMemoryInfo* memory;
  throw_if_failed(api, api.GetTensorMemoryInfo(value, &memory));
  return memory;
}

}  // namespace onnxq::ort

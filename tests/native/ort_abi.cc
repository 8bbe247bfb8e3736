// Compiles only if custom_ops/ort/api.h agrees with ONNX Runtime's own header.
#include <onnxruntime_c_api.h>

#include <type_traits>

#include "../../custom_ops/ort/api.h"
#include "onnxq.h"

namespace ours = onnxq::ort;

// A type as the ABI sees it: enumerations are their integers, and noexcept is nothing.
template <typename T, typename = void>
struct Plain {
  using type = T;
};
template <typename T>
using PlainType = typename Plain<T>::type;
template <typename T>
struct Plain<T, std::enable_if_t<std::is_enum_v<T>>> {
  using type = std::underlying_type_t<T>;
};
template <typename T>
struct Plain<T*> {
  using type = PlainType<T>*;
};
template <typename Result, typename... Arguments, bool quiet>
struct Plain<Result(Arguments...) noexcept(quiet)> {
  using type = PlainType<Result>(PlainType<Arguments>...);
};

#define SAME_TYPE(Ours, Theirs, name) \
  static_assert(std::is_same_v<decltype(ours::Ours::name), PlainType<decltype(Theirs::name)>>);
#define SAME_PLACE(Ours, Theirs, name) \
  static_assert(offsetof(ours::Ours, name) == offsetof(Theirs, name));
#define SAME_MEMBER(Ours, Theirs, name) SAME_TYPE(Ours, Theirs, name) SAME_PLACE(Ours, Theirs, name)

#define SAME_SLOT(slot, name, signature)                         \
  static_assert(offsetof(OrtApi, name) == slot * sizeof(void*)); \
  static_assert(offsetof(OrtApi, name) <= kLastSlotOfVersion18); \
  SAME_TYPE(Api, OrtApi, name)

static_assert(ours::kApiVersion == 18);
constexpr size_t kLastSlotOfVersion18 = offsetof(OrtApi, AddExternalInitializersFromFilesInMemory);
ONNXQ_ORT_FUNCTIONS(SAME_SLOT)

SAME_MEMBER(ApiBase, OrtApiBase, GetApi)
SAME_MEMBER(ApiBase, OrtApiBase, GetVersionString)

SAME_MEMBER(CustomOp, OrtCustomOp, version)
SAME_PLACE(CustomOp, OrtCustomOp, CreateKernel)
SAME_MEMBER(CustomOp, OrtCustomOp, GetName)
SAME_MEMBER(CustomOp, OrtCustomOp, GetExecutionProviderType)
SAME_MEMBER(CustomOp, OrtCustomOp, GetInputType)
SAME_MEMBER(CustomOp, OrtCustomOp, GetInputTypeCount)
SAME_MEMBER(CustomOp, OrtCustomOp, GetOutputType)
SAME_MEMBER(CustomOp, OrtCustomOp, GetOutputTypeCount)
SAME_PLACE(CustomOp, OrtCustomOp, KernelCompute)
SAME_MEMBER(CustomOp, OrtCustomOp, KernelDestroy)
SAME_MEMBER(CustomOp, OrtCustomOp, GetInputCharacteristic)
SAME_MEMBER(CustomOp, OrtCustomOp, GetOutputCharacteristic)
SAME_MEMBER(CustomOp, OrtCustomOp, GetInputMemoryType)
SAME_MEMBER(CustomOp, OrtCustomOp, GetVariadicInputMinArity)
SAME_MEMBER(CustomOp, OrtCustomOp, GetVariadicInputHomogeneity)
SAME_MEMBER(CustomOp, OrtCustomOp, GetVariadicOutputMinArity)
SAME_MEMBER(CustomOp, OrtCustomOp, GetVariadicOutputHomogeneity)
SAME_MEMBER(CustomOp, OrtCustomOp, CreateKernelV2)
SAME_MEMBER(CustomOp, OrtCustomOp, KernelComputeV2)
SAME_PLACE(CustomOp, OrtCustomOp, InferOutputShapeFn)
SAME_MEMBER(CustomOp, OrtCustomOp, GetStartVersion)
SAME_MEMBER(CustomOp, OrtCustomOp, GetEndVersion)
static_assert(sizeof(ours::CustomOp) == offsetof(OrtCustomOp, ReleaseAliasMap) + sizeof(void*));

constexpr bool same(long long a, long long b) { return a == b; }
static_assert(same(ours::kFail, ORT_FAIL));
static_assert(same(ours::kInvalidArgument, ORT_INVALID_ARGUMENT));
static_assert(same(ours::kAnyType, ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED));
static_assert(same(ours::kUint8, ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8));
static_assert(same(ours::kInt32, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32));
static_assert(same(ours::kInt64, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64));
static_assert(same(ours::kRequired, INPUT_OUTPUT_REQUIRED));
static_assert(same(ours::kOptional, INPUT_OUTPUT_OPTIONAL));
static_assert(same(ours::kVariadic, INPUT_OUTPUT_VARIADIC));
static_assert(same(ours::kDeviceMemory, OrtMemTypeDefault));
static_assert(same(ONNXQ_FLOAT32, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT));
static_assert(same(ONNXQ_FLOAT16, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16));
static_assert(same(ONNXQ_BFLOAT16, ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16));

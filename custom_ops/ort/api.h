// The few parts of ONNX Runtime's C ABI that the ops use. Its wheels ship no header.
//
// The ABI is a table of function pointers that only ever grows, so a slot's number and signature
// are fixed. tests/native/ort_abi.cc proves everything here against the official header.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

// Opaque, and global so that they are the same types as the official header's.
struct OrtAllocator;
struct OrtApi;
struct OrtCustomOp;
struct OrtCustomOpDomain;
struct OrtKernelContext;
struct OrtKernelInfo;
struct OrtMemoryInfo;
struct OrtSessionOptions;
struct OrtStatus;
struct OrtTensorTypeAndShapeInfo;
struct OrtValue;

namespace onnxq::ort {

constexpr uint32_t kApiVersion = 18;

// The official enumerations, as the integers that they are passed as.
using Enum = uint32_t;
constexpr Enum kFail = 1, kInvalidArgument = 2;
constexpr Enum kAnyType = 0, kUint8 = 2, kInt8 = 3, kInt32 = 6, kInt64 = 7, kBool = 9;
constexpr Enum kRequired = 0, kOptional = 1, kVariadic = 2;
constexpr int32_t kDeviceMemory = 0, kHostMemory = -2;

// clang-format off
#define ONNXQ_ORT_FUNCTIONS(X) \
  X(0, CreateStatus, OrtStatus*(Enum, const char*)) \
  X(2, GetErrorMessage, const char*(const OrtStatus*)) \
  X(26, CreateCustomOpDomain, OrtStatus*(const char*, OrtCustomOpDomain**)) \
  X(27, CustomOpDomain_Add, OrtStatus*(OrtCustomOpDomain*, const OrtCustomOp*)) \
  X(28, AddCustomOpDomain, OrtStatus*(OrtSessionOptions*, OrtCustomOpDomain*)) \
  X(51, GetTensorMutableData, OrtStatus*(OrtValue*, void**)) \
  X(60, GetTensorElementType, OrtStatus*(const OrtTensorTypeAndShapeInfo*, Enum*)) \
  X(61, GetDimensionsCount, OrtStatus*(const OrtTensorTypeAndShapeInfo*, size_t*)) \
  X(62, GetDimensions, OrtStatus*(const OrtTensorTypeAndShapeInfo*, int64_t*, size_t)) \
  X(65, GetTensorTypeAndShape, OrtStatus*(const OrtValue*, OrtTensorTypeAndShapeInfo**)) \
  X(76, AllocatorFree, OrtStatus*(OrtAllocator*, void*)) \
  X(85, KernelInfoGetAttribute_float, OrtStatus*(const OrtKernelInfo*, const char*, float*)) \
  X(86, KernelInfoGetAttribute_int64, OrtStatus*(const OrtKernelInfo*, const char*, int64_t*)) \
  X(87, KernelInfoGetAttribute_string, \
    OrtStatus*(const OrtKernelInfo*, const char*, char*, size_t*)) \
  X(90, KernelContext_GetInput, OrtStatus*(const OrtKernelContext*, size_t, const OrtValue**)) \
  X(91, KernelContext_GetOutput, \
    OrtStatus*(OrtKernelContext*, size_t, const int64_t*, size_t, OrtValue**)) \
  X(93, ReleaseStatus, void(OrtStatus*)) \
  X(99, ReleaseTensorTypeAndShapeInfo, void(OrtTensorTypeAndShapeInfo*)) \
  X(130, AddSessionConfigEntry, OrtStatus*(OrtSessionOptions*, const char*, const char*)) \
  X(132, ReleaseAllocator, void(OrtAllocator*)) \
  X(162, KernelInfoGetAttributeArray_float, \
    OrtStatus*(const OrtKernelInfo*, const char*, float*, size_t*)) \
  X(163, KernelInfoGetAttributeArray_int64, \
    OrtStatus*(const OrtKernelInfo*, const char*, int64_t*, size_t*)) \
  X(193, KernelContext_GetGPUComputeStream, OrtStatus*(const OrtKernelContext*, void**)) \
  X(194, GetTensorMemoryInfo, OrtStatus*(const OrtValue*, const OrtMemoryInfo**)) \
  X(230, KernelInfo_GetInputCount, OrtStatus*(const OrtKernelInfo*, size_t*)) \
  X(231, KernelInfo_GetOutputCount, OrtStatus*(const OrtKernelInfo*, size_t*)) \
  X(237, HasSessionConfigEntry, OrtStatus*(const OrtSessionOptions*, const char*, int*)) \
  X(249, KernelInfoGetConstantInput_tensor, \
    OrtStatus*(const OrtKernelInfo*, size_t, int*, const OrtValue**)) \
  X(253, KernelContext_GetAllocator, \
    OrtStatus*(const OrtKernelContext*, const OrtMemoryInfo*, OrtAllocator**)) \
  X(274, KernelContext_ParallelFor, \
    OrtStatus*(const OrtKernelContext*, void (*)(void*, size_t), size_t, size_t, void*)) \
  X(277, KernelContext_GetScratchBuffer, \
    OrtStatus*(const OrtKernelContext*, const OrtMemoryInfo*, size_t, void**))
// clang-format on

template <typename Signature>
using Function = Signature*;

// Our copy of the slots that we use.
struct Api {
#define ONNXQ_DECLARE(slot, name, signature) Function<signature> name;
  ONNXQ_ORT_FUNCTIONS(ONNXQ_DECLARE)
#undef ONNXQ_DECLARE

  explicit Api(const OrtApi* table) {
    const auto* slots = reinterpret_cast<const char*>(table);
#define ONNXQ_COPY(slot, name, signature) \
  std::memcpy(&name, slots + slot * sizeof name, sizeof name);
    ONNXQ_ORT_FUNCTIONS(ONNXQ_COPY)
#undef ONNXQ_COPY
  }
};

struct ApiBase {
  Function<const OrtApi*(uint32_t)> GetApi;
  Function<const char*()> GetVersionString;
};

// The members of OrtCustomOp at kApiVersion, in order. Those that we leave null have no signature.
struct CustomOp {
  uint32_t version;
  void* CreateKernel;
  Function<const char*(const OrtCustomOp*)> GetName;
  Function<const char*(const OrtCustomOp*)> GetExecutionProviderType;
  Function<Enum(const OrtCustomOp*, size_t)> GetInputType;
  Function<size_t(const OrtCustomOp*)> GetInputTypeCount;
  Function<Enum(const OrtCustomOp*, size_t)> GetOutputType;
  Function<size_t(const OrtCustomOp*)> GetOutputTypeCount;
  void* KernelCompute;
  Function<void(void*)> KernelDestroy;
  Function<Enum(const OrtCustomOp*, size_t)> GetInputCharacteristic;
  Function<Enum(const OrtCustomOp*, size_t)> GetOutputCharacteristic;
  Function<int32_t(const OrtCustomOp*, size_t)> GetInputMemoryType;
  Function<int(const OrtCustomOp*)> GetVariadicInputMinArity;
  Function<int(const OrtCustomOp*)> GetVariadicInputHomogeneity;
  Function<int(const OrtCustomOp*)> GetVariadicOutputMinArity;
  Function<int(const OrtCustomOp*)> GetVariadicOutputHomogeneity;
  Function<OrtStatus*(const OrtCustomOp*, const OrtApi*, const OrtKernelInfo*, void**)>
      CreateKernelV2;
  Function<OrtStatus*(void*, OrtKernelContext*)> KernelComputeV2;
  void* InferOutputShapeFn;
  Function<int(const OrtCustomOp*)> GetStartVersion;
  Function<int(const OrtCustomOp*)> GetEndVersion;
  void* aliasing_queries[4];
};

}  // namespace onnxq::ort

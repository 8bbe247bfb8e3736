// Registers each op once for each provider and element type, and type of cache.
#include <algorithm>
#include <map>
#include <mutex>
#include <stdexcept>

#include "providers.h"

namespace onnxq::ort {
namespace {

constexpr const char* kDomain = "ai.onnxq";
// Marks options that have the ops already: a second copy of them would fail the session.
constexpr const char* kRegisteredKey = "onnxq.registered";

struct Op {
  CustomOp callbacks;  // first, because ONNX Runtime hands its address back as the op
  const OpSchema* schema;
  const Provider* provider;
  OnnxqType type;
  Enum cache_type;
};

struct Kernel {
  Api api;
  const Op& op;
  Compute compute;
  Constants constants;
};

const Op& self(const OrtCustomOp* op) { return *reinterpret_cast<const Op*>(op); }

template <typename Work>
OrtStatus* status_of(const Api& api, const char* name, Work work) {
  const auto failure = [&](Enum code, const std::exception& error) {
    return api.CreateStatus(code, (std::string(name) + ": " + error.what()).c_str());
  };
  try {
    work();
    return nullptr;
  } catch (const std::invalid_argument& error) {
    return failure(kInvalidArgument, error);
  } catch (const std::exception& error) {
    return failure(kFail, error);
  }
}

OrtStatus* create_kernel(const OrtCustomOp* handle, const OrtApi* table, const OrtKernelInfo* info,
                         void** kernel) {
  const Api api(table);
  const Op& op = self(handle);
  return status_of(api, op.schema->name, [&] {
    const Attributes attributes(api, info);
    *kernel =
        new Kernel{api, op, op.schema->read_node(attributes, op.type), attributes.constants()};
  });
}

OrtStatus* compute(void* handle, OrtKernelContext* context) {
  const Kernel& kernel = *static_cast<const Kernel*>(handle);
  return status_of(kernel.api, kernel.op.schema->name, [&] {
    Run run(kernel.api, context, kernel.constants);
    kernel.compute(run, kernel.op.provider->execute);
  });
}

// Then its last output is variadic too. Only Chain is, which has no CUDA kernel.
bool is_variadic(const OpSchema& schema) { return schema.inputs.back().presence == kVariadic; }

CustomOp callbacks() {
  using Handle = const OrtCustomOp*;
  CustomOp c{};
  c.version = kApiVersion;
  c.GetName = [](Handle op) { return self(op).schema->name; };
  c.GetExecutionProviderType = [](Handle op) { return self(op).provider->name; };
  c.GetInputTypeCount = [](Handle op) { return self(op).schema->inputs.size(); };
  c.GetInputType = [](Handle op, size_t i) {
    return element_type(self(op).schema->inputs[i].element, self(op).type, self(op).cache_type);
  };
  c.GetInputCharacteristic = [](Handle op, size_t i) {
    return self(op).schema->inputs[i].presence;
  };
  c.GetInputMemoryType = [](Handle op, size_t i) { return self(op).schema->inputs[i].memory; };
  c.GetOutputTypeCount = [](Handle op) { return self(op).schema->outputs.size(); };
  c.GetOutputType = [](Handle op, size_t i) {
    return element_type(self(op).schema->outputs[i], self(op).type, self(op).cache_type);
  };
  c.GetOutputCharacteristic = [](Handle op, size_t i) {
    return i == 0 ? kRequired : is_variadic(*self(op).schema) ? kVariadic : kOptional;
  };
  c.GetVariadicInputMinArity = c.GetVariadicOutputMinArity = [](Handle) { return 0; };
  c.GetVariadicInputHomogeneity = [](Handle) { return 0; };
  c.GetVariadicOutputHomogeneity = [](Handle) { return 1; };
  c.GetStartVersion = [](Handle) { return 1; };
  c.GetEndVersion = [](Handle) { return 1; };
  c.CreateKernelV2 = create_kernel;
  c.KernelComputeV2 = compute;
  c.KernelDestroy = [](void* kernel) { delete static_cast<Kernel*>(kernel); };
  return c;
}

// ONNX Runtime takes the outputs' types from the first kernel whose inputs match, so each type of
// cache needs a kernel of its own.
std::vector<Enum> cache_types(const OpSchema& schema, OnnxqType type) {
  if (std::count(schema.outputs.begin(), schema.outputs.end(), Element::kCache) == 0) return {type};
  if (type == ONNXQ_FLOAT16) return {type, kInt8};
  return {type, ONNXQ_FLOAT16, kInt8};
}

std::vector<Op> list_ops() {
  std::vector<Op> ops;
  for (const OpSchema& schema : op_schemas()) {
    for (const Provider& provider : providers()) {
      if (is_variadic(schema) && &provider != &providers().front()) continue;
      for (const OnnxqType type : {ONNXQ_FLOAT32, ONNXQ_FLOAT16, ONNXQ_BFLOAT16}) {
        for (const Enum cache_type : cache_types(schema, type)) {
          ops.push_back({callbacks(), &schema, &provider, type, cache_type});
        }
      }
    }
  }
  return ops;
}

// A domain must outlive every session, so each copy of ONNX Runtime in the process gets one for
// good. The library is linked never to unload.
OrtCustomOpDomain* domain_for(const OrtApi* table) {
  static const auto& ops = *new std::vector<Op>(list_ops());
  static auto& domains = *new std::map<const OrtApi*, OrtCustomOpDomain*>;
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  if (domains.count(table) == 0) {
    const Api api(table);
    OrtCustomOpDomain* domain;
    throw_if_failed(api, api.CreateCustomOpDomain(kDomain, &domain));
    for (const Op& op : ops) {
      throw_if_failed(api,
                      api.CustomOpDomain_Add(domain, reinterpret_cast<const OrtCustomOp*>(&op)));
    }
    domains[table] = domain;
  }
  return domains[table];
}

OrtStatus* register_ops(OrtSessionOptions* options, const ApiBase& base) {
  const OrtApi* table = base.GetApi(kApiVersion);
  if (!table) {
    decltype(Api::CreateStatus) create_status;  // slot 0 of every version
    std::memcpy(&create_status, base.GetApi(1), sizeof create_status);
    return create_status(kFail, "onnxq needs ONNX Runtime 1.20 or later");
  }
  const Api api(table);
  return status_of(api, kDomain, [&] {
    int registered = 0;
    throw_if_failed(api, api.HasSessionConfigEntry(options, kRegisteredKey, &registered));
    if (registered) return;
    throw_if_failed(api, api.AddCustomOpDomain(options, domain_for(table)));
    throw_if_failed(api, api.AddSessionConfigEntry(options, kRegisteredKey, "1"));
  });
}

}  // namespace
}  // namespace onnxq::ort

extern "C" __attribute__((visibility("default"))) OrtStatus* RegisterCustomOps(
    OrtSessionOptions* options, const onnxq::ort::ApiBase* base) {
  return onnxq::ort::register_ops(options, *base);
}

// Runs a Chain: first every link describes its work, and then a team does all of it.
//
// A decoding step has the shapes and addresses of the last one, so it takes that step's
// descriptions. Between two kernels the caches are cold, and describing there costs a small model
// a twelfth of its step.
#include <algorithm>
#include <mutex>

#include "../common/layout.h"
#include "../entry/checks.h"
#include "chain.h"
#include "providers.h"
#include "team.h"

namespace onnxq::ort {
namespace {

constexpr size_t kCacheInput = 1;  // it has the type of all the links' caches
// A run whose buffers take more gains nothing from being kept.
constexpr size_t kMostKeptBytes = 4 << 20;

struct alignas(64) CacheLine {
  CacheLine() {}  // spares a vector of them its zeroing
  char bytes[64];
};

// One of the chain's own inputs or outputs.
struct Port {
  size_t index;
  Tensor tensor;
};

// The work of one run, which is also that of any other run with the same ports.
struct Program {
  std::vector<Description> calls;
  std::vector<Port> inputs, outputs;  // constants are left out
  std::vector<std::vector<CacheLine>> buffers;
  size_t buffer_bytes = 0;
  bool rests_on_contents = false;

  bool is_worth_keeping() const { return !rests_on_contents && buffer_bytes <= kMostKeptBytes; }

  // If the inputs are the same, this makes the run's outputs.
  bool suits(Run& run) const {
    const auto is_same_input = [&run](const Port& port) {
      const Tensor now = run.optional_input(port.index, ""), &then = port.tensor;
      return now.data == then.data && now.type == then.type && now.shape == then.shape;
    };
    const auto is_same_output = [&run](const Port& port) {
      return run.output(port.index, port.tensor.shape) == port.tensor.data;
    };
    return std::all_of(inputs.begin(), inputs.end(), is_same_input) &&
           std::all_of(outputs.begin(), outputs.end(), is_same_output);
  }
};

// The chain's own run, as each link in turn sees it. It fills a program.
class LinkRun : public Run {
 public:
  LinkRun(Run& outer, const Chain& chain, Program& program)
      : Run(outer), outer_(outer), chain_(chain), program_(program), buffers_(chain.buffers) {
    tensors_.reserve(chain.inputs + chain.values.size());
    for (size_t index = 0; index < static_cast<size_t>(chain.inputs); ++index) {
      tensors_.push_back(outer.optional_input(index, ""));
      if (!outer.is_constant(index)) program.inputs.push_back({index, tensors_.back()});
    }
    cache_type_ = outer.optional_input(kCacheInput, "cache").type;
    tensors_.resize(chain.inputs + chain.values.size());
  }

  void describe(const Link& link) {
    link_ = &link;
    link.compute(*this, [](const Description& description, const Run& run) {
      static_cast<const LinkRun&>(run).program_.calls.push_back(description);
    });
  }

  Tensor optional_input(size_t index, const char* name) const override {
    const int64_t number = index < link_->inputs.size() ? link_->inputs[index] : kAbsent;
    if (number == kAbsent) return {name, false, kAnyType, {}};
    Tensor tensor = tensors_[number];
    tensor.name = name;
    // For a node of its own, ONNX Runtime checks this.
    const Input& wanted = link_->schema->inputs[index];
    require(!tensor.present || wanted.element == Element::kChecked ||
                tensor.type == element_type(wanted.element, chain_.type, cache_type_),
            "an input of a link has the wrong type");
    // An op asks for host memory where it reads a value as it describes its work.
    if (tensor.present && wanted.memory == kHostMemory) program_.rests_on_contents = true;
    return tensor;
  }

  void* output(size_t index, const Shape& shape) override {
    require(index < link_->values, "a link has too few outputs");
    const Value& value = chain_.values[link_->first_value + index];
    const bool is_own = value.output == kAbsent;
    void* const data = is_own ? room(value.buffer, shape) : outer_.output(value.output, shape);
    const Tensor tensor = {"", true, chain_.type, shape, data, true};
    if (is_own) {
      tensors_[chain_.inputs + link_->first_value + index] = tensor;
    } else {
      program_.outputs.push_back({static_cast<size_t>(value.output), tensor});
    }
    return data;
  }

 private:
  struct Room {
    void* data = nullptr;
    size_t lines = 0;
  };

  // A buffer that is outgrown stays, since earlier calls point into it.
  void* room(size_t buffer, const Shape& shape) {
    const int64_t count = element_count(shape);
    check_size(count, 1);
    const size_t lines = ceil_div(count * type_bytes(chain_.type), sizeof(CacheLine));
    if (buffers_[buffer].lines < lines) {
      buffers_[buffer] = {program_.buffers.emplace_back(lines).data(), lines};
      program_.buffer_bytes += lines * sizeof(CacheLine);
    }
    return buffers_[buffer].data;
  }

  Run& outer_;
  const Chain& chain_;
  Program& program_;
  Enum cache_type_;
  const Link* link_ = nullptr;
  std::vector<Tensor> tensors_;  // one that went to the chain's outputs stays absent
  std::vector<Room> buffers_;
};

std::unique_ptr<Program> describe(const Chain& chain, Run& run) {
  auto program = std::make_unique<Program>();
  program->calls.reserve(chain.links.size());
  LinkRun link_run(run, chain, *program);
  for (const Link& link : chain.links) link_run.describe(link);
  return program;
}

void execute_calls(const std::vector<Description>& calls, const Run& run, Execute execute) {
  Team::work(threads_of(run), [&](Team& team) {
    const cpu::ThreadPool threads = team.pool();
    Run team_run(run);
    team_run.team = &threads;
    const auto is_matmul = [](const Description& call) {
      return std::holds_alternative<OnnxqQuantMatMul>(call);
    };
    for (auto call = calls.begin(); call != calls.end(); ++call) {
      const auto next = std::find_if(call + 1, calls.end(), is_matmul);
      team.expect(next == calls.end() ? nullptr : &std::get<OnnxqQuantMatMul>(*next));
      execute(*call, team_run);
    }
  });
}

// The latest program. A run takes it away, so one that overlaps makes its own, with its own
// buffers.
class Shelf {
 public:
  std::unique_ptr<Program> exchange(std::unique_ptr<Program> program) {
    const std::lock_guard lock(mutex_);
    program_.swap(program);
    return program;
  }

 private:
  std::mutex mutex_;
  std::unique_ptr<Program> program_;
};

}  // namespace

Compute chain_runner(Chain chain) {
  return [chain = std::move(chain), shelf = std::make_shared<Shelf>()](Run& run, Execute execute) {
    std::unique_ptr<Program> program = shelf->exchange(nullptr);
    if (!program || !program->suits(run)) program = describe(chain, run);
    execute_calls(program->calls, run, execute);
    if (program->is_worth_keeping()) shelf->exchange(std::move(program));
  };
}

}  // namespace onnxq::ort

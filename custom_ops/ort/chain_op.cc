// Chain: consecutive nodes of ours as one, which a team of threads runs without a pause.
#include <algorithm>
#include <string>

#include "../common/layout.h"
#include "../entry/checks.h"
#include "providers.h"
#include "team.h"
#include "weights.h"

namespace onnxq::ort {
namespace {

constexpr int64_t kAbsent = -1;
constexpr size_t kCacheInput = 1;  // it has the type of all the links' caches

// Where one of a link's outputs goes.
struct Value {
  int64_t output = kAbsent;  // of the chain
  size_t buffer = 0;         // otherwise; values that do not live at once may share it
};

// One of the nodes. Tensors are numbered: the chain's inputs, and then each link's outputs.
struct Link {
  const OpSchema* schema;
  Compute compute;
  std::vector<int64_t> inputs;
  size_t first_value, values;
  std::optional<OnnxqWeight> next_weight;  // of the next MatMul, if that is constant
};

struct Chain {
  OnnxqType type;
  int64_t inputs;
  std::vector<Link> links = {};
  std::vector<Value> values = {};
  size_t buffers = 0;
};

struct alignas(64) CacheLine {
  CacheLine() {}  // spares a vector of them its zeroing
  char bytes[64];
};

// The chain's own run, as each link in turn sees it.
class ChainRun : public Run {
 public:
  ChainRun(Run& outer, const Chain& chain, const cpu::ThreadPool& threads)
      : Run(outer),
        outer_(outer),
        chain_(chain),
        cache_type_(outer.optional_input(kCacheInput, "cache").type),
        tensors_(chain.values.size()),
        buffers_(chain.buffers) {
    team = &threads;
  }

  void run_links(Team& threads, Execute execute) {
    for (const Link& link : chain_.links) {
      link_ = &link;
      threads.expect(link.next_weight ? &*link.next_weight : nullptr, rows_);
      link.compute(*this, execute);
    }
  }

  Tensor optional_input(size_t index, const char* name) const override {
    const int64_t number = index < link_->inputs.size() ? link_->inputs[index] : kAbsent;
    if (number == kAbsent) return {name, false, kAnyType, {}};
    Tensor tensor = number < chain_.inputs ? outer_.optional_input(number, name)
                                           : tensors_[number - chain_.inputs];
    tensor.name = name;
    // For a node of its own, ONNX Runtime checks this.
    const Element element = link_->schema->inputs[index].element;
    require(!tensor.present || element == Element::kChecked ||
                tensor.type == element_type(element, chain_.type, cache_type_),
            "an input of a link has the wrong type");
    return tensor;
  }

  void* output(size_t index, const Shape& shape) override {
    require(index < link_->values, "a link has too few outputs");
    const Value& value = chain_.values[link_->first_value + index];
    if (value.output != kAbsent) return outer_.output(value.output, shape);
    const int64_t count = element_count(shape);
    check_size(count, 1);
    if (count > 0) rows_ = count / shape.back();
    std::vector<CacheLine>& buffer = buffers_[value.buffer];
    const size_t lines = ceil_div(count * type_bytes(chain_.type), sizeof(CacheLine));
    if (buffer.size() < lines) buffer = std::vector<CacheLine>(lines);
    tensors_[link_->first_value + index] = {"", true, chain_.type, shape, buffer.data(), true};
    return buffer.data();
  }

 private:
  Run& outer_;
  const Chain& chain_;
  const Enum cache_type_;
  const Link* link_ = nullptr;
  std::vector<Tensor> tensors_;  // one that went to the chain's outputs stays absent
  std::vector<std::vector<CacheLine>> buffers_;
  int64_t rows_ = 0;  // of the latest value, and so most likely of the next MatMul's A
};

const OpSchema& schema_of(const Attributes& link) {
  const std::initializer_list<const char*> names = {"Int4MatMul", "Int8MatMul", "QuantMatMul",
                                                    "Attention", "CrossAttention"};
  const std::string name = names.begin()[link.choice("op", names)];
  const auto is_named = [&](const OpSchema& schema) { return schema.name == name; };
  return *std::find_if(op_schemas().begin(), op_schemas().end(), is_named);
}

// It is only ever prefetched, so nothing rests on its sizes being true.
std::optional<OnnxqWeight> constant_weight(const Attributes& attributes, const Link& link,
                                           const Constants& constants) {
  if (!attributes.has("K")) return {};
  const auto constant = [&](size_t index) -> const Tensor* {
    const size_t number = index < link.inputs.size() ? link.inputs[index] : kAbsent;
    return number < constants.size() && constants[number] ? &*constants[number] : nullptr;
  };
  const Tensor *codes = constant(1), *scales = constant(2), *zeros = constant(3);
  if (!codes || !scales) return {};
  const int32_t own_bits = link.schema->name == std::string("Int4MatMul") ? 4 : 8;
  OnnxqWeight weight = read_weight(attributes, attributes.small_integer("bits", own_bits));
  weight.codes = static_cast<const uint8_t*>(codes->data);
  weight.scales = scales->data;
  weight.scale_type = scales->type == ONNXQ_FLOAT32 ? ONNXQ_FLOAT32 : ONNXQ_FLOAT16;
  weight.zeros = zeros ? static_cast<const uint8_t*>(zeros->data) : nullptr;
  return weight;
}

void read_link(const Attributes& attributes, const Constants& constants, Chain& chain) {
  const OpSchema& schema = schema_of(attributes);
  Link link = {&schema,
               schema.read_node(attributes, chain.type),
               attributes.integers("inputs"),
               chain.values.size(),
               attributes.output_count(),
               {}};
  require(link.inputs.size() <= schema.inputs.size(), "a link has too many inputs");
  require(link.values >= 1 && link.values <= schema.outputs.size(), "a link has too many outputs");
  const int64_t made = chain.inputs + chain.values.size();
  for (const int64_t number : link.inputs) {
    require(number >= kAbsent && number < made, "a link reads a tensor that is not yet made");
  }
  if (const auto weight = constant_weight(attributes, link, constants)) {
    for (auto before = chain.links.rbegin(); before != chain.links.rend(); ++before) {
      if (before->next_weight) break;
      before->next_weight = weight;
    }
  }
  chain.values.resize(chain.values.size() + link.values);
  chain.links.push_back(std::move(link));
}

// The chain's outputs are the last link's first, and then every present. The other values get a
// buffer until their last reader is done.
void place_values(Chain& chain, size_t output_count) {
  std::vector<size_t> last_reader(chain.values.size());
  for (size_t i = 0; i < chain.links.size(); ++i) {
    for (const int64_t number : chain.links[i].inputs) {
      if (number >= chain.inputs) last_reader[number - chain.inputs] = i;
    }
  }
  std::vector<size_t> busy_until;  // for each buffer, the last link that uses it
  size_t outputs = 1;
  for (size_t i = 0; i < chain.links.size(); ++i) {
    const Link& link = chain.links[i];
    for (size_t index = 0; index < link.values; ++index) {
      Value& value = chain.values[link.first_value + index];
      const size_t until = std::max(i, last_reader[link.first_value + index]);
      if (link.schema->outputs[index] == Element::kCache) {
        require(until == i, "a link reads another's present");
        value.output = outputs++;
      } else if (index == 0 && i + 1 == chain.links.size()) {
        value.output = 0;
      } else {
        const auto is_free = [i](size_t last) { return last < i; };
        value.buffer =
            std::find_if(busy_until.begin(), busy_until.end(), is_free) - busy_until.begin();
        busy_until.resize(std::max(busy_until.size(), value.buffer + 1));
        busy_until[value.buffer] = until;
      }
    }
  }
  require(!chain.links.empty() && outputs == output_count,
          "the node must have an output for its last link, and one for each present");
  chain.buffers = busy_until.size();
}

Compute read_chain(const Attributes& attributes, OnnxqType type) {
  const Constants constants = attributes.constants();
  Chain chain = {type, static_cast<int64_t>(constants.size())};
  for (const int64_t outputs : attributes.integers("output_counts")) {
    read_link(attributes.of_link(chain.links.size(), outputs), constants, chain);
  }
  place_values(chain, attributes.output_count());
  return [chain](Run& run, Execute execute) {
    Team::work(threads_of(run), [&](Team& team) {
      const cpu::ThreadPool threads = team.pool();
      ChainRun(run, chain, threads).run_links(team, execute);
    });
  };
}

}  // namespace

OpSchema chain_schema() {
  return {"Chain",
          {{Element::kT, kRequired}, {Element::kCache, kOptional}, {Element::kChecked, kVariadic}},
          {Element::kT, Element::kCache},
          read_chain};
}

}  // namespace onnxq::ort

// Chain: consecutive nodes of ours as one, which chain_run.cc runs without a pause.
#include <algorithm>
#include <string>

#include "../entry/checks.h"
#include "chain.h"

namespace onnxq::ort {
namespace {

const OpSchema& schema_of(const Attributes& link) {
  const std::initializer_list<const char*> names = {"Int4MatMul", "Int8MatMul", "QuantMatMul",
                                                    "Attention", "CrossAttention"};
  const std::string name = names.begin()[link.choice("op", names)];
  const auto is_named = [&](const OpSchema& schema) { return schema.name == name; };
  return *std::find_if(op_schemas().begin(), op_schemas().end(), is_named);
}

void read_link(const Attributes& attributes, Chain& chain) {
  const OpSchema& schema = schema_of(attributes);
  Link link = {&schema, schema.read_node(attributes, chain.type), attributes.integers("inputs"),
               chain.values.size(), attributes.output_count()};
  require(link.inputs.size() <= schema.inputs.size(), "a link has too many inputs");
  require(link.values >= 1 && link.values <= schema.outputs.size(), "a link has too many outputs");
  const int64_t made = chain.inputs + chain.values.size();
  for (const int64_t number : link.inputs) {
    require(number >= kAbsent && number < made, "a link reads a tensor that is not yet made");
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
  Chain chain = {type, static_cast<int64_t>(attributes.input_count())};
  for (const int64_t outputs : attributes.integers("output_counts")) {
    read_link(attributes.of_link(chain.links.size(), outputs), chain);
  }
  place_values(chain, attributes.output_count());
  return chain_runner(std::move(chain));
}

}  // namespace

OpSchema chain_schema() {
  return {"Chain",
          {{Element::kT, kRequired}, {Element::kCache, kOptional}, {Element::kChecked, kVariadic}},
          {Element::kT, Element::kCache},
          read_chain};
}

}  // namespace onnxq::ort

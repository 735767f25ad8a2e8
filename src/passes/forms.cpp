#include "passes/forms.hpp"

#include <algorithm>

#include "base/numeric.hpp"
#include "base/text.hpp"
#include "network/primitives/batch_norm.hpp"

namespace twinfuse::layers {
namespace {

using core::Gate;
using core::kNoNode;
using core::Network;
using core::NodeId;
using core::Topology;

// It takes a 1x1 convolution, and a training batch norm with a ReLU before that, whose bias gives the pivots.
bool suits_gram(const Network& network, const Topology& topology, NodeId norm) {
  const NodeId previous = topology.previous_norm(norm);
  const core::NormTail tail = topology.tail_of(norm);
  return previous != kNoNode && trains(network, previous) &&
         topology.only_relu(topology.sole_user(previous)) != kNoNode && tail.add != kNoNode &&
         tail.activation != kNoNode &&
         network.as<core::Conv>(topology.conv_before(norm))->window.is_pointwise();
}

// Mixed backends do without cuDNN's raw sums and f16 scale, which have a range, and one API alone without the
// forms that only our own kernels can run. An exchange has no place inside one op.
std::vector<int> form_options(const Network& network, const Topology& topology, NodeId norm,
                              const Settings& settings) {
  // A partner shares the norm's tail, and so its form.
  const NodeId partner = topology.tail_of(norm).partner;
  const bool own = trains(network, norm), other = partner == kNoNode ? own : trains(network, partner);
  const bool training = own && other, raw = training && !settings.mixed;
  std::vector<int> options;
  const auto offer = [&](Form form, bool suits) {
    if (suits) options.push_back(static_cast<int>(form));
  };
  offer(Form::kPlain, true);
  offer(Form::kRawSums, raw && core::is_16_bit(settings.dtype));
  offer(Form::kHalfScale, raw && settings.dtype == DType::kF16);
  offer(Form::kFolded, topology.next_norm(norm) != kNoNode);
  offer(Form::kNorm, training && !settings.synchronized);
  offer(Form::kEpilogue, !own && !other && topology.conv_before(norm) != kNoNode);
  offer(Form::kGram, training && settings.mixed && !settings.synchronized && settings.dtype != DType::kF32 &&
                         suits_gram(network, topology, norm));
  return options;
}

const char* words_for(Form form, bool training) {
  switch (form) {
    case Form::kPlain:
      return training ? "from centred statistics" : "from running statistics";
    case Form::kRawSums:
      return "from raw sums";
    case Form::kHalfScale:
      return "from raw sums with an f16 scale";
    case Form::kFolded:
      return "folded into the next convolution";
    case Form::kNorm:
      return "as one norm op";
    case Form::kEpilogue:
      return "inside its convolution";
    case Form::kGram:
      return "inside its convolution, from the Gram matrix of that one's input";
  }
  return "";
}

}  // namespace

Forms::Forms(const Network& network, const Topology& topology, const core::Block& block,
             const Settings& settings)
    : node_count_(block.end - block.first) {
  std::vector<Knob> masks;
  for (NodeId norm = block.first; norm < block.end; ++norm) {
    if (network.as<core::BatchNormalize>(norm) == nullptr || topology.is_partner(norm)) continue;
    const core::NormTail tail = topology.tail_of(norm);
    knobs_.push_back({.node = norm - block.first,
                      .options = form_options(network, topology, norm, settings),
                      .partner = tail.partner - block.first,
                      .next = topology.next_norm(norm) - block.first,
                      .partner_has_conv = topology.conv_before(tail.partner) != kNoNode});
    // cudnnFusedOps' packing serves its whole batch norm gradient, which has no place for an exchange.
    if (tail.add == kNoNode || topology.only_relu(tail.activation) == kNoNode || !settings.backward ||
        (settings.synchronized && trains(network, norm)))
      continue;
    masks.push_back({.node = tail.activation - block.first,
                     .options = {static_cast<int>(Gate::kBits), static_cast<int>(Gate::kLegacyWords)},
                     .norm = norm - block.first});
  }
  knobs_.insert(knobs_.end(), masks.begin(), masks.end());
  for (const Knob& knob : knobs_) values_.push_back(knob.options.front());
}

std::vector<core::NodeChoice> Forms::choices() const {
  std::vector<core::NodeChoice> all(node_count_);
  for (std::size_t i = 0; i < knobs_.size(); ++i) {
    const Knob& knob = knobs_[i];
    if (knob.norm >= 0) {  // A convolution writes only plain bits.
      if (!runs_in_convolution(all[knob.norm].form)) all[knob.node].mask = static_cast<Gate>(values_[i]);
      continue;
    }
    const Form form = all[knob.node].form = static_cast<Form>(values_[i]);
    if (knob.partner >= 0 && form != Form::kGram && (form != Form::kEpilogue || knob.partner_has_conv))
      all[knob.partner].form = form;
  }
  // The Gram form's input comes from a pivoted tail, and no convolution has both a prologue and an epilogue.
  for (const Knob& knob : knobs_) {
    const Form next = knob.next >= 0 ? all[knob.next].form : Form::kPlain;
    Form& form = all[knob.node].form;
    if (next == Form::kGram || (next == Form::kEpilogue && form == Form::kFolded)) form = Form::kPlain;
  }
  return all;
}

std::vector<Forms> Forms::variants(std::size_t knob) const {
  std::vector<Forms> result;
  for (const int option : knobs_[knob].options) {
    if (option == values_[knob]) continue;
    result.push_back(*this);
    result.back().values_[knob] = option;
  }
  return result;
}

bool Forms::set_values(const std::vector<int>& values) {
  const auto allowed = [](const Knob& knob, int value) {
    return std::ranges::count(knob.options, value) > 0;
  };
  if (!std::ranges::equal(knobs_, values, allowed)) return false;
  values_ = values;
  return true;
}

std::string Forms::describe(const Network& network, const core::Block& block,
                            const std::map<std::string, std::string>& notes) const {
  const std::vector<core::NodeChoice> chosen = choices();
  const auto name = [&](NodeId node) {
    return network.nodes()[node].name.empty() ? network.label(node) : network.nodes()[node].name;
  };
  std::string out;
  for (const Knob& knob : knobs_) {
    const NodeId node = block.first + knob.node;
    if (knob.norm >= 0) {
      if (chosen[knob.node].mask == Gate::kLegacyWords) out += "; the mask in cudnnFusedOps' packing";
      continue;
    }
    const auto note = notes.find(network.label(node));
    out += core::text(out.empty() ? "" : "; ", name(node), " ",
                      words_for(chosen[knob.node].form, trains(network, node)),
                      note == notes.end() ? "" : note->second);
    if (knob.partner < 0) continue;
    if (const auto other = notes.find(network.label(block.first + knob.partner)); other != notes.end())
      out += core::text("; ", name(block.first + knob.partner), other->second);
  }
  return out;
}

std::vector<Forms> plain_forms(const Network& network, const Settings& settings) {
  const Topology topology(network);
  std::vector<Forms> all;
  for (const core::Block& block : network.blocks()) all.emplace_back(network, topology, block, settings);
  return all;
}

}  // namespace twinfuse::layers

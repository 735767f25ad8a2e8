// The forms that a block's batch norms and masks may take. All compute the same.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "network/writer.hpp"

namespace twinfuse::layers {

using core::Form;
using core::Settings;

// One setting for each knob: first the norms, then the masks. Each knob's first option is the plain one.
// It holds for any block with the same nodes.
class Forms {
 public:
  Forms(const core::Network& network, const core::Topology& topology, const core::Block& block,
        const Settings& settings);

  std::size_t knob_count() const { return knobs_.size(); }
  // These forms with each other option of one knob.
  std::vector<Forms> variants(std::size_t knob) const;

  const std::vector<int>& values() const { return values_; }
  // Changes nothing, and returns false, unless each value is an option of its knob.
  bool set_values(const std::vector<int>& values);

  // One for each of the block's nodes.
  std::vector<core::NodeChoice> choices() const;
  // `notes` go after the norms whose paths they are keyed by.
  std::string describe(const core::Network& network, const core::Block& block,
                       const std::map<std::string, std::string>& notes = {}) const;

 private:
  // Nodes count from the block's first. The negative ones are absent.
  struct Knob {
    int node;
    std::vector<int> options;
    int norm = -1;     // For a mask: the norm whose op writes it.
    int partner = -1;  // For a norm: see NormTail, and Topology::next_norm.
    int next = -1;
    bool partner_has_conv = false;
  };

  std::size_t node_count_;
  std::vector<Knob> knobs_;
  std::vector<int> values_;
};

// One for each block.
std::vector<Forms> plain_forms(const core::Network& network, const Settings& settings);

}  // namespace twinfuse::layers

// Chooses among the forms and fusions by what their ops cost.
#pragma once

#include "compat/select/selector.hpp"
#include "passes/fusions.hpp"

namespace twinfuse::layers {

struct Chosen {
  std::vector<Forms> forms;   // For each block.
  std::vector<bool> fusions;  // The answers to fuse().
  // The fused ops that are not to be had, of the alternatives that lost. Both are empty without a search.
  std::vector<std::vector<CandidateReport>> rejected_forms = {}, rejected_fusions = {};
};

Chosen search(compat::Selector::Session& session, const compat::Policy& policy, const core::Network& network,
              const Shape& input, const Settings& settings, bool across_members);

// The ops of the program that a backend has to run.
std::vector<core::Op> backend_ops(const core::Program& program);

}  // namespace twinfuse::layers

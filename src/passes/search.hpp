// Chooses among the forms and fusions by what their ops cost.
#pragma once

#include <map>
#include <set>

#include "compat/select/selector.hpp"
#include "passes/fusions.hpp"

namespace twinfuse::layers {

// Names each place that one run of fuse() asks about. A place has the same name at every size.
class FusionNames {
 public:
  std::string next(const Fusion& fusion);

 private:
  std::map<std::string, int> counts_;
};

struct Chosen {
  std::vector<Forms> forms;            // For each block.
  std::set<std::string> fusions = {};  // The accepted ones, as FusionNames has them.
  // The fused ops that are not to be had, of the alternatives that lost. Both are empty without a search.
  std::vector<std::vector<CandidateReport>> rejected_forms = {};
  std::map<std::string, std::vector<CandidateReport>> rejected_fusions = {};
};

Chosen search(compat::Selector::Session& session, const compat::Policy& policy, const core::Network& network,
              const Shape& input, const Settings& settings, Reach reach);

// The ops of the program that a backend has to run.
std::vector<core::Op> backend_ops(const core::Program& program);

}  // namespace twinfuse::layers

#pragma once

#include "compat/select/selector.hpp"
#include "passes/lowering.hpp"

namespace twinfuse::layers {

struct ChosenSchedule {
  Schedule schedule;
  std::vector<CandidateReport> rejected = {};  // The fused ops of other schedules that are not to be had.
};

// One for each layer of core::flatten(spec) that has units.
std::vector<ChosenSchedule> search_schedules(compat::Selector::Session& session, const compat::Policy& policy,
                                             const core::LayerSpec& spec, const Shape& input,
                                             const Settings& settings);

}  // namespace twinfuse::layers

#pragma once

#include "graph/pattern.hpp"

namespace twinfuse::graph {

// Asks cuDNN's heuristics which engines can run the pattern. Each candidate builds one execution plan.
core::Offer offer_engines(const std::shared_ptr<const Pattern>& pattern, bool deterministic);

}  // namespace twinfuse::graph

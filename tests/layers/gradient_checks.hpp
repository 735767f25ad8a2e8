#pragma once

#include "passes/fusions.hpp"
#include "support/rig.hpp"

namespace twinfuse::test {

// For the loss sum(y * dy), whose gradients are what backward gives. The spec is in f64. It tries about
// `most` elements of each tensor.
void expect_finite_differences(const Spec& spec, std::size_t most = SIZE_MAX);

// Asks for each gradient alone, and for all but each.
void expect_subsets_to_agree(const Context& context, const Spec& spec);

// Runs the program with every op in f64, so that forms for 16 bits can be compared beyond their rounding.
std::map<std::string, Values> run_in_f64(const Spec& spec, const layers::Lowered& lowered);

}  // namespace twinfuse::test

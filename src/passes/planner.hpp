// From a layer to kernels: picks the forms and fusions, and what runs each op.
#pragma once

#include "compat/engine.hpp"
#include "passes/lowering.hpp"

namespace twinfuse::layers {

struct Planned {
  Lowered lowered;  // Its tensors include the kernels' temporaries and workspaces.
  std::vector<compat::Instruction> instructions;
  std::size_t forward_instructions = 0;
  std::vector<std::size_t> member_of_instruction;
  PlanReport report;  // Schedules and ops only.
};

// `network` is the layer's, partitioned.
// Throws ErrorCode::kUnsupported, with every refusal, if an op has no right plan. An empty batch has no
// instructions unless it is synchronized.
Planned plan_layer(compat::Engine& engine, const Layer& layer, const core::Network& network,
                   const Shape& input, const Settings& settings, bool retune);

}  // namespace twinfuse::layers

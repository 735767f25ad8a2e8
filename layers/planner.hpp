// From a layer to kernels: picks each block's schedule, and what runs each op.
#pragma once

#include "compat/engine.hpp"
#include "layers/lowering.hpp"

namespace twinfuse::layers {

struct Planned {
  Lowered lowered;  // Its tensors include the kernels' temporaries and workspaces.
  std::vector<compat::Instruction> instructions;
  std::size_t forward_instructions = 0;
  PlanReport report;  // Schedules and ops only.
};

// Throws ErrorCode::kUnsupported, with every refusal, if an op has no right plan.
Planned plan_layer(compat::Engine& engine, const core::LayerSpec& spec, const Shape& input,
                   const Settings& settings);

}  // namespace twinfuse::layers

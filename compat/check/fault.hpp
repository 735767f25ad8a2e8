// ContextOptions::fault.
#pragma once

#include "compat/platform.hpp"
#include "compat/select/choice.hpp"

namespace twinfuse::compat {

// Whether the fault is meant for this instruction, whatever its mode.
bool targets(const PlantedFault& fault, const Instruction& instruction);
// What a layer needs to have a target, such as "a convolution".
std::string_view target_of(PlantedFault::Kind kind);
// Connects the instruction to the wrong tensors, if it is the target of such a fault.
void miswire(const PlantedFault& fault, Instruction& instruction);
// Spoils the outputs that the instruction has just written, if it is a target.
void plant(const PlantedFault& fault, const Instruction& instruction, const core::Args& args,
           const Platform& platform, Stream stream);

}  // namespace twinfuse::compat

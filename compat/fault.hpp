// ContextOptions::fault.
#pragma once

#include "compat/choice.hpp"
#include "compat/platform.hpp"

namespace twinfuse::compat {

// Whether the fault is meant for this instruction, whatever its mode.
bool targets(const PlantedFault& fault, const Instruction& instruction);
// Spoils the outputs that the instruction has just written, if it is a target.
void plant(const PlantedFault& fault, const Instruction& instruction, const core::Args& args,
           const Platform& platform, Stream stream);

}  // namespace twinfuse::compat

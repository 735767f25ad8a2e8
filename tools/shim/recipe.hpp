// What a const pack asks for, as twinfuse's ops.
#pragma once

#include <optional>

#include "ops/program.hpp"
#include "shim/layout.hpp"
#include "shim/settings.hpp"

namespace twinfuse::shim {

// A tensor of the ops.
struct Operand {
  core::PortInfo inner;  // As the first op to use it has it.
  // As the caller has it. Without one, an input is all 1 if it is a factor and else all 0, and an output is
  // dropped.
  std::optional<Layout> given;
};

struct Recipe {
  // Tensor i < kPortCount is the operand at port i. A kFinalize has typical scalars, as the real ones come
  // with each run.
  core::Program program;
  std::vector<Operand> operands;

  const core::Op& main_op() const { return program.steps.back().op; }
  bool finalizes() const;
  // Null if the caller has no tensor there that the ops use.
  const Layout* given(core::Port port) const;
};

// Throws Refusal, which names the label that is missing or disagrees.
Recipe translate(const ConstPack& pack, const Settings& settings);

}  // namespace twinfuse::shim

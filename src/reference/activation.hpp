#pragma once

#include "ops/stages.hpp"

namespace twinfuse::reference {

struct Curve {
  double value, derivative;
};

// What a mask records of the input of an activation with kinks.
bool is_inside(Activation function, double u);

// The derivative is that of the piece which `inside` names.
Curve curve_at(const core::ActivationStage& stage, double u, bool inside = true);

}  // namespace twinfuse::reference

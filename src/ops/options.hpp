// Backends list the options that they know. One that is added to Op is refused until a list names it.
#pragma once

#include "ops/op.hpp"

namespace twinfuse::core {

// Whether all fields but these, the kind, the shape, the type and tf32 have their defaults.
template <auto... kOptions>
bool has_only(const Op& op) {
  Op known{op.kind, op.shape, op.dtype, op.tf32};
  ((known.*kOptions = op.*kOptions), ...);
  return known == op;
}

// Whether the two cuDNN backends know all of the op. Each may still refuse it, and then says why.
bool is_known_to_cudnn(const Op& op);

}  // namespace twinfuse::core

// What a kernel knows of the prologue when it is compiled.
#pragma once

#include <type_traits>

#include "native/kernels.hpp"

namespace twinfuse::native::lines {

enum class Before { kNothing, kRelu, kAnything };

// Returns use(before), with a constant.
template <class Use>
auto with_before(const core::Prologue& prologue, const Use& use) {
  if (!prologue.affine) return use(std::integral_constant<Before, Before::kNothing>{});
  if (prologue.activation.function == Activation::kRelu)
    return use(std::integral_constant<Before, Before::kRelu>{});
  return use(std::integral_constant<Before, Before::kAnything>{});
}

template <Before kBefore>
__device__ core::ActivationStage activation_of(const core::Prologue& prologue) {
  return kBefore == Before::kRelu ? core::ActivationStage{Activation::kRelu} : prologue.activation;
}

}  // namespace twinfuse::native::lines

#pragma once

#include "network/terminals.hpp"
#include "twinfuse/spec.hpp"
#include "twinfuse/tensor_file.hpp"

namespace twinfuse::api {

using core::kGradientPrefix;
// Before a running statistic's name, for its new value in a file that also has the old one.
inline constexpr const char* kUpdatedPrefix = "updated.";

// The tensors of `inputs` that the layer reads, each rounded to the type in which the layer uses it, and
// running statistics of 0 and 1 where there are none. Throws, naming the tensor, if one is missing or wrong.
TensorFile layer_inputs(const Spec& spec, const TensorFile& inputs);

}  // namespace twinfuse::api

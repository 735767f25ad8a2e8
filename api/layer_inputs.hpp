#pragma once

#include "twinfuse/spec.hpp"
#include "twinfuse/tensor_file.hpp"

namespace twinfuse::api {

// The tensors of `inputs` that the layer reads, each rounded to the type in which the layer uses it, and
// running statistics of 0 and 1 where there are none. Throws, naming the tensor, if one is missing or wrong.
TensorFile layer_inputs(const Spec& spec, const TensorFile& inputs);

}  // namespace twinfuse::api

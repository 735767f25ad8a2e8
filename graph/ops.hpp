// One function for each op, in files that mirror legacy/.
#pragma once

#include "graph/pattern.hpp"

namespace twinfuse::graph {

// Each writes its op into the pattern, and returns why it cannot, or nothing.
std::string conv_forward(Pattern& pattern, const Op& op);
std::string weight_grad(Pattern& pattern, const Op& op);
std::string data_grad(Pattern& pattern, const Op& op);
std::string finalize(Pattern& pattern, const Op& op);
std::string tail(Pattern& pattern, const Op& op);
std::string norm(Pattern& pattern, const Op& op);
std::string tail_grad(Pattern& pattern, const Op& op);
std::string relu_grad(Pattern& pattern, const Op& op);
std::string bn_apply(Pattern& pattern, const Op& op);
std::string bias(Pattern& pattern, const Op& op);
std::string layer_norm(Pattern& pattern, const Op& op);
std::string layer_norm_grad(Pattern& pattern, const Op& op);

// From a convolution's result, or kBias's x, to y.
void epilogue(Pattern& pattern, const Op& op, Tensor value);

struct BnInputs {
  Tensor x, mean, invstd, gamma;
};

// into = dy where (x - mean) * invstd * gamma + beta is above zero. cuDNN's fused data gradient matches these
// very operations in this order, and wants the same tensors again for its sums.
BnInputs recompute_relu_grad(Pattern& pattern, const Tensor& dy, const Tensor& into);

}  // namespace twinfuse::graph

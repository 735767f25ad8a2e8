// One function for each op, in files that mirror legacy/.
#pragma once

#include "graph/pattern.hpp"

namespace twinfuse::graph {

// Each writes its op into the pattern, and returns why it cannot, or nothing.
std::string conv_forward(Pattern& pattern, const Op& op);
std::string weight_grad(Pattern& pattern, const Op& op);
std::string data_grad(Pattern& pattern, const Op& op);
std::string finalize(Pattern& pattern, const Op& op);
std::string pointwise(Pattern& pattern, const Op& op);  // kTail, kBias and kCopy.
std::string norm(Pattern& pattern, const Op& op);
std::string tail_grad(Pattern& pattern, const Op& op);
std::string activation_grad(Pattern& pattern, const Op& op);
std::string bn_apply(Pattern& pattern, const Op& op);
std::string pooling(Pattern& pattern, const Op& op);
std::string layer_norm(Pattern& pattern, const Op& op);
std::string layer_norm_grad(Pattern& pattern, const Op& op);

// From a convolution's result, or from x, to y.
void epilogue(Pattern& pattern, const Op& op, Tensor value);

// The activation of `u`, and `dy` times its derivative there.
Tensor activate(Pattern& pattern, const core::ActivationStage& stage, const Tensor& u, const Tensor& into);
Tensor chain(Pattern& pattern, const core::ActivationStage& stage, const Tensor& dy, const Tensor& u,
             const std::optional<Tensor>& into);

inline constexpr const char* kMaskRule =
    "the engines take only a ReLU's mask, in element order, for a multiple of 8 channels";
bool breaks_mask_rule(const Op& op);
void write_mask(Pattern& pattern, const Tensor& y);
void apply_mask(Pattern& pattern, const Tensor& dy, const Tensor& into);

struct BnInputs {
  Tensor x, mean, invstd, gamma;
};

// Returns (x - mean) * invstd * gamma + beta, and what it read. cuDNN's fused data gradient matches these
// very operations in this order, and wants the same tensors again for its sums.
std::pair<Tensor, BnInputs> recompute_input(Pattern& pattern, const Op& op);

}  // namespace twinfuse::graph

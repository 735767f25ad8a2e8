// The bias of a convolution before a batch norm only moves that norm's mean, so it is never added to the
// activations. Each function does nothing for a norm without such a bias, or for kNoNode.
#pragma once

#include "network/backward_writer.hpp"
#include "network/forward_writer.hpp"

namespace twinfuse::core {

// kNoTensor if there is none.
TensorId absorbed_bias(const Writer& out, NodeId norm);

// Returns the norm's `tensors`, changed so that its finalizing op allows for the bias.
Binding absorb_bias(ForwardWriter& out, NodeId norm, Binding tensors);

// Once the norm's dbeta is written.
void write_absorbed_bias_gradient(BackwardWriter& out, NodeId norm);

}  // namespace twinfuse::core

// Form::kGram: a 1x1 convolution and its batch norm, without the convolution's output. ops/op.hpp has the
// formulas.
#pragma once

#include "network/backward_writer.hpp"
#include "network/forward_writer.hpp"

namespace twinfuse::core {

// Writes the convolution's input, less a pivot for each channel. Returns x and the pivot.
Binding write_pivoted_input(ForwardWriter& out, NodeId value);

// Returns the norm's `tensors`, with the moments that the convolution's output is going to have.
Binding write_gram_moments(ForwardWriter& out, NodeId norm, const Binding& tensors);

// Writes the gradients of both nodes' parameters, from that of the norm's result. Returns what the corrected
// data gradient reads.
Binding write_gram_gradients(BackwardWriter& out, NodeId norm, TensorId dy);

}  // namespace twinfuse::core

// From a network to ops: the primitives' forward rules in order, then their backward rules in reverse.
#pragma once

#include "passes/forms.hpp"

namespace twinfuse::layers {

using core::Decider;
using core::kNoTensor;
using core::TensorId;
using core::working_dtype;

// One block of the network, within the program.
struct Member {
  std::size_t first_parameter = 0, parameter_count = 0;
  bool has_batch_norm = false;
  bool joined =
      false;  // A fusion has done away with its input, the last member's result, or with that one's gradient.
};

// A tensor, or some of its channels.
struct Held {
  TensorId tensor = kNoTensor;
  core::Slice slice = {};
};

// Where a value that enters or leaves a block is.
struct Crossing {
  Held value, gradient;
  std::optional<std::size_t> relu;      // Its decider, if it is a ReLU's result.
  std::optional<std::size_t> gated_in;  // A later member whose op passes the gradient through that ReLU.
};

// A layer as one program.
struct Lowered {
  core::Program program;
  std::size_t forward_steps = 0;  // The backward pass follows them.
  std::map<core::NodeId, Crossing> crossings;
  std::set<TensorId> external;       // The tensors of the terminals, and of their gradients.
  std::vector<TensorId> parameters;  // Both in the order of core::parameters.
  std::vector<TensorId> gradients;
  std::vector<Member> members;
  std::vector<std::size_t> member_of_step;
  std::vector<Decider> deciders;  // None without a backward pass.
};

// `forms` has one entry for each block. Each output has a node of its own.
Lowered lower(const core::Network& network, const Shape& input, const Settings& settings,
              const std::vector<Forms>& forms);

}  // namespace twinfuse::layers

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
  std::string path;
  Shape input, output;
  TensorId x = kNoTensor, dy = kNoTensor;
  std::size_t first_parameter = 0, parameter_count = 0;
  bool has_batch_norm = false, ends_in_relu = false;
  bool joined = false;    // A fusion has done away with x or with its gradient.
  bool dy_gated = false;  // A fusion has passed dy through the member's last ReLU already.
};

// A layer as one program, with the tensors that the caller owns. Those that it lacks are kNoTensor.
struct Lowered {
  core::Program program;
  std::size_t forward_steps = 0;  // The backward pass follows them.
  TensorId x = kNoTensor, z = kNoTensor, y = kNoTensor, dy = kNoTensor, dx = kNoTensor, dz = kNoTensor;
  std::vector<TensorId> parameters;  // Both in the order of core::parameters.
  std::vector<TensorId> gradients;
  std::vector<Member> members;
  std::vector<std::size_t> member_of_step;
  std::vector<Decider> deciders;  // None without a backward pass.
};

// `forms` has one entry for each block.
Lowered lower(const core::Network& network, const Shape& input, const Settings& settings,
              const std::vector<Forms>& forms);

}  // namespace twinfuse::layers

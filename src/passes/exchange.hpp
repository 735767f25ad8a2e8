// The steps of a synchronized plan that no backend runs: its exchanges, and the ops of an empty batch.
#pragma once

#include "compat/select/choice.hpp"
#include "device/device.hpp"

namespace twinfuse::layers {

inline bool needs_backend(const core::Op& op) { return !op.is_exchange() && op.shape.n > 0; }

// For any other op. Its plan runs an exchange as the only rank, and makes an empty batch's sums zero.
compat::ChoicePtr built_in_choice(const core::Op& op, const std::shared_ptr<core::Device>& device);

// `workspace` is that of the op's built-in choice. An empty `all_reduce` stands for the only rank.
void run_exchange(const core::Op& op, const core::Args& args, void* workspace, const AllReduce& all_reduce,
                  core::Device& device, Stream stream, const core::RangeGuard& guard = {});

}  // namespace twinfuse::layers

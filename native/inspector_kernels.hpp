// The loops of core/definition/ as kernels.
#pragma once

#include "core/inspector.hpp"

namespace twinfuse::native {

inline constexpr int kMostTallies = 1056;

void launch_task(const core::TrialData& task, Stream stream);
void launch_task(const core::BiasVariance& task, Stream stream);
void launch_channel_sums(const core::Problem& problem, core::ChannelSums* sums, Stream stream);
// Each block writes one tally. Returns how many there are.
int launch_tallies(const core::Scan& scan, core::Tally* tallies, Stream stream);
int launch_tallies(const core::Sampling& sampling, core::Tally* tallies, Stream stream);

}  // namespace twinfuse::native

// The loops of compat/definition/ as kernels.
#pragma once

#include "compat/definition/inspector.hpp"

namespace twinfuse::native {

inline constexpr int kMostTallies = 1056;

// The tallies that the blocks of a few scans wrote.
struct Parts {
  static constexpr int kMostScans = 8;

  core::Tally* tallies = nullptr;
  int scans = 0;
  int counts[kMostScans] = {};

  TWINFUSE_PORTABLE core::Tally* of(int scan) const { return tallies + std::ptrdiff_t{scan} * kMostTallies; }
};

// Scans that go visit by visit. Most are tiny, so they share a launch, as far as its parameters have room.
struct Visits {
  static constexpr int kMostScans = 3;

  int count = 0;
  core::Scan scans[kMostScans] = {};
  core::Tally* tallies[kMostScans] = {};
};

void launch_task(const core::ElementTask& task, Stream stream);
void launch_channel_sums(const core::Problem& problem, core::ChannelSums* sums, Stream stream);
void launch_row_sums(const core::Problem& problem, core::ChannelSums* sums, Stream stream);
void launch_sample_sums(const core::Scan& scan, core::ChannelSums* sums, Stream stream);
// Each block writes one tally. They return how many there are.
int launch_column_scan(const core::Scan& scan, core::Tally* tallies, Stream stream);
int launch_difference(const core::Difference& difference, core::Tally* tallies, Stream stream);
bool suits_pair_scan(const core::Scan& scan);
int launch_pair_scan(const core::Scan& scan, core::Tally* tallies, Stream stream);
int add_scan(Visits& visits, const core::Scan& scan, core::Tally* tallies);
void launch_visits(const Visits& visits, Stream stream);
void launch_merge(const Parts& parts, core::Tally* results, Stream stream);

}  // namespace twinfuse::native

#include "native/backend.hpp"
#include "native/inspector/kernels.hpp"

namespace twinfuse::native {
namespace {

using core::ChannelSums;
using core::Tally;

class GpuInspector final : public core::Inspector {
 public:
  std::int64_t term_budget() const override { return std::int64_t{1} << 27; }
  std::size_t tallies_per_scan() const override { return kMostTallies; }

  void apply(const core::ElementTask& task, Stream stream) override { launch_task(task, stream); }
  void sum_channels(const core::Problem& problem, ChannelSums* sums, Stream stream) override {
    launch_channel_sums(problem, sums, stream);
  }
  void sum_rows(const core::Problem& problem, ChannelSums* sums, Stream stream) override {
    launch_row_sums(problem, sums, stream);
  }
  void sum_samples(const core::Scan& scan, ChannelSums* sums, Stream stream) override {
    launch_sample_sums(scan, sums, stream);
  }

  void tally(std::span<const core::Scan> scans, Tally* results, Tally* workspace, Stream stream) override {
    for (std::size_t first = 0; first < scans.size(); first += Parts::kMostScans) {
      Parts parts{workspace + first * kMostTallies};
      Visits visits;
      for (; parts.scans < Parts::kMostScans && first + parts.scans < scans.size(); ++parts.scans) {
        const core::Scan& scan = scans[first + parts.scans];
        Tally* const tallies = parts.of(parts.scans);
        parts.counts[parts.scans] = suits_pair_scan(scan)    ? launch_pair_scan(scan, tallies, stream)
                                    : scan.goes_by_columns() ? launch_column_scan(scan, tallies, stream)
                                                             : add_scan(visits, scan, tallies);
        if (visits.count < Visits::kMostScans) continue;
        launch_visits(visits, stream);
        visits.count = 0;
      }
      if (visits.count > 0) launch_visits(visits, stream);
      launch_merge(parts, results + first, stream);
    }
  }

  void tally(const core::Difference& difference, Tally* result, Tally* workspace, Stream stream) override {
    launch_merge({workspace, 1, {launch_difference(difference, workspace, stream)}}, result, stream);
  }
};

}  // namespace

std::shared_ptr<core::Inspector> make_inspector() { return std::make_shared<GpuInspector>(); }

}  // namespace twinfuse::native

#include "reference/inspector.hpp"

#include <algorithm>
#include <limits>
#include <vector>

#include "reference/parallel.hpp"

namespace twinfuse::reference {
namespace {

using core::ChannelSums;
using core::Columns;
using core::Tally;

template <class Body>
Tally tally_over(std::int64_t count, std::int64_t chunk, const Body& body) {
  std::vector<Tally> parts((count + chunk - 1) / chunk);
  parallel_for(static_cast<std::int64_t>(parts.size()), [&](std::int64_t part) {
    Tally tally;
    for (std::int64_t i = part * chunk; i < std::min(count, (part + 1) * chunk); ++i) body(i, tally);
    parts[part] = tally;
  });
  Tally total;
  for (const Tally& part : parts) total.merge(part);
  return total;
}

class HostInspector final : public core::Inspector {
 public:
  std::int64_t term_budget() const override { return std::int64_t{1} << 19; }
  std::size_t tallies_per_scan() const override { return 0; }

  void apply(const core::ElementTask& task, Stream /*stream*/) override {
    std::visit([](const auto& each) { for_each(each); }, task);
  }

  void sum_channels(const core::Problem& problem, ChannelSums* sums, Stream /*stream*/) override {
    const Columns all = columns(core::summed_rows(problem.op), core::summed_channels(problem.op));
    if (core::takes_statistics(problem.op)) return sum<core::StatisticsTerms>(problem, all, sums);
    sum<core::GradientTerms>(problem, all, sums);
  }

  void sum_rows(const core::Problem& problem, ChannelSums* sums, Stream /*stream*/) override {
    sum<core::RowTerms>(problem, columns(problem.op.shape.c, problem.op.shape.rows()), sums);
  }

  void sum_samples(const core::Scan& scan, ChannelSums* sums, Stream /*stream*/) override {
    const Columns all = columns(core::term_count(scan.problem.op), scan.samples);
    if (core::RowProductTerms::suits(scan.problem.op)) return sum<core::RowProductTerms>(scan, all, sums);
    if (core::sums_over_rows(scan.problem.op)) return sum<core::RowSampleTerms>(scan, all, sums);
    sum<core::SampleTerms>(scan, all, sums);
  }

  void tally(std::span<const core::Scan> scans, Tally* results, Tally* /*workspace*/,
             Stream /*stream*/) override {
    std::ranges::transform(scans, results, tally_of);
  }

  void tally(const core::Difference& difference, Tally* result, Tally* /*workspace*/,
             Stream /*stream*/) override {
    *result = tally_over(difference.elements, kChunk,
                         [&](std::int64_t i, Tally& tally) { difference.add(i, tally); });
  }

 private:
  // Sums go in runs, since one long f64 sum rounds more than an f64 op under test may.
  static constexpr std::int64_t kChunk = 1 << 14, kRun = 1 << 8;

  static Columns columns(std::int64_t rows, std::int64_t count) {
    return Columns::shared_out(rows, count, std::numeric_limits<std::int32_t>::max(), kRun);
  }

  template <class Body>
  static void sum(const typename Body::Task& task, const Columns& all, ChannelSums* sums) {
    parallel_for(all.columns, [&](std::int64_t column) {
      for (auto worker = static_cast<std::uint32_t>(column); worker < all.workers(); worker += all.columns) {
        ChannelSums run;
        all.walk<Body>(task, worker, run);
        for (int slot = 0; slot < ChannelSums::kSlots; ++slot) sums[column].slots[slot] += run.slots[slot];
      }
    });
  }

  static Tally tally_of(const core::Scan& scan) {
    if (!scan.goes_by_columns())
      return tally_over(scan.visits(), kChunk,
                        [&](std::int64_t i, Tally& tally) { core::visit(scan, i, tally); });
    const std::int64_t channels = core::summed_channels(scan.problem.op);
    const Columns all = columns(scan.count / channels, channels);
    return tally_over(all.workers(), kChunk / kRun, [&](std::int64_t worker, Tally& tally) {
      all.walk<core::ChannelJudge>(scan, static_cast<std::uint32_t>(worker), tally);
    });
  }

  template <class Task>
  static void for_each(const Task& task) {
    tally_over(task.count(), kChunk, [&](std::int64_t i, Tally& /*unused*/) { task.apply(i); });
  }
};

}  // namespace

std::shared_ptr<core::Inspector> make_inspector() { return std::make_shared<HostInspector>(); }

}  // namespace twinfuse::reference

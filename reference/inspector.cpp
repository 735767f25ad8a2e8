#include "reference/inspector.hpp"

#include <algorithm>
#include <vector>

#include "reference/parallel.hpp"

namespace twinfuse::reference {
namespace {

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

  void apply(const core::TrialData& task, Stream /*stream*/) override { for_each(task); }
  void apply(const core::BiasVariance& task, Stream /*stream*/) override { for_each(task); }

  void sum_channels(const core::Problem& problem, core::ChannelSums* sums, Stream /*stream*/) override {
    const std::int64_t rows = core::sum_length(problem);
    parallel_for(core::sum_count(problem), [&](std::int64_t c) {
      // In runs, since one long f64 sum rounds more than an f64 op under test may.
      for (std::int64_t first = 0; first < rows; first += kRun) {
        core::ChannelSums run;
        for (std::int64_t row = first; row < std::min(rows, first + kRun); ++row)
          core::add_term(problem, row, c, run);
        for (int slot = 0; slot < core::ChannelSums::kSlots; ++slot) sums[c].slots[slot] += run.slots[slot];
      }
    });
  }

  Tally tally(const core::Scan& scan, Stream /*stream*/) override {
    return tally_over(scan.visits(), kChunk, [&](std::int64_t i, Tally& tally) { scan.visit(i, tally); });
  }

  Tally tally(const core::Sampling& sampling, Stream /*stream*/) override {
    const std::int64_t terms = core::term_count(sampling.scan.problem.op);
    return tally_over(sampling.samples, 1 + kChunk / terms, [&](std::int64_t sample, Tally& tally) {
      const std::int64_t element = sampling.element(sample);
      const core::ConvolutionTerms term(sampling.scan.problem, element);
      double sum = 0, squares = 0;
      for (int t = 0; t < terms; ++t) {
        const double product = term(t);
        sum += product;
        squares += product * product;
      }
      sampling.finish(element, sum, squares, tally);
    });
  }

 private:
  static constexpr std::int64_t kChunk = 1 << 14, kRun = 1 << 10;

  template <class Task>
  static void for_each(const Task& task) {
    tally_over(task.count(), kChunk, [&](std::int64_t i, Tally& /*unused*/) { task.apply(i); });
  }
};

}  // namespace

std::shared_ptr<core::Inspector> make_inspector() { return std::make_shared<HostInspector>(); }

}  // namespace twinfuse::reference

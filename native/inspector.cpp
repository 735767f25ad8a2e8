#include <mutex>
#include <vector>

#include "native/backend.hpp"
#include "native/inspector_kernels.hpp"

namespace twinfuse::native {
namespace {

using core::Tally;

class GpuInspector final : public core::Inspector {
 public:
  explicit GpuInspector(core::Device& device)
      : device_(device.shared_from_this()), tallies_(device.allocate(kMostTallies * sizeof(Tally))) {}

  std::int64_t term_budget() const override { return std::int64_t{1} << 27; }

  void apply(const core::TrialData& task, Stream stream) override { launch_task(task, stream); }
  void apply(const core::BiasVariance& task, Stream stream) override { launch_task(task, stream); }
  void sum_channels(const core::Problem& problem, core::ChannelSums* sums, Stream stream) override {
    launch_channel_sums(problem, sums, stream);
  }
  Tally tally(const core::Scan& scan, Stream stream) override { return gather(scan, stream); }
  Tally tally(const core::Sampling& sampling, Stream stream) override { return gather(sampling, stream); }

 private:
  template <class Task>
  Tally gather(const Task& task, Stream stream) {
    const std::lock_guard lock(mutex_);
    std::vector<Tally> parts(launch_tallies(task, static_cast<Tally*>(tallies_.data()), stream));
    device_->copy(parts.data(), tallies_.data(), parts.size() * sizeof(Tally), stream);
    Tally total;
    for (const Tally& part : parts) total.merge(part);
    return total;
  }

  std::shared_ptr<core::Device> device_;
  Buffer tallies_;
  std::mutex mutex_;
};

}  // namespace

std::shared_ptr<core::Inspector> make_inspector(core::Device& device) {
  return std::make_shared<GpuInspector>(device);
}

}  // namespace twinfuse::native

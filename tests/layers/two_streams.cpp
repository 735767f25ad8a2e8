#include "layers/two_streams.hpp"

#include <cstring>
#include <deque>

#include "api/impl.hpp"
#include "ops/exchange_half.hpp"
#include "twinfuse/error.hpp"

namespace twinfuse::test {
namespace {

struct Access {
  const std::byte* data;
  std::size_t bytes;
  bool written;

  bool races_with(const Access& other) const {
    return (written || other.written) && data < other.data + other.bytes && other.data < data + bytes;
  }
};

struct Job {
  std::string name;
  std::vector<Access> accesses;
  std::function<void()> run;
};

Access access_of(const core::Conversion& conversion, const core::Conversion::Side& side, bool written) {
  std::int64_t span = 1;
  for (int axis = 0; axis < 4; ++axis) span += (conversion.extents[axis] - 1) * side.strides[axis];
  return {static_cast<std::byte*>(side.data), span * size_of(side.dtype), written};
}

class TwoStreamDevice final : public core::Device {
 public:
  TwoStreamDevice(std::shared_ptr<core::Device> inner, StreamLog& log)
      : inner_(std::move(inner)), log_(log) {}

  void queue(Job job, Stream stream) {
    if (stream == &forks_) {
      forks_.back().push_back(std::move(job));
      if (log_.forks == log_.failing_fork) throw Error(ErrorCode::kDevice, "The launch failed.");
      return;
    }
    for (const std::vector<Job>& fork : forks_) {
      for (const Job& waiting : fork) {
        if (std::ranges::find_first_of(job.accesses, waiting.accesses, &Access::races_with) !=
            job.accesses.end())
          log_.races.push_back(job.name + " against " + waiting.name);
      }
    }
    job.run();
  }

  bool has_side_streams() const override { return true; }
  std::unique_ptr<core::SideStream> side_stream(Stream /*main*/) override {
    return log_.busy ? nullptr : std::make_unique<Side>(*this);
  }
  void convert(const core::Conversion& conversion, Stream stream) override {
    queue({"a conversion",
           {access_of(conversion, conversion.from, false), access_of(conversion, conversion.to, true)},
           [this, conversion] { inner_->convert(conversion, nullptr); }},
          stream);
  }
  void apply(const core::ExchangeHalf& half, Stream stream) override {
    Job job{
        core::describe(half.op),
        {{reinterpret_cast<std::byte*>(half.values), core::exchanged_values(half.op) * sizeof(double), true}},
        [this, half] { inner_->apply(half, nullptr); }};
    for (const core::PortInfo& info : core::ports(half.op))
      job.accesses.push_back({half.args.as<std::byte>(info.port), info.bytes(), info.writes()});
    queue(std::move(job), stream);
  }

  bool is_gpu() const override { return false; }
  std::string description() const override { return inner_->description(); }
  void copy(void* to, const void* from, std::size_t bytes, Stream stream) override {
    inner_->copy(to, from, bytes, stream);
  }
  void fill(void* data, std::uint8_t byte, std::size_t bytes, Stream stream) override {
    inner_->fill(data, byte, bytes, stream);
  }
  void synchronize(Stream /*stream*/) override {}
  double time(const std::function<void()>& work, Stream stream) override {
    return inner_->time(work, stream);
  }
  std::string foreign_memory(const void* /*pointer*/) override { return {}; }

 private:
  class Side final : public core::SideStream {
   public:
    explicit Side(TwoStreamDevice& device) : forks_(device.forks_), log_(device.log_) {}
    ~Side() override {
      while (!forks_.empty()) Side::join();
    }
    void fork(const std::function<void(Stream)>& work) override {
      ++log_.forks;
      log_.most_open = std::max(log_.most_open, ++log_.open);
      forks_.emplace_back();
      work(&forks_);
    }
    void join() override {
      for (const Job& job : forks_.at(0)) job.run();
      forks_.pop_front();
      --log_.open;
    }

   private:
    std::deque<std::vector<Job>>& forks_;
    StreamLog& log_;
  };

  void* acquire(std::size_t bytes) override { return std::aligned_alloc(kAlignment, bytes); }
  void release(void* data) noexcept override { std::free(data); }

  std::shared_ptr<core::Device> inner_;
  StreamLog& log_;
  std::deque<std::vector<Job>> forks_;  // Its address names the side stream.
};

// Its plans go through the device's queue, and fill their workspace with NaNs.
class QueuedBackend final : public core::Backend {
 public:
  QueuedBackend(std::shared_ptr<core::Backend> inner, std::shared_ptr<TwoStreamDevice> device)
      : inner_(std::move(inner)), device_(std::move(device)) {}

  std::string_view name() const override { return inner_->name(); }

  core::Offer offer(const core::Op& op, bool deterministic) const override {
    core::Offer offer = inner_->offer(op, deterministic);
    for (core::Candidate& candidate : offer.candidates)
      candidate.build = [this, op, build = candidate.build] { return queued(op, build().plan); };
    return offer;
  }

 private:
  core::Built queued(const core::Op& op, const std::shared_ptr<const core::Plan>& plan) const {
    const std::size_t bytes = plan->workspace_bytes();
    return core::make_plan(
        bytes, [=, device = device_](const core::Args& args, void* workspace, Stream stream) {
          Job job{core::describe(op), {{static_cast<std::byte*>(workspace), bytes, true}}, [=] {
                    if (bytes > 0) std::memset(workspace, 0xff, bytes);
                    plan->run(args, workspace, nullptr);
                  }};
          for (const core::PortInfo& info : core::ports(op)) {
            if (args[info.port] != nullptr)
              job.accesses.push_back({args.as<std::byte>(info.port), info.bytes(), info.writes()});
          }
          device->queue(std::move(job), stream);
        });
  }

  std::shared_ptr<core::Backend> inner_;
  std::shared_ptr<TwoStreamDevice> device_;
};

}  // namespace

Context two_stream_context(Lab& lab, StreamLog& log, ContextOptions options) {
  options.cache_directory = "";
  compat::Platform platform = lab.platform(options.backend);
  const auto device = std::make_shared<TwoStreamDevice>(platform.device, log);
  platform.device = device;
  for (auto& backend : platform.backends) backend = std::make_shared<QueuedBackend>(backend, device);
  return Context(std::make_shared<Context::Impl>(platform, options));
}

}  // namespace twinfuse::test

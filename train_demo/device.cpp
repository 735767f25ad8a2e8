#include "train_demo/device.hpp"

#include "train_demo/errors.hpp"
#include "train_demo/stopwatch.hpp"

namespace train {
namespace {

class HostQueue final : public Queue {
 public:
  twinfuse::Stream stream() const override { return nullptr; }

  Work capture(const Work& /*work*/) override { return {}; }

  double milliseconds(const Work& work) override {
    const Stopwatch stopwatch;
    work();
    return stopwatch.seconds() * 1000;
  }
};

}  // namespace

Device::Device(const twinfuse::ContextOptions& options) : context(options) {
  if (!context.on_gpu()) {
    queue = std::make_unique<HostQueue>();
    kernels = make_host_kernels();
    return;
  }
#ifdef TRAIN_HAS_CUDA
  queue = make_cuda_queue();
  kernels = make_cuda_kernels(queue->stream());
#else
  fail("This trainer was built without CUDA; use --backend reference.");
#endif
}

}  // namespace train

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

twinfuse::Context open_context(const twinfuse::ContextOptions& options, [[maybe_unused]] int local_rank) {
#ifdef TRAIN_HAS_CUDA
  if (local_rank > 0 && options.backend != twinfuse::BackendChoice::kReference) select_gpu(local_rank);
#endif
  return twinfuse::Context(options);
}

}  // namespace

Device::Device(const twinfuse::ContextOptions& options, int local_rank)
    : context(open_context(options, local_rank)) {
  queue = make_queue();
  kernels = make_host_kernels();
#ifdef TRAIN_HAS_CUDA
  if (context.on_gpu()) kernels = make_cuda_kernels(queue->stream());
#endif
}

std::unique_ptr<Queue> Device::make_queue() const {
  if (!context.on_gpu()) return std::make_unique<HostQueue>();
#ifdef TRAIN_HAS_CUDA
  return make_cuda_queue();
#else
  fail("This trainer was built without CUDA; use --backend reference.");
#endif
}

}  // namespace train

#include "gpu/cuda_device.hpp"

#include <algorithm>

#include "core/text.hpp"
#include "gpu/convert.hpp"
#include "gpu/cuda_error.hpp"

namespace twinfuse::gpu {
namespace {

template <class Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, cudaError_t (*)(Handle)>;

Owned<cudaEvent_t> make_event() {
  cudaEvent_t event = nullptr;
  check(cudaEventCreate(&event), "cudaEventCreate");
  return {event, cudaEventDestroy};
}

double microseconds(const std::function<void()>& work, cudaStream_t stream) {
  const auto start = make_event(), stop = make_event();
  check(cudaEventRecord(start.get(), stream), "cudaEventRecord");
  work();
  check(cudaEventRecord(stop.get(), stream), "cudaEventRecord");
  check(cudaEventSynchronize(stop.get()), "A timed run");
  float milliseconds = 0;
  check(cudaEventElapsedTime(&milliseconds, start.get(), stop.get()), "cudaEventElapsedTime");
  return 1000.0 * milliseconds;
}

Owned<cudaGraphExec_t> capture(const std::function<void()>& work, int repeats, cudaStream_t stream) {
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal), "cudaStreamBeginCapture");
  std::exception_ptr failure;
  try {
    for (int i = 0; i < repeats; ++i) work();
  } catch (const Error&) {
    failure = std::current_exception();
  }
  cudaGraph_t graph = nullptr;
  const cudaError_t status = cudaStreamEndCapture(stream, &graph);
  const Owned<cudaGraph_t> owned(graph, cudaGraphDestroy);
  check(status, "Capturing it in a CUDA graph");
  if (failure) std::rethrow_exception(failure);
  cudaGraphExec_t ready = nullptr;
  check(cudaGraphInstantiate(&ready, graph, 0), "cudaGraphInstantiate");
  return {ready, cudaGraphExecDestroy};
}

class CudaDevice final : public core::Device {
 public:
  explicit CudaDevice(int index) : index_(index) {
    const Scope scope(*this);
    cudaDeviceProp properties{};
    int driver = 0;
    check(cudaGetDeviceProperties(&properties, index), "cudaGetDeviceProperties");
    check(cudaDriverGetVersion(&driver), "cudaDriverGetVersion");
    description_ = core::text(properties.name, " (sm_", properties.major, properties.minor, ", ",
                              properties.multiProcessorCount, " SMs, CUDA ", driver / 1000, ".",
                              driver % 1000 / 10, " driver)");
    if (!kernels_fit_device()) {
      core::fail(ErrorCode::kUnavailable, "this build has no kernels for ", description_,
                 "; build with CMAKE_CUDA_ARCHITECTURES=", properties.major, properties.minor);
    }
    cudaStream_t stream = nullptr;
    check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "cudaStreamCreate");
    stream_.reset(stream);
  }

  bool is_gpu() const override { return true; }
  std::string description() const override { return description_; }
  Stream own_stream() override { return stream_.get(); }

  void copy(void* to, const void* from, std::size_t bytes, Stream stream) override {
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, cuda_stream(stream)), "cudaMemcpyAsync");
    synchronize(stream);
  }
  void fill(void* data, std::uint8_t byte, std::size_t bytes, Stream stream) override {
    check(cudaMemsetAsync(data, byte, bytes, cuda_stream(stream)), "cudaMemsetAsync");
  }
  void convert(const core::Conversion& conversion, Stream stream) override {
    launch_conversion(conversion, stream);
  }
  void synchronize(Stream stream) override {
    check(cudaStreamSynchronize(cuda_stream(stream)), "Work on the GPU");
  }

  // Times replays of a CUDA graph, since cuDNN's cost on the host would drown a small op.
  double time(const std::function<void()>& work, Stream stream) override {
    constexpr double kHopeless = 5000, kEnough = 600;
    work();
    const double once = microseconds(work, cuda_stream(stream));
    if (once > kHopeless) return once;
    const int repeats = std::clamp(static_cast<int>(kEnough / once), 1, 10);
    const auto graph = capture(work, repeats, cuda_stream(stream));
    const auto replay = [&] { check(cudaGraphLaunch(graph.get(), cuda_stream(stream)), "cudaGraphLaunch"); };
    double best = kHopeless * repeats;
    for (int i = 0; i < 3; ++i) {
      replay();  // Keeps the GPU busy while the host queues the timed one.
      best = std::min(best, microseconds(replay, cuda_stream(stream)));
    }
    return best / repeats;
  }

  bool is_capturing(Stream stream) override {
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    check(cudaStreamIsCapturing(cuda_stream(stream), &status), "cudaStreamIsCapturing");
    return status != cudaStreamCaptureStatusNone;
  }

  std::string foreign_memory(const void* pointer) override {
    cudaPointerAttributes attributes{};
    check(cudaPointerGetAttributes(&attributes, pointer), "cudaPointerGetAttributes");
    if (attributes.type == cudaMemoryTypeManaged) return {};
    if (attributes.type != cudaMemoryTypeDevice) return "host memory";
    return attributes.device == index_ ? "" : core::text("memory of GPU ", attributes.device);
  }

 private:
  void* acquire(std::size_t bytes) override {
    const Scope scope(*this);
    void* data = nullptr;
    const cudaError_t status = cudaMalloc(&data, bytes);
    if (status == cudaErrorMemoryAllocation) {
      cudaGetLastError();
      return nullptr;
    }
    check(status, "cudaMalloc");
    return data;
  }
  void release(void* data) noexcept override { cudaFree(data); }

  int enter() override {
    int previous = 0;
    check(cudaGetDevice(&previous), "cudaGetDevice");
    check(cudaSetDevice(index_), "cudaSetDevice");  // Also on a new thread, which has no context yet.
    return previous;
  }
  void leave(int previous) noexcept override {
    if (previous != index_) cudaSetDevice(previous);
  }

  int index_;
  std::string description_;
  Owned<cudaStream_t> stream_{nullptr, cudaStreamDestroy};
};

}  // namespace

std::shared_ptr<core::Device> open_device(int index) {
  int count = 0, driver = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status != cudaSuccess || count == 0) {
    cudaDriverGetVersion(&driver);
    cudaGetLastError();
    core::fail(ErrorCode::kUnavailable,
               "no GPU was found: ", driver == 0 ? "there is no NVIDIA driver" : cudaGetErrorString(status));
  }
  core::require(index >= -1 && index < count, "There is no GPU ", index, "; this machine has ", count, ".");
  if (index == -1) check(cudaGetDevice(&index), "cudaGetDevice");
  return std::make_shared<CudaDevice>(index);
}

}  // namespace twinfuse::gpu

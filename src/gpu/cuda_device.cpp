#include "gpu/cuda_device.hpp"

#include <cuda.h>

// A toolkit that was installed in parts may lack it.
#if __has_include(<nvtx3/nvToolsExt.h>)
#include <nvtx3/nvToolsExt.h>
#endif

#include <algorithm>
#include <array>
#include <mutex>
#include <optional>

#include "base/text.hpp"
#include "gpu/convert.hpp"
#include "gpu/cuda_handles.hpp"
#include "gpu/exchange.hpp"
#include "gpu/hardware.hpp"
#include "gpu/shared_library.hpp"
#include "gpu/side_streams.hpp"

namespace twinfuse::gpu {
namespace {

double microseconds_between(const Unique<cudaEvent_t>& start, const Unique<cudaEvent_t>& stop) {
  float milliseconds = 0;
  check(cudaEventElapsedTime(&milliseconds, start.get(), stop.get()), "cudaEventElapsedTime");
  return 1000.0 * milliseconds;
}

double microseconds(const std::function<void()>& work, cudaStream_t stream) {
  const auto start = make_event(), stop = make_event();
  check(cudaEventRecord(start.get(), stream), "cudaEventRecord");
  work();
  check(cudaEventRecord(stop.get(), stream), "cudaEventRecord");
  check(cudaEventSynchronize(stop.get()), "A timed run");
  return microseconds_between(start, stop);
}

std::mutex capturing;  // Waiting for the whole device would fail, and ruin the capture.

Unique<cudaGraphExec_t> capture(const std::function<void()>& work, int repeats, cudaStream_t stream) {
  const std::lock_guard lock(capturing);
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal), "cudaStreamBeginCapture");
  std::exception_ptr failure;
  try {
    for (int i = 0; i < repeats; ++i) work();
  } catch (const Error&) {
    failure = std::current_exception();
  }
  cudaGraph_t graph = nullptr;
  const cudaError_t status = cudaStreamEndCapture(stream, &graph);
  const Unique<cudaGraph_t> owned(graph, cudaGraphDestroy);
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
    const std::optional<int> limit = max_architecture();
    description_ =
        core::text(properties.name, " (sm_", properties.major, properties.minor, ", ",
                   properties.multiProcessorCount, " SMs, CUDA ", driver / 1000, ".", driver % 1000 / 10,
                   " driver", limit ? core::text(", TWINFUSE_MAX_ARCH=", *limit) : "", ")");
    require_kernels(core::text(properties.major, properties.minor));
    stream_ = make_stream();
    side_streams_.emplace();
  }

  bool is_gpu() const override { return true; }
  std::string description() const override { return description_; }
  Stream own_stream() override { return stream_.get(); }

  void copy(void* to, const void* from, std::size_t bytes, Stream stream) override {
    queue_copy(to, from, bytes, stream);
    synchronize(stream);
  }
  void queue_copy(void* to, const void* from, std::size_t bytes, Stream stream) override {
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, cuda_stream(stream)), "cudaMemcpyAsync");
  }
  void fill(void* data, std::uint8_t byte, std::size_t bytes, Stream stream) override {
    check(cudaMemsetAsync(data, byte, bytes, cuda_stream(stream)), "cudaMemsetAsync");
  }
  void convert(const core::Conversion& conversion, Stream stream) override {
    launch_conversion(conversion, stream);
  }
  void apply(const core::ExchangeHalf& half, Stream stream) override { launch_exchange_half(half, stream); }
  void apply(const core::GuardRawSums& guard, Stream stream) override { launch_range_guard(guard, stream); }
  std::shared_ptr<std::uint64_t> shared_with_host(std::size_t words) override {
    const Scope scope(*this);
    void* data = nullptr;
    check(cudaHostAlloc(&data, words * sizeof(std::uint64_t), cudaHostAllocMapped), "cudaHostAlloc");
    std::fill_n(static_cast<std::uint64_t*>(data), words, 0);
    return {static_cast<std::uint64_t*>(data), cudaFreeHost};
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
    const std::array marks{make_event(), make_event(), make_event(), make_event()};
    for (const auto& mark : marks) {
      replay();  // The first keeps the GPU busy while the host queues the timed ones.
      check(cudaEventRecord(mark.get(), cuda_stream(stream)), "cudaEventRecord");
    }
    check(cudaEventSynchronize(marks.back().get()), "A timed run");
    double best = kHopeless * repeats;
    for (std::size_t i = 1; i < marks.size(); ++i)
      best = std::min(best, microseconds_between(marks[i - 1], marks[i]));
    return best / repeats;
  }

  // The marks are event nodes in a CUDA graph of the work, so the GPU never waits for the host between them.
  std::vector<double> time_parts(const core::MarkedWork& work) override {
    constexpr int kRuns = 9,
                  kReplaysPerRun = 3;  // The last replay counts; those before it keep the GPU busy.
    const Unique<cudaStream_t> stream = make_stream();
    std::vector<Unique<cudaEvent_t>> marks;
    work(stream.get(), [&] { marks.push_back(make_event()); });
    std::size_t next = 0;
    const auto mark = [&] {
      check(cudaEventRecordWithFlags(marks.at(next++).get(), stream.get(), cudaEventRecordExternal),
            "cudaEventRecordWithFlags");
    };
    const auto graph = capture([&] { work(stream.get(), mark); }, 1, stream.get());
    std::vector<std::vector<double>> runs(kRuns);
    for (std::vector<double>& parts : runs) {
      for (int i = 0; i < kReplaysPerRun; ++i)
        check(cudaGraphLaunch(graph.get(), stream.get()), "cudaGraphLaunch");
      synchronize(stream.get());
      for (std::size_t i = 1; i < marks.size(); ++i)
        parts.push_back(microseconds_between(marks[i - 1], marks[i]));
    }
    return core::medians(runs);
  }

  double time_copy(void* to, const void* from, std::size_t bytes) override {
    const Unique<cudaStream_t> stream = make_stream();
    const auto one_copy = [&] { queue_copy(to, from, bytes, stream.get()); };
    std::vector<std::vector<double>> runs(5);
    for (std::vector<double>& run : runs) {
      one_copy();  // Keeps the GPU busy while the host queues the timed one.
      run.push_back(microseconds(one_copy, stream.get()));
    }
    return core::medians(runs).front();
  }

  bool has_side_streams() const override { return true; }
  std::unique_ptr<core::SideStream> side_stream(Stream main) override {
    return side_streams_->lend(cuda_stream(main));
  }

#ifdef NVTX_VERSION
  // Unless a profiler is attached, NVTX only tests a null function pointer.
  void begin_range(const char* name) noexcept override {
    nvtxEventAttributes_t range{.version = NVTX_VERSION,
                                .size = NVTX_EVENT_ATTRIB_STRUCT_SIZE,
                                .messageType = NVTX_MESSAGE_TYPE_ASCII};
    range.message.ascii = name;
    nvtxDomainRangePushEx(nvtx_domain_, &range);
  }
  void end_range() noexcept override { nvtxDomainRangePop(nvtx_domain_); }
#endif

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

  // Only the driver's own interface gives an allocation's bounds.
  core::AddressRange allocation_of(const void* pointer) override {
    unsigned type = 0;
    int device = -1;
    CUdeviceptr begin = 0;
    std::size_t bytes = 0;
    std::array names{CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                     CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, CU_POINTER_ATTRIBUTE_RANGE_SIZE};
    std::array<void*, names.size()> values{&type, &device, &begin, &bytes};
    const bool known = pointer_attributes_ != nullptr &&
                       pointer_attributes_(names.size(), names.data(), values.data(),
                                           reinterpret_cast<CUdeviceptr>(pointer)) == CUDA_SUCCESS;
    if (!known || type != CU_MEMORYTYPE_DEVICE || device != index_) return {};
    return {begin, begin + bytes};
  }

 private:
  void require_kernels(const std::string& architecture) const {
    const cudaError_t status = load_a_kernel();
    if (status == cudaErrorUnsupportedPtxVersion) {
      core::fail(ErrorCode::kUnavailable, "this build has only PTX for ", description_,
                 ", and the driver rejects it because it is from CUDA ", CUDART_VERSION / 1000, ".",
                 CUDART_VERSION % 1000 / 10,
                 "; update the driver, or build with CMAKE_CUDA_ARCHITECTURES=", architecture);
    }
    if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction) {
      core::fail(ErrorCode::kUnavailable, "this build has no kernels for ", description_,
                 "; build with CMAKE_CUDA_ARCHITECTURES=", architecture);
    }
    check(status, "Loading a kernel");
  }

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

  void wait_until_idle() override {
    const Scope scope(*this);
    const std::lock_guard lock(capturing);
    check(cudaDeviceSynchronize(), "cudaDeviceSynchronize");
  }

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
  Unique<cudaStream_t> stream_{nullptr, cudaStreamDestroy};
  std::optional<SideStreams> side_streams_;  // Made once the device is current.
#ifdef NVTX_VERSION
  nvtxDomainHandle_t nvtx_domain_ = nvtxDomainCreateA("twinfuse");
#endif
  decltype(&cuPointerGetAttributes) pointer_attributes_ =
      SharedLibrary::open("libcuda.so.1")
          .function<decltype(cuPointerGetAttributes)>("cuPointerGetAttributes");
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

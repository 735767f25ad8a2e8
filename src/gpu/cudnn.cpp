#include "gpu/cudnn.hpp"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <numeric>

#include "base/text.hpp"
#include "gpu/hardware.hpp"
#include "gpu/nvrtc.hpp"

namespace twinfuse::gpu {

void fail_cudnn(const SharedLibrary& library, const char* function, cudnnStatus_t status) {
  std::array<char, 400> detail{};
  library.function<decltype(cudnnGetLastErrorString)>("cudnnGetLastErrorString")(detail.data(),
                                                                                 detail.size());
  std::istringstream words(detail.data());
  std::string line;
  for (std::string word; words >> word;) line += (line.empty() ? " (" : " ") + word;
  core::fail(ErrorCode::kDevice, function, " returned ",
             library.function<decltype(cudnnGetErrorString)>("cudnnGetErrorString")(status), line,
             line.empty() ? "" : ")");
}

SharedLibrary Cudnn::find() {
  const char* path = std::getenv("TWINFUSE_CUDNN");
  if (path != nullptr && *path != 0) return SharedLibrary::open(path);
  return SharedLibrary::find("libcudnn.so.9", TWINFUSE_CUDNN_FOLDER);
}

Cudnn::Cudnn(const SharedLibrary& library, std::shared_ptr<core::Device> device)
    : library_(library), device_(std::move(device)) {
  auto* get_version = library.function<decltype(cudnnGetVersion)>("cudnnGetVersion");
  const std::size_t number = get_version == nullptr ? 0 : get_version();
  if (number / 10000 != 9) core::fail(ErrorCode::kUnavailable, "the library loaded as cuDNN is not cuDNN 9");
  minor_version_ = static_cast<int>(number % 10000 / 100);
  version_ = core::text("cuDNN 9.", minor_version_, ".", number % 100);
  const core::Device::Scope scope(*device_);
  architecture_ = device_architecture();
  // For two streams and their side streams. Making one later would allocate, perhaps inside a capture.
  constexpr int kHandles = 4;
  for (int i = 0; i < kHandles; ++i) idle_.push_back({make_handle(), std::nullopt});
}

const std::string& Cudnn::nvrtc_problem() const { return nvrtc_for(architecture_).problem; }

// In 9.14, but not in 9.19, an sm90 strided dgrad kernel never ends at a stride of 4. Other versions and
// larger strides are untried.
bool Cudnn::may_hang(const core::Op& op) const {
  const auto on_axis = [](int stride, int dilation) { return stride >= 4 && std::gcd(stride, dilation) > 1; };
  const core::Geometry& g = op.shape;
  return minor_version_ < 19 && op.kind == core::OpKind::kDataGrad &&
         (on_axis(g.stride_h, g.dilation_h) || on_axis(g.stride_w, g.dilation_w));
}

Owned<cudnnHandle_t> Cudnn::make_handle() const {
  const core::Device::Scope scope(*device_);
  cudnnHandle_t handle = nullptr;
  Create(&handle);
  return own(handle, Destroy);
}

void Cudnn::Lease::take(std::optional<Stream> stream) {
  const std::lock_guard lock(cudnn_.mutex_);
  std::vector<Idle>& idle = cudnn_.idle_;
  if (idle.empty()) idle.push_back({cudnn_.make_handle(), std::nullopt});
  auto found = std::ranges::find(idle, stream, &Idle::stream);
  if (found == idle.end()) found = idle.begin();
  handle_ = std::move(found->handle);
  stream_ = stream ? stream : found->stream;
  idle.erase(found);
}

Cudnn::Lease::Lease(const Cudnn& cudnn) : cudnn_(cudnn) { take(std::nullopt); }

Cudnn::Lease::Lease(const Cudnn& cudnn, Stream stream) : cudnn_(cudnn) {
  take(stream);
  cudnn.SetStream(handle_.get(), static_cast<cudaStream_t>(stream));
}

Cudnn::Lease::~Lease() {
  const std::lock_guard lock(cudnn_.mutex_);
  cudnn_.idle_.push_back({std::move(handle_), stream_});
}

cudnnDataType_t cudnn_type(DType dtype) {
  switch (dtype) {
    case DType::kF16:
      return CUDNN_DATA_HALF;
    case DType::kBF16:
      return CUDNN_DATA_BFLOAT16;
    case DType::kF32:
      return CUDNN_DATA_FLOAT;
    case DType::kI64:
      return CUDNN_DATA_INT64;
    default:
      core::fail(ErrorCode::kDevice, "the GPU backends do not compute in ", to_string(dtype));
  }
}

std::string broken_rule(const core::Op& op) {
  const core::Geometry& g = op.shape;
  const std::int64_t step = op.dtype == DType::kF32 ? 4 : 8;
  if (g.c % step != 0 || (op.is_convolution() && g.k % step != 0)) {
    return core::text("; most of cuDNN's fusions need channel counts that are a multiple of ", step, " in ",
                      to_string(op.dtype), ", and ",
                      g.c % step != 0 ? core::text("c is ", g.c) : core::text("k is ", g.k),
                      ": pad the channels to get them");
  }
  const bool fuses_bn = op.prologue.affine || op.epilogue.bn_sums ||
                        (op.is_convolution() && op.moments() != core::Moments::kNone);
  if (fuses_bn && op.dtype != DType::kF16) {
    return core::text("; cuDNN's fusions of batch norm with a convolution are for f16, and this is ",
                      to_string(op.dtype), ": use f16 to get them");
  }
  if (op.is_convolution() &&
      (fuses_bn || op.epilogue.accumulate || op.epilogue.affine != core::Affine::kNone)) {
    if (g.groups != 1 || g.dilation_h != 1 || g.dilation_w != 1)
      return "; most of cuDNN's fusions need groups=1 and dilation=1";
    if (op.dtype == DType::kF32 && !op.tf32)
      return "; cuDNN's fused f32 convolutions use TF32: allow tf32 to get them";
  }
  return {};
}

void lower_beta(const Cudnn& cudnn, const core::Op& op, core::Args& args, void* lowered, Stream stream) {
  cudnn.device().convert({.extents = {1, 1, 1, op.shape.c},
                          .from = {args[core::Port::kBeta]},
                          .to = {lowered},
                          .offset = -core::smallest(op.dtype)},
                         stream);
  args[core::Port::kBeta] = lowered;
}

}  // namespace twinfuse::gpu

#include "compat/platform.hpp"

#include "base/text.hpp"
#include "reference/backend.hpp"
#include "reference/host_device.hpp"
#include "reference/inspector.hpp"

#if TWINFUSE_HAS_CUDA
#include "gpu/cuda_device.hpp"
#include "graph/backend.hpp"
#include "legacy/backend.hpp"
#include "native/backend.hpp"
#endif

namespace twinfuse::compat {
namespace {

Platform open_cpu(std::string remark) {
  return {BackendChoice::kReference,
          reference::make_host_device(),
          reference::make_inspector(),
          {reference::make_backend(), reference::make_oracle()},
          std::move(remark)};
}

Platform open_gpu([[maybe_unused]] BackendChoice choice, [[maybe_unused]] int index) {
#if TWINFUSE_HAS_CUDA
  const auto device = gpu::open_device(index);
  const auto cudnn = std::make_shared<const gpu::Cudnn>(gpu::Cudnn::find(), device);
  return {choice,
          device,
          native::make_inspector(),
          {native::make_backend(*device), graph::make_backend(cudnn), legacy::make_backend(cudnn)}};
#else
  core::fail(ErrorCode::kUnavailable, "twinfuse was built without CUDA");
#endif
}

}  // namespace

std::string Platform::description() const {
  std::string out = device->description();
  for (const auto& backend : backends) {
    const std::string versions = backend->versions();
    if (out.find(versions) == std::string::npos) out += ", " + versions;
  }
  return out + ", twinfuse " TWINFUSE_VERSION;
}

Platform open_platform(BackendChoice choice, int device) {
  if (choice == BackendChoice::kReference) return open_cpu("");
  try {
    return open_gpu(choice, device);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kUnavailable) throw;
    if (choice == BackendChoice::kAuto) return open_cpu(error.what());
    core::fail(ErrorCode::kUnavailable, "The ", to_string(choice), " backend needs a GPU with cuDNN 9, but ",
               error.what(), ". The auto and reference backends run on the CPU.");
  }
}

}  // namespace twinfuse::compat

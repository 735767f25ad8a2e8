// cuDNN 9, loaded at run time: a table of its functions, and a pool of its handles.
#pragma once

#include <cudnn.h>

#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "device/device.hpp"
#include "gpu/shared_library.hpp"
#include "ops/backend.hpp"
#include "twinfuse/error.hpp"

// clang-format off
#define TWINFUSE_CUDNN_FUNCTIONS(X)                                                                           \
  X(Create) X(Destroy) X(SetStream)                                                                           \
  X(BackendCreateDescriptor) X(BackendDestroyDescriptor) X(BackendSetAttribute) X(BackendGetAttribute)        \
  X(BackendFinalize) X(BackendExecute)                                                                        \
  X(CreateTensorDescriptor) X(DestroyTensorDescriptor) X(SetTensor4dDescriptor) X(SetTensorNdDescriptorEx)    \
  X(CreateFilterDescriptor) X(DestroyFilterDescriptor) X(SetFilter4dDescriptor)                               \
  X(CreateConvolutionDescriptor) X(DestroyConvolutionDescriptor) X(SetConvolution2dDescriptor)                \
  X(SetConvolutionMathType) X(SetConvolutionGroupCount)                                                       \
  X(CreateActivationDescriptor) X(DestroyActivationDescriptor) X(SetActivationDescriptor)                     \
  X(CreateFusedOpsConstParamPack) X(DestroyFusedOpsConstParamPack) X(SetFusedOpsConstParamPackAttribute)      \
  X(CreateFusedOpsVariantParamPack) X(DestroyFusedOpsVariantParamPack)                                        \
  X(SetFusedOpsVariantParamPackAttribute)                                                                     \
  X(CreateFusedOpsPlan) X(DestroyFusedOpsPlan) X(MakeFusedOpsPlan) X(FusedOpsExecute)                         \
  X(GetConvolutionForwardAlgorithm_v7) X(GetConvolutionForwardWorkspaceSize) X(ConvolutionForward)            \
  X(GetConvolutionBackwardDataAlgorithm_v7) X(GetConvolutionBackwardDataWorkspaceSize)                        \
  X(ConvolutionBackwardData)                                                                                  \
  X(GetConvolutionBackwardFilterAlgorithm_v7) X(GetConvolutionBackwardFilterWorkspaceSize)                    \
  X(ConvolutionBackwardFilter)                                                                                \
  X(SetActivationDescriptorSwishBeta) X(ActivationBackward) X(SetTensor4dDescriptorEx) X(TransformTensor)     \
  X(CreateOpTensorDescriptor) X(DestroyOpTensorDescriptor) X(SetOpTensorDescriptor) X(OpTensor)               \
  X(CreatePoolingDescriptor) X(DestroyPoolingDescriptor) X(SetPooling2dDescriptor)                            \
  X(PoolingForward) X(PoolingBackward)                                                                        \
  X(BatchNormalizationForwardTraining) X(AddTensor) X(ActivationForward) X(ConvolutionBiasActivationForward)
// clang-format on

namespace twinfuse::gpu {

// Throws ErrorCode::kDevice with the status and cuDNN's own explanation of it.
[[noreturn]] void fail_cudnn(const SharedLibrary& library, const char* function, cudnnStatus_t status);

// One function of the table. Calling it throws on any status but success.
template <class Signature>
class CudnnFunction;

template <class... Parameters>
class CudnnFunction<cudnnStatus_t(Parameters...)> {
 public:
  CudnnFunction(const SharedLibrary& library, const char* name)
      : library_(library),
        name_(name),
        function_(library.function<cudnnStatus_t(Parameters...)>(name)),
        take_message_(library.function<decltype(cudnnGetLastErrorString)>("cudnnGetLastErrorString")) {}

  cudnnStatus_t status(Parameters... arguments) const {
    return function_ == nullptr ? CUDNN_STATUS_NOT_SUPPORTED : function_(arguments...);
  }
  void operator()(Parameters... arguments) const {
    // cuDNN keeps the warnings of calls that succeeded, and would give them as this one's reason.
    char stale[2];
    if (take_message_ != nullptr) take_message_(stale, sizeof(stale));
    const cudnnStatus_t result = status(arguments...);
    if (result != CUDNN_STATUS_SUCCESS) fail_cudnn(library_, name_, result);
  }

 private:
  SharedLibrary library_;
  const char* name_;
  cudnnStatus_t (*function_)(Parameters...);
  decltype(cudnnGetLastErrorString)* take_message_;
};

// Owns a cuDNN object. Copies share it.
template <class Handle>
using Owned = std::shared_ptr<std::remove_pointer_t<Handle>>;

template <class Handle, class Destroy>
Owned<Handle> own(Handle handle, const Destroy& destroy) {
  return {handle, [destroy](Handle done) { destroy.status(done); }};
}

class Cudnn {
 public:
  // $TWINFUSE_CUDNN if it is set, else the process's or the system's. Throws ErrorCode::kUnavailable.
  static SharedLibrary find();
  Cudnn(const SharedLibrary& library, std::shared_ptr<core::Device> device);

  const std::string& version() const { return version_; }
  core::Device& device() const { return *device_; }
  // Why its engines cannot compile for this device; see Nvrtc.
  const std::string& nvrtc_problem() const;
  // Both APIs refuse such an op with kMayHang, since a call that hangs cannot be stopped.
  bool may_hang(const core::Op& op) const;

  // A handle belongs to one thread at a time, so each use takes one from the pool. A handle has streams and
  // events of its own, which would tie together the streams that share it, so each stream keeps to one.
  class Lease {
   public:
    explicit Lease(const Cudnn& cudnn);
    Lease(const Cudnn& cudnn, Stream stream);
    Lease(const Lease&) = delete;
    Lease& operator=(const Lease&) = delete;
    ~Lease();
    operator cudnnHandle_t() const { return handle_.get(); }

   private:
    void take(std::optional<Stream> stream);

    const Cudnn& cudnn_;
    Owned<cudnnHandle_t> handle_;
    std::optional<Stream> stream_;
  };

 private:
  SharedLibrary library_;

 public:
// NOLINTNEXTLINE(bugprone-macro-parentheses): it declares a member.
#define TWINFUSE_DECLARE(name) const CudnnFunction<decltype(::cudnn##name)> name{library_, "cudnn" #name};
  TWINFUSE_CUDNN_FUNCTIONS(TWINFUSE_DECLARE)  // NOLINT: cuDNN's own names.
#undef TWINFUSE_DECLARE

 private:
  struct Idle {
    Owned<cudnnHandle_t> handle;
    std::optional<Stream> stream;  // That it last ran on.
  };

  Owned<cudnnHandle_t> make_handle() const;

  std::shared_ptr<core::Device> device_;
  std::string version_;
  int minor_version_ = 0;
  int architecture_ = 0;
  mutable std::mutex mutex_;
  mutable std::vector<Idle> idle_;  // The least recently used first.
};

using CudnnPtr = std::shared_ptr<const Cudnn>;

cudnnDataType_t cudnn_type(DType dtype);

// No numerical note says so, and two runs agree often enough to slip through admission.
inline constexpr const char* kSumsVary =
    "cuDNN's convolutions add their per-channel sums in an order that varies between runs: turn "
    "deterministic off to fuse them";

inline constexpr const char* kMayHang =
    "this cuDNN may hang on a data gradient whose stride is 4 or more and shares a factor with the dilation: "
    "use cuDNN 9.19 or later";

// cuDNN seldom says why it refuses. This is the known rule that the op breaks, with its remedy; or nothing.
std::string broken_rule(const core::Op& op);

// Turns the errors of cuDNN's set-up calls into a refusal: `make` returns a core::Offer or a core::Built.
template <class Make>
auto or_refusal(const core::Op& op, const Make& make) -> decltype(make()) {
  try {
    return make();
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kDevice) throw;
    return {.refusal = error.what() + broken_rule(op)};
  }
}

// The graph API's fused data gradient lets the gradient through where the ReLU's input is exactly zero, as it
// is all over a channel whose gamma and beta are zero. Fused op 6 blocks it on an H100, but promises nothing.
// This gives both a copy of beta that is lower by less than rounding. It takes
// channel_vector_bytes(op.shape.c) at `lowered`.
void lower_beta(const Cudnn& cudnn, const core::Op& op, core::Args& args, void* lowered, Stream stream);

inline std::size_t channel_vector_bytes(std::int64_t channels) {
  return core::aligned(channels * sizeof(float));
}

}  // namespace twinfuse::gpu

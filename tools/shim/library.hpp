// The program's own cuDNN: the one that made its handles and descriptors.
#pragma once

#include "gpu/cudnn.hpp"

// clang-format off
#define TWINFUSE_SHIM_FUNCTIONS(X)                                                                            \
  X(GetStream) X(GetTensorNdDescriptor) X(SetTensorNdDescriptor) X(GetFilterNdDescriptor)                     \
  X(SetFilterNdDescriptor) X(GetConvolutionNdDescriptor) X(SetConvolutionNdDescriptor)                        \
  X(GetConvolutionMathType) X(SetConvolutionMathType) X(GetConvolutionGroupCount) X(SetConvolutionGroupCount) \
  X(GetActivationDescriptor) X(SetActivationDescriptor)                                                       \
  X(CreateFusedOpsConstParamPack) X(DestroyFusedOpsConstParamPack) X(SetFusedOpsConstParamPackAttribute)      \
  X(GetFusedOpsConstParamPackAttribute) X(CreateFusedOpsVariantParamPack) X(DestroyFusedOpsVariantParamPack)  \
  X(SetFusedOpsVariantParamPackAttribute) X(GetFusedOpsVariantParamPackAttribute)                             \
  X(CreateFusedOpsPlan) X(DestroyFusedOpsPlan) X(MakeFusedOpsPlan) X(FusedOpsExecute)
// clang-format on

namespace twinfuse::shim {

// The copy that is loaded, of whatever version; else the one that twinfuse would load. Throws Refusal or
// Error.
gpu::SharedLibrary find_program_cudnn();

// As cudnnGetVersion gives it: 8902 for 8.9.2, but 91400 for 9.14.0.
std::size_t version_of(const gpu::SharedLibrary& cudnn);

// Of a cuDNN 9.
struct Library {
  explicit Library(const gpu::SharedLibrary& cudnn) : file(cudnn) {}

  gpu::SharedLibrary file;
// NOLINTNEXTLINE(bugprone-macro-parentheses): it declares a member.
#define TWINFUSE_DECLARE(name) const gpu::CudnnFunction<decltype(::cudnn##name)> name{file, "cudnn" #name};
  TWINFUSE_SHIM_FUNCTIONS(TWINFUSE_DECLARE)  // NOLINT: cuDNN's own names.
#undef TWINFUSE_DECLARE
};

}  // namespace twinfuse::shim

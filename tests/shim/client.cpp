// A program that knows only cuDNN. It folds a batch norm with op 3 on host memory, and prints the status and
// scale.
#include <cudnn.h>
#include <dlfcn.h>

#include <cstdio>

// As Paddle does, this variant opens the library whose path it is given.
#ifdef OPENS_CUDNN
#define CUDNN(name) reinterpret_cast<decltype(&cudnn##name)>(dlsym(dlopen(argv[1], RTLD_LAZY), "cudnn" #name))
#else
#define CUDNN(name) cudnn##name
#endif

int main(int /*argc*/, [[maybe_unused]] char** argv) {
  constexpr cudnnFusedOps_t kOp = CUDNN_FUSED_BN_FINALIZE_STATISTICS_INFERENCE;
  cudnnHandle_t handle = nullptr;
  cudnnTensorDescriptor_t channel = nullptr;
  cudnnFusedOpsConstParamPack_t constants = nullptr;
  cudnnFusedOpsVariantParamPack_t variants = nullptr;
  cudnnFusedOpsPlan_t plan = nullptr;
  CUDNN(Create)(&handle);
  CUDNN(CreateTensorDescriptor)(&channel);
  CUDNN(SetTensor4dDescriptor)(channel, CUDNN_TENSOR_NHWC, CUDNN_DATA_FLOAT, 1, 1, 1, 1);
  CUDNN(CreateFusedOpsConstParamPack)(&constants, kOp);
  CUDNN(CreateFusedOpsVariantParamPack)(&variants, kOp);
  CUDNN(CreateFusedOpsPlan)(&plan, kOp);

  const cudnnBatchNormMode_t mode = CUDNN_BATCHNORM_SPATIAL;
  CUDNN(SetFusedOpsConstParamPackAttribute)(constants, CUDNN_PARAM_BN_MODE, &mode);
  CUDNN(SetFusedOpsConstParamPackAttribute)(constants, CUDNN_PARAM_BN_SCALEBIAS_MEANVAR_DESC, channel);
  CUDNN(SetFusedOpsConstParamPackAttribute)(constants, CUDNN_PARAM_BN_EQSCALEBIAS_DESC, channel);
  const auto bind = [&](cudnnFusedOpsConstParamLabel_t placeholder, cudnnFusedOpsVariantParamLabel_t label,
                        float* data) {
    const cudnnFusedOpsPointerPlaceHolder_t alignment = CUDNN_PTR_ELEM_ALIGNED;
    CUDNN(SetFusedOpsConstParamPackAttribute)(constants, placeholder, &alignment);
    CUDNN(SetFusedOpsVariantParamPackAttribute)(variants, label, data);
  };
  // The stand-in for cuDNN refuses op 3 without a bias, so a result can only come from the shim.
  alignas(16) float gamma = 6, mean = 1, variance = 4, scale = 0;
  bind(CUDNN_PARAM_BN_SCALE_PLACEHOLDER, CUDNN_PTR_BN_SCALE, &gamma);
  bind(CUDNN_PARAM_BN_RUNNING_MEAN_PLACEHOLDER, CUDNN_PTR_BN_RUNNING_MEAN, &mean);
  bind(CUDNN_PARAM_BN_RUNNING_VAR_PLACEHOLDER, CUDNN_PTR_BN_RUNNING_VAR, &variance);
  bind(CUDNN_PARAM_BN_EQSCALE_PLACEHOLDER, CUDNN_PTR_BN_EQSCALE, &scale);

  static char workspace[1 << 16];
  std::size_t needed = 0, room = sizeof(workspace);
  CUDNN(SetFusedOpsVariantParamPackAttribute)(variants, CUDNN_PTR_WORKSPACE, workspace);
  CUDNN(SetFusedOpsVariantParamPackAttribute)(variants, CUDNN_SCALAR_SIZE_T_WORKSPACE_SIZE_IN_BYTES, &room);
  cudnnStatus_t status = CUDNN(MakeFusedOpsPlan)(handle, plan, constants, &needed);
  if (status == CUDNN_STATUS_SUCCESS) status = CUDNN(FusedOpsExecute)(handle, plan, variants);
  std::printf("status %d, scale %g\n", status, scale);
}

// cuDNN's classic convolutions. Each direction recommends one algorithm, and every algorithm computes the
// same.
#include "stand_in/descriptors.hpp"

namespace twinfuse::stand_in {
namespace {

using core::OpKind;
using core::Port;

// The descriptors of one call. `x`, `w` and `y` stand for their gradients too.
struct Problem {
  OpKind kind;
  cudnnHandle_t handle;
  cudnnTensorDescriptor_t x;
  cudnnFilterDescriptor_t w;
  cudnnConvolutionDescriptor_t convolution;
  cudnnTensorDescriptor_t y;

  core::Op checked_op() const {
    present(handle);
    return convolution_op(kind, present(x), present(w), present(convolution), present(y));
  }
};

template <class Result, class Algorithm>
cudnnStatus_t recommend(const Problem& problem, Algorithm algorithm, int requested, int* returned,
                        Result* results) {
  return status_of([&] {
    problem.checked_op();
    bad_param_unless(requested > 0, "No algorithm was requested.");
    present(results) = {.algo = algorithm,
                        .status = CUDNN_STATUS_SUCCESS,
                        .time = -1,
                        .memory = kWorkspaceBytes,
                        .determinism = CUDNN_DETERMINISTIC,
                        .mathType = problem.convolution->math};
    present(returned) = 1;
  });
}

cudnnStatus_t size_workspace(const Problem& problem, std::size_t* bytes) {
  return status_of([&] {
    problem.checked_op();
    present(bytes) = kWorkspaceBytes;
  });
}

struct Operands {
  const void* alpha;
  const void* beta;
  std::vector<std::pair<Port, const void*>> tensors;
  void* workspace;
  std::size_t workspace_bytes;
};

cudnnStatus_t convolve(const char* direction, const Problem& problem, const Operands& operands) {
  return status_of([&] {
    core::Op op = problem.checked_op();
    const float alpha = present(static_cast<const float*>(operands.alpha));
    const float beta = present(static_cast<const float*>(operands.beta));
    op.epilogue.accumulate = op.kind == OpKind::kDataGrad && beta == 1;
    not_supported_unless(alpha == 1 && (beta == 0 || op.epilogue.accumulate),
                         "The stand-in does not blend by ", alpha, " and ", beta, ".");
    core::Args args;
    for (const auto& [port, data] : operands.tensors) {
      bad_param_unless(data != nullptr, "The pointer for ", core::name(port), " is null.");
      args[port] = const_cast<void*>(data);
    }
    use_workspace(operands.workspace, operands.workspace_bytes);
    compute(op, args);
    record(core::text("classic ", direction));
  });
}

}  // namespace
}  // namespace twinfuse::stand_in

using namespace twinfuse::stand_in;

cudnnStatus_t cudnnGetConvolutionForwardAlgorithm_v7(cudnnHandle_t handle, cudnnTensorDescriptor_t srcDesc,
                                                     cudnnFilterDescriptor_t filterDesc,
                                                     cudnnConvolutionDescriptor_t convDesc,
                                                     cudnnTensorDescriptor_t destDesc, int requestedAlgoCount,
                                                     int* returnedAlgoCount,
                                                     cudnnConvolutionFwdAlgoPerf_t* perfResults) {
  return recommend({OpKind::kConvForward, handle, srcDesc, filterDesc, convDesc, destDesc},
                   CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM, requestedAlgoCount, returnedAlgoCount,
                   perfResults);
}

cudnnStatus_t cudnnGetConvolutionBackwardDataAlgorithm_v7(
    cudnnHandle_t handle, cudnnFilterDescriptor_t filterDesc, cudnnTensorDescriptor_t diffDesc,
    cudnnConvolutionDescriptor_t convDesc, cudnnTensorDescriptor_t gradDesc, int requestedAlgoCount,
    int* returnedAlgoCount, cudnnConvolutionBwdDataAlgoPerf_t* perfResults) {
  return recommend({OpKind::kDataGrad, handle, gradDesc, filterDesc, convDesc, diffDesc},
                   CUDNN_CONVOLUTION_BWD_DATA_ALGO_1, requestedAlgoCount, returnedAlgoCount, perfResults);
}

cudnnStatus_t cudnnGetConvolutionBackwardFilterAlgorithm_v7(
    cudnnHandle_t handle, cudnnTensorDescriptor_t srcDesc, cudnnTensorDescriptor_t diffDesc,
    cudnnConvolutionDescriptor_t convDesc, cudnnFilterDescriptor_t gradDesc, int requestedAlgoCount,
    int* returnedAlgoCount, cudnnConvolutionBwdFilterAlgoPerf_t* perfResults) {
  return recommend({OpKind::kWeightGrad, handle, srcDesc, gradDesc, convDesc, diffDesc},
                   CUDNN_CONVOLUTION_BWD_FILTER_ALGO_1, requestedAlgoCount, returnedAlgoCount, perfResults);
}

cudnnStatus_t cudnnGetConvolutionForwardWorkspaceSize(cudnnHandle_t handle, cudnnTensorDescriptor_t xDesc,
                                                      cudnnFilterDescriptor_t wDesc,
                                                      cudnnConvolutionDescriptor_t convDesc,
                                                      cudnnTensorDescriptor_t yDesc,
                                                      cudnnConvolutionFwdAlgo_t /*algo*/,
                                                      size_t* sizeInBytes) {
  return size_workspace({OpKind::kConvForward, handle, xDesc, wDesc, convDesc, yDesc}, sizeInBytes);
}

cudnnStatus_t cudnnGetConvolutionBackwardDataWorkspaceSize(
    cudnnHandle_t handle, cudnnFilterDescriptor_t wDesc, cudnnTensorDescriptor_t dyDesc,
    cudnnConvolutionDescriptor_t convDesc, cudnnTensorDescriptor_t dxDesc,
    cudnnConvolutionBwdDataAlgo_t /*algo*/, size_t* sizeInBytes) {
  return size_workspace({OpKind::kDataGrad, handle, dxDesc, wDesc, convDesc, dyDesc}, sizeInBytes);
}

cudnnStatus_t cudnnGetConvolutionBackwardFilterWorkspaceSize(
    cudnnHandle_t handle, cudnnTensorDescriptor_t xDesc, cudnnTensorDescriptor_t dyDesc,
    cudnnConvolutionDescriptor_t convDesc, cudnnFilterDescriptor_t gradDesc,
    cudnnConvolutionBwdFilterAlgo_t /*algo*/, size_t* sizeInBytes) {
  return size_workspace({OpKind::kWeightGrad, handle, xDesc, gradDesc, convDesc, dyDesc}, sizeInBytes);
}

cudnnStatus_t cudnnConvolutionForward(cudnnHandle_t handle, const void* alpha, cudnnTensorDescriptor_t xDesc,
                                      const void* x, cudnnFilterDescriptor_t wDesc, const void* w,
                                      cudnnConvolutionDescriptor_t convDesc,
                                      cudnnConvolutionFwdAlgo_t /*algo*/, void* workSpace,
                                      size_t workSpaceSizeInBytes, const void* beta,
                                      cudnnTensorDescriptor_t yDesc, void* y) {
  return convolve(
      "forward", {OpKind::kConvForward, handle, xDesc, wDesc, convDesc, yDesc},
      {alpha, beta, {{Port::kX, x}, {Port::kW, w}, {Port::kY, y}}, workSpace, workSpaceSizeInBytes});
}

cudnnStatus_t cudnnConvolutionBackwardData(cudnnHandle_t handle, const void* alpha,
                                           cudnnFilterDescriptor_t wDesc, const void* w,
                                           cudnnTensorDescriptor_t dyDesc, const void* dy,
                                           cudnnConvolutionDescriptor_t convDesc,
                                           cudnnConvolutionBwdDataAlgo_t /*algo*/, void* workSpace,
                                           size_t workSpaceSizeInBytes, const void* beta,
                                           cudnnTensorDescriptor_t dxDesc, void* dx) {
  return convolve(
      "backward_data", {OpKind::kDataGrad, handle, dxDesc, wDesc, convDesc, dyDesc},
      {alpha, beta, {{Port::kDx, dx}, {Port::kW, w}, {Port::kDy, dy}}, workSpace, workSpaceSizeInBytes});
}

cudnnStatus_t cudnnConvolutionBackwardFilter(cudnnHandle_t handle, const void* alpha,
                                             cudnnTensorDescriptor_t xDesc, const void* x,
                                             cudnnTensorDescriptor_t dyDesc, const void* dy,
                                             cudnnConvolutionDescriptor_t convDesc,
                                             cudnnConvolutionBwdFilterAlgo_t /*algo*/, void* workSpace,
                                             size_t workSpaceSizeInBytes, const void* beta,
                                             cudnnFilterDescriptor_t dwDesc, void* dw) {
  return convolve(
      "backward_filter", {OpKind::kWeightGrad, handle, xDesc, dwDesc, convDesc, dyDesc},
      {alpha, beta, {{Port::kX, x}, {Port::kDw, dw}, {Port::kDy, dy}}, workSpace, workSpaceSizeInBytes});
}

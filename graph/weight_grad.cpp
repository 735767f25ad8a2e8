// [scale, bias, ReLU] + weight gradient: pointwise ops and a backward filter convolution.
#include "graph/ops.hpp"

namespace twinfuse::graph {

std::string weight_grad(Pattern& pattern, const Op& /*op*/) {
  const Tensor x = pattern.convolution_input();
  pattern.add("WGRAD",
              pattern.operation(CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR)
                  .set(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC, pattern.convolution())
                  .set(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X, x.descriptor)
                  .set(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY, pattern.port(Port::kDy).descriptor)
                  .set(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW, pattern.port(Port::kDw).descriptor)
                  .set(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_ALPHA, 1.0F)
                  .set(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_BETA, 0.0F));
  return {};
}

}  // namespace twinfuse::graph

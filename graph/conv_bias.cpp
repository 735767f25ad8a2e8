// What follows a convolution as its epilogue, or runs alone: scale, residual, bias and ReLU as pointwise ops.
#include "graph/ops.hpp"

namespace twinfuse::graph {

void epilogue(Pattern& pattern, const Op& op, Tensor value) {
  const auto times = [&](const Tensor& tensor, double alpha) {
    return alpha == 1
               ? tensor
               : pattern.pointwise(CUDNN_POINTWISE_MUL, tensor, pattern.constant(static_cast<float>(alpha)));
  };
  const bool scaled = op.epilogue == core::Epilogue::kScaleBias;
  value = scaled ? pattern.pointwise(CUDNN_POINTWISE_MUL, value, pattern.port(Port::kScale))
                 : times(value, op.alpha1);
  if (op.residual != core::Residual::kNone) {
    value = pattern.pointwise(CUDNN_POINTWISE_ADD, value, times(pattern.port(Port::kZ), op.alpha2));
  }
  // The bias is 1 x K x 1 x 1, and is broadcast. Only the last result is a real tensor.
  const Tensor y = pattern.port(Port::kY);
  value = pattern.pointwise(CUDNN_POINTWISE_ADD, value, pattern.port(scaled ? Port::kBias : Port::kBeta),
                            op.relu ? std::nullopt : std::optional(y));
  if (op.relu) pattern.pointwise(CUDNN_POINTWISE_RELU_FWD, value, {}, y);
}

std::string bias(Pattern& pattern, const Op& op) {
  epilogue(pattern, op, pattern.port(Port::kX));
  return {};
}

}  // namespace twinfuse::graph
